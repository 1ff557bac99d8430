"""Envs from the DeepMind Control Suite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distcollect.envs.array_env import ArrayEnv, import_extra
from distcollect.envs.base import invoke
from distcollect.envs.tape import Tape
from distcollect.specs import BoundedTensorSpec, CompositeSpec, UnboundedContinuousTensorSpec


class DMControlEnv(ArrayEnv):
    """One task of the suite. Other keywords go to `dm_control.suite.load`."""

    def __init__(self, domain: str, task: str, **kwargs: Any) -> None:
        super().__init__()
        self.env = import_extra("dm_control.suite", "dm_control").load(domain, task, **kwargs)
        action = self.env.action_spec()
        self.action_spec = BoundedTensorSpec(
            action.minimum.copy(), action.maximum.copy(), action.shape, dtype=torch.float64
        )
        self.observation_spec = CompositeSpec(
            {
                name: UnboundedContinuousTensorSpec(spec.shape, dtype=torch.from_numpy(np.empty(0, spec.dtype)).dtype)
                for name, spec in self.env.observation_spec().items()
            }
        )

    def _set_seed(self, seed: int) -> None:
        self.env.task.random.seed(seed)

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        for name, value in self.env.reset().observation.items():
            tape.put((name,), first, t, value)

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> Sequence[int]:
        step = self.env.step(actions[first])
        if step.first():
            raise RuntimeError("the episode has ended: call reset() before the next step()")
        for name, value in step.observation.items():
            tape.put((name,), first, t + 1, value)
        tape.reward[first, t] = step.reward
        if not step.last():
            return ()
        (tape.truncated if step.discount > 0 else tape.terminated)[first, t] = True
        return (first,)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(getattr(self if hasattr(self, name) else self.env, name), args, kwargs)]

    def close(self) -> None:
        self.env.close()
