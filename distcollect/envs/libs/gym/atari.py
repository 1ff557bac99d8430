"""Steps an Atari emulator directly, so that it draws each screen straight into the tape."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distcollect.data.arrays import Key
from distcollect.loop.errors import blame_env
from distcollect.loop.tape import Tape

#: The wrappers that `gymnasium.make` adds, which change no step.
_HARMLESS = {"gymnasium.wrappers.common.OrderEnforcing", "gymnasium.wrappers.common.PassiveEnvChecker"}
#: ale-py has no public way to read these.
_PRIVATE = ("_action_set", "_frameskip", "_get_info")


def is_bare_atari(env: Any) -> bool:
    """Whether `env.step` does nothing but play a discrete action in ale-py's own env, a fixed number of times."""
    while f"{type(env).__module__}.{type(env).__name__}" in _HARMLESS and "step" not in vars(env):
        env = env.env
    return (
        type(env) is getattr(sys.modules.get("ale_py.env"), "AtariEnv", None)
        and vars(env).keys().isdisjoint({"step", "render", "_get_obs"})
        and all(hasattr(env, name) for name in _PRIVATE)
        and type(env._frameskip) is int
        and not env.continuous
    )


class AtariDriver:
    """Takes the steps of an env that `is_bare_atari`, and whose one recorded entry, `key`, is the screen in colour."""

    def __init__(self, env: Any, key: Key) -> None:
        self._env, self._key = env.unwrapped, key
        self._tape: Tape | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return AtariDriver, (self._env, self._key)  # a copy makes its own views of the tape

    def _use(self, tape: Tape, row: int) -> None:
        tape.expect_reward((1,))
        self._tape, self._screens, self._rewards = tape, tape.obs[self._key][row], tape.scalar_reward[row]
        self._palette = tape.palettes[self._key][row] if self._key in tape.palettes else None
        #: The indices whose colours `_palette` has. The emulator tells a colour only while it is on the screen.
        self._known = b""
        if self._palette is not None:
            self._words = self._screens.reshape(len(self._screens), -1).view(np.uint64)

    def put_first_screen(self, tape: Tape, row: int, t: int) -> None:
        """Write observation `t`, after a reset."""
        if tape is not self._tape:
            self._use(tape, row)
        if self._palette is None:
            self._env.ale.getScreenRGB(self._screens[t])
        else:
            self._env.ale.getScreen(self._screens[t])
            self._learn_colours(t, among=self._screens[t])

    def bind(self, tape: Tape, row: int) -> Callable[[int, Any], Sequence[int]]:
        """The step, which takes its actions as a list."""
        if tape is not self._tape:
            self._use(tape, row)
        ale, action_set, frames = self._env.ale, self._env._action_set, range(self._env._frameskip)
        screens, rewards, words = self._screens, self._rewards.data, None if self._palette is None else self._words

        def step_into(t: int, actions: Any) -> Sequence[int]:
            try:
                action, reward = action_set[actions[row]], 0.0
                for _ in frames:
                    reward += ale.act(action)
            except BaseException as error:
                blame_env(error)
                raise
            rewards[t] = reward
            if words is None:
                ale.getScreenRGB(screens[t + 1])
            else:
                ale.getScreen(screens[t + 1])
                self._learn_colours(t + 1, among=(new := words[t + 1])[new != words[t]])
            if not ale.game_over():  # which is true of a truncation too
                return ()
            tape.terminated[row, t], tape.truncated[row, t] = ale.game_over(with_truncation=False), ale.game_truncated()
            return (row,)

        return step_into

    def _learn_colours(self, t: int, *, among: np.ndarray) -> None:
        """Add to the palette if `among`, a part of the present screen `t`, has an index that is new."""
        if among.tobytes().translate(None, self._known):
            assert self._palette is not None
            indices, places = np.unique(self._screens[t], return_index=True)
            self._palette[indices] = self._env.ale.getScreenRGB().reshape(-1, 3)[places]
            self._known = bytes({*self._known, *indices.tolist()})

    def info(self) -> Any:
        """That of the latest step."""
        return self._env._get_info()
