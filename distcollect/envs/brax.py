"""Envs from Brax."""

from __future__ import annotations

from typing import Any

from distcollect.envs.array_env import import_extra
from distcollect.envs.jax_env import JaxEnv, entries
from distcollect.specs import BoundedTensorSpec, Device, ShapeLike


class BraxEnv(JaxEnv):
    """A batch of Brax envs. Other keywords, such as `episode_length` and `backend`, go to `brax.envs.create`."""

    def __init__(self, name: str, *, batch_size: ShapeLike = (), device: Device = None, **kwargs: Any) -> None:
        super().__init__("brax", batch_size, device)
        # Brax's own auto-reset loses the final observation and replays one start state.
        self.env = import_extra("brax.envs", "brax").create(name, auto_reset=False, **kwargs)
        self.action_spec = BoundedTensorSpec(-1, 1, (*self.batch_size, self.env.action_size))
        self._compile()

    def _start(self, key: Any) -> Any:
        state = self.env.reset(key)
        return state, entries(state.obs)

    def _advance(self, state: Any, action: Any) -> Any:
        state = self.env.step(state, action)
        done = state.done > 0
        truncated = done & (state.info.get("truncation", 0) > 0)
        return state, entries(state.obs), state.reward, done & ~truncated, truncated
