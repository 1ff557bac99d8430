"""Hides the ways in which gym's vector envs reset by themselves."""

from __future__ import annotations

from typing import Any

import numpy as np

from distcollect.envs import spaces
from distcollect.envs.info import put_info, row_info
from distcollect.envs.tape import Tape
from distcollect.seeding import spawn_seeds

_HONOUR_RESET_MASK = {"SyncVectorEnv", "AsyncVectorEnv", "AtariVectorEnv"}


class VectorDriver:
    """`reset_into` and `step_into` for a vector env."""

    def __init__(self, env: Any, observations: spaces.Observations, info_keys: tuple[str, ...]) -> None:
        self._env, self._observations, self._info_keys = env, observations, info_keys
        self._count: int = env.num_envs
        core = env.unwrapped
        self._classes = {cls.__name__ for cls in type(core).__mro__}
        self._legacy = any(cls.__module__.startswith("gym.") for cls in type(core).__mro__)
        # The attribute comes first: AtariVectorEnv shares its metadata between instances.
        mode = getattr(core, "autoreset_mode", None) or core.metadata.get("autoreset_mode", "NextStep")
        mode = "SameStep" if self._legacy else getattr(mode, "value", mode)
        self._same_step = mode == "SameStep"
        if self._legacy:
            self.partial_resets = env is core and "SyncVectorEnv" in self._classes
        else:
            # A wrapper's state may rely on the dummy step, and some wrappers refuse a reset mask.
            honours_mask = bool(self._classes & _HONOUR_RESET_MASK) and (env is core or self._same_step)
            self.partial_resets = honours_mask or mode == "Disabled"
        self.dummy_steps = mode == "NextStep" and not self.partial_resets
        self._restarted: dict[int, tuple[Any, Any]] = {}

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int, seed: int | None) -> None:
        wanted = [row - first for row in rows]
        running = [i for i in wanted if i not in self._restarted]
        if len(wanted) == self._count and (running or seed is not None):
            self._restarted.clear()
            self._put(tape, t, wanted, first, *self._env.reset(seed=self._seeds(seed)))
            return
        for i in wanted:
            if i in self._restarted:
                self._put(tape, t, [i], first, *self._restarted.pop(i))
        if not running:
            return
        if not self.partial_resets:
            raise ValueError(f"{type(self._env).__name__} cannot reset one of its envs by itself: use a collector")
        if self._legacy:
            for i in running:
                self._put_one(tape, t, first + i, *self._env.envs[i].reset())
        else:
            mask = np.zeros(self._count, bool)
            mask[running] = True
            self._put(tape, t, running, first, *self._env.reset(options={"reset_mask": mask}))

    def _seeds(self, seed: int | None) -> Any:
        if seed is None or not self._classes & _HONOUR_RESET_MASK:
            return seed
        seeds = spawn_seeds(seed, self._count)
        return np.array(seeds) if "AtariVectorEnv" in self._classes else seeds

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        rows = slice(first, first + self._count)
        action = spaces.native_action(self._env.single_action_space, actions, rows)
        observation, reward, terminated, truncated, info = self._env.step(action)
        for key, values in self._observations.split(observation):
            tape.put_rows(key, rows, t + 1, values)
        ended = tape.put_outcome(rows, t, reward, terminated, truncated)
        if self._info_keys:
            for i in range(self._count):
                put_info(tape, first + i, t + 1, self._info_keys, self._step_info(info, i, first + i in ended), True)
        if self._same_step:
            self._restarted = {row - first: (observation, info) for row in ended}
            for row in ended:
                final = info["final_observation" if self._legacy else "final_obs"][row - first]
                for key, value in self._observations.split(final):
                    tape.put(key, row, t + 1, value)
        return ended

    def _step_info(self, info: Any, i: int, ended: bool) -> Any:
        if not (ended and self._same_step and "final_info" in info):
            return row_info(info, self._info_keys, i)
        return info["final_info"][i] if self._legacy else row_info(info["final_info"], self._info_keys, i)

    def _put(self, tape: Tape, t: int, chosen: list[int], first: int, observation: Any, info: Any) -> None:
        for key, values in self._observations.split(observation):
            picked = values[chosen] if isinstance(values, np.ndarray) else [values[i] for i in chosen]
            tape.put_rows(key, np.add(chosen, first), t, picked)
        for i in chosen if self._info_keys else ():
            put_info(tape, first + i, t, self._info_keys, row_info(info, self._info_keys, i), False)

    def _put_one(self, tape: Tape, t: int, row: int, observation: Any, info: Any) -> None:
        for key, value in self._observations.split(observation):
            tape.put(key, row, t, value)
        put_info(tape, row, t, self._info_keys, info, False)
