"""Atari under legacy gym, which ale-py no longer registers with."""

from __future__ import annotations

from typing import Any

import ale_py
import gym


class LegacyAtariEnv(gym.Env):
    """ale-py's env, with legacy gym's spaces."""

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012 - gym reads it from the class

    def __init__(self, **kwargs: Any) -> None:
        self._env: Any = ale_py.AtariEnv(**kwargs)
        self.ale = self._env.ale
        self.render_mode = self._env.render_mode
        self.observation_space = _legacy_space(self._env.observation_space)
        self.action_space = _legacy_space(self._env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def render(self) -> Any:
        return self._env.render()

    def get_action_meanings(self) -> Any:
        return self._env.get_action_meanings()

    def close(self) -> None:
        self._env.close()


def _legacy_space(space: Any) -> Any:
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    return gym.spaces.Box(space.low, space.high, space.shape, space.dtype)
