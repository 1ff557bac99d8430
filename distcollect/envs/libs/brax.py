"""Envs from Brax."""

from __future__ import annotations

from typing import Any

from distcollect.data.specs import BoundedTensorSpec, Device, ShapeLike
from distcollect.envs.libs.jax_env import JaxEnv, entries
from distcollect.envs.native import import_extra


class BraxEnv(JaxEnv):
    """A batch of Brax envs. It needs the extra `brax`.

    Args:
        name: The name that Brax knows the env by, such as "ant".
        batch_size: The dimensions of the batch, such as `(64,)`. By default there is a single env.
        device: The device that JAX computes on. None is JAX's first.
        **kwargs: Keyword arguments for `brax.envs.create`, such as `episode_length` and `backend`.

    Example:
        >>> from distcollect import BraxEnv
        >>> BraxEnv("fast", batch_size=(4,)).rollout(3).shape
        torch.Size([4, 3])
    """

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
