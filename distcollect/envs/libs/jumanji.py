"""Envs from Jumanji."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from distcollect.data.arrays import torch_dtype
from distcollect.data.spec_trees import batched
from distcollect.data.specs import (
    BoundedTensorSpec,
    Device,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
    ShapeLike,
    TensorSpec,
)
from distcollect.envs.libs.jax_env import JaxEnv, entries
from distcollect.envs.native import import_extra


class JumanjiEnv(JaxEnv):
    """A batch of Jumanji envs. It needs the extra `jumanji`.

    Args:
        name: The id that Jumanji knows the env by, such as "Snake-v1".
        batch_size: The dimensions of the batch, such as `(64,)`. By default there is a single env.
        device: The device that JAX computes on. None is JAX's first.
        categorical_action_encoding: Whether a discrete action's spec is an index, rather than one-hot.
        **kwargs: Keyword arguments for `jumanji.make`.

    Example:
        >>> from distcollect import JumanjiEnv
        >>> JumanjiEnv("Game2048-v1", batch_size=(2,)).reset()["board"].shape
        torch.Size([2, 4, 4])
    """

    has_dead_ends = True  # as when a snake has trapped itself

    def __init__(
        self,
        name: str,
        *,
        batch_size: ShapeLike = (),
        device: Device = None,
        categorical_action_encoding: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__("jumanji", batch_size, device)
        self.env = import_extra("jumanji", "jumanji").make(name, **kwargs)
        if self.env.reward_spec.shape != ():
            raise ValueError(f"{name!r} has a reward for each agent, and batches hold one for each env")
        self.action_spec = batched(_action_spec(self.env.action_spec, categorical_action_encoding), self.batch_size)
        self._with_more_time = _with_more_time(self.env)
        self._compile()

    def _start(self, key: Any) -> Any:
        state, step = self.env.reset(key)
        return state, entries(step.observation)

    def _advance(self, state: Any, action: Any) -> Any:
        action = action.astype(self.env.action_spec.dtype)
        following, step = self.env.step(state, action)
        terminated = step.last() & ~(step.discount > 0).any()
        if self._with_more_time is not None:
            # Most envs report their time limit as a termination. It is one only if more time would not have helped.
            terminated &= self._with_more_time.step(state, action)[1].last()
        return following, entries(step.observation), step.reward, terminated, step.last() & ~terminated


def _with_more_time(env: Any) -> Any:
    """The same env with one more step to its time limit, or None if it states no limit."""
    if not vars(env).get("time_limit"):
        return None
    longer = copy.copy(env)
    longer.time_limit += 1
    return longer


def _action_spec(spec: Any, categorical: bool) -> TensorSpec:
    if not hasattr(spec, "num_values"):
        dtype = torch_dtype(spec.dtype)
        return BoundedTensorSpec(np.array(spec.minimum), np.array(spec.maximum), spec.shape, dtype=dtype)
    if spec.shape:
        return MultiDiscreteTensorSpec(np.array(spec.num_values))
    return DiscreteTensorSpec(spec.num_values) if categorical else OneHotDiscreteTensorSpec(spec.num_values)
