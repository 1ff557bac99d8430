"""Envs from the DeepMind Control Suite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from distcollect.data.arrays import torch_dtype
from distcollect.data.specs import BoundedTensorSpec, CompositeSpec, UnboundedContinuousTensorSpec
from distcollect.envs.native import LibraryEnv, import_extra
from distcollect.loop.errors import ENV_CODE
from distcollect.loop.tape import Tape


class DMControlEnv(LibraryEnv):
    """One task of the DeepMind Control Suite. It needs the extra `dm-control`.

    Args:
        domain: The body, such as "cartpole".
        task: What it is to do, such as "swingup".
        **kwargs: Keyword arguments for `dm_control.suite.load`, such as `task_kwargs`.

    Example:
        >>> from distcollect import DMControlEnv
        >>> DMControlEnv("cartpole", "swingup").rollout(3)["position"].shape
        torch.Size([3, 3])
    """

    def __init__(self, domain: str, task: str, **kwargs: Any) -> None:
        super().__init__()
        self.env = import_extra("dm_control.suite", "dm-control").load(domain, task, **kwargs)
        action = self.env.action_spec()
        self.action_spec = BoundedTensorSpec(
            action.minimum.copy(), action.maximum.copy(), action.shape, dtype=torch.float64
        )
        self.observation_spec = CompositeSpec(
            {
                name: UnboundedContinuousTensorSpec(spec.shape, dtype=torch_dtype(spec.dtype))
                for name, spec in self.env.observation_spec().items()
            }
        )

    def _set_seed(self, seed: int) -> None:
        self.env.task.random.seed(seed)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        with ENV_CODE:
            start = self.env.reset()
        for name, value in start.observation.items():
            tape.put((name,), row_offset, t, value)

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> Sequence[int]:
        with ENV_CODE:
            step = self.env.step(actions[row_offset])
        if step.first():
            raise RuntimeError("the episode has ended: call reset() before the next step()")
        for name, value in step.observation.items():
            tape.put((name,), row_offset, t + 1, value)
        tape.scalar_reward[row_offset, t] = step.reward
        if not step.last():
            return ()
        (tape.truncated if step.discount > 0 else tape.terminated)[row_offset, t] = True
        return (row_offset,)

    def close(self) -> None:
        self.env.close()
