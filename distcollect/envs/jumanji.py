"""Envs from Jumanji."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from distcollect.envs.array_env import import_extra
from distcollect.envs.jax_env import JaxEnv, entries
from distcollect.specs import (
    BoundedTensorSpec,
    Device,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
    ShapeLike,
    TensorSpec,
    batched,
)


class JumanjiEnv(JaxEnv):
    """A batch of Jumanji envs. Other keywords go to `jumanji.make`."""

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
        self._compile()

    def _start(self, key: Any) -> Any:
        state, step = self.env.reset(key)
        return state, entries(step.observation)

    def _advance(self, state: Any, action: Any) -> Any:
        state, step = self.env.step(state, action.astype(self.env.action_spec.dtype))
        goes_on = (step.discount > 0).any()
        return state, entries(step.observation), step.reward, step.last() & ~goes_on, step.last() & goes_on


def _action_spec(spec: Any, categorical: bool) -> TensorSpec:
    if not hasattr(spec, "num_values"):
        dtype = torch.from_numpy(np.empty(0, spec.dtype)).dtype
        return BoundedTensorSpec(np.array(spec.minimum), np.array(spec.maximum), spec.shape, dtype=dtype)
    if spec.shape:
        return MultiDiscreteTensorSpec(np.array(spec.num_values))
    return DiscreteTensorSpec(spec.num_values) if categorical else OneHotDiscreteTensorSpec(spec.num_values)
