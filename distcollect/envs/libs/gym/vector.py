"""Hides the ways in which gym's vector envs reset by themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.envs.array_env import invoke, own_arguments, refusal
from distcollect.envs.infos import plain_info, plain_infos
from distcollect.envs.libs.envpool import check_pool, is_pool, with_new_seeds
from distcollect.envs.libs.gym import layers, spaces
from distcollect.envs.libs.gym.info import InfoRecorder, row_info
from distcollect.loop.errors import ENV_CODE
from distcollect.loop.tape import Tape
from distcollect.util.seeding import spawn_seeds

_HONOUR_RESET_MASK = {"SyncVectorEnv", "AsyncVectorEnv", "AtariVectorEnv"}
#: Where a vector env that resets on the same step puts what its envs returned.
_FINALS = {"final_info", "final_obs", "final_observation"}


class VectorDriver:
    """`reset_into` and `step_into` for a vector env."""

    def __init__(self, env: Any, observations: spaces.Observations, info: InfoRecorder) -> None:
        self._env, self._observations, self._info = env, observations, info
        self._num_envs: int = env.num_envs
        core = env.unwrapped
        if is_pool(core):
            check_pool(core.spec.config)
        #: The names of the unwrapped env's classes.
        self.classes = {cls.__name__ for cls in type(core).__mro__}
        self._legacy = any(cls.__module__.startswith("gym.") for cls in type(core).__mro__)
        # The attribute comes first: AtariVectorEnv shares its metadata between instances.
        mode = getattr(core, "autoreset_mode", None) or core.metadata.get("autoreset_mode", "NextStep")
        mode = "SameStep" if self._legacy else getattr(mode, "value", mode)
        self._same_step = mode == "SameStep"
        if self._legacy:
            self.partial_resets = env is core and "SyncVectorEnv" in self.classes
        else:
            # A wrapper's state may rely on the dummy step, and some wrappers refuse a reset mask.
            honours_mask = bool(self.classes & _HONOUR_RESET_MASK) and (env is core or self._same_step)
            self.partial_resets = honours_mask or mode == "Disabled"
        self.dummy_steps = mode == "NextStep" and not self.partial_resets
        self._has_wrapper_info = self._same_step and env is not core
        splits_actions = not self._legacy and bool(self.classes & {"SyncVectorEnv", "AsyncVectorEnv"})
        self._has_empty_actions = splits_actions and spaces.has_empty_part(env.single_action_space)
        if self._has_empty_actions:
            core.action_space = spaces.with_stand_ins(core.action_space, self._num_envs)
        #: By env, the observation and info of a reset that the vector env has made by itself on its last step.
        self._auto_resets: dict[int, tuple[Any, Any]] = {}
        self._has_been_reset = False
        #: The info of the latest step, the names that wrappers added to it, and the envs that ended.
        self._last_step: tuple[Any, list[str], Sequence[int]] = ({}, [], ())

    def prepare_seed(self, seed: int) -> Any:
        """Do what `reset(seed=)` will not, and return the vector env to use from now on."""
        if is_pool(self._env.unwrapped):
            self._env = with_new_seeds(self._env, spawn_seeds(seed, self._num_envs))
        return self._env

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int, seed: int | None) -> None:
        wanted = [row - row_offset for row in rows]
        running = [i for i in wanted if i not in self._auto_resets]
        if len(wanted) == self._num_envs and (running or seed is not None):
            self._auto_resets.clear()
            self._put(tape, t, wanted, row_offset, *self._reset_all(self._seeds(seed)))
            return
        for i in wanted:
            if i in self._auto_resets:
                self._put(tape, t, [i], row_offset, *self._auto_resets.pop(i))
        if not running:
            return
        if not self.partial_resets:
            raise ValueError(f"{type(self._env).__name__} cannot reset one of its envs by itself: use a collector")
        if self._legacy:
            for i in running:
                self._put_one(tape, t, row_offset + i, *_reset(self._env.envs[i]))
        else:
            mask = np.zeros(self._num_envs, bool)
            mask[running] = True
            self._put(tape, t, running, row_offset, *_reset(self._env, options={"reset_mask": mask}))

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int, seed: int | None) -> None:
        seeds, core, everyone = self._seeds(seed), self._env.unwrapped, list(range(self._num_envs))
        for i, start in enumerate(starts):
            if start.seed is None:
                continue
            if is_pool(core) or not (self.classes & _HONOUR_RESET_MASK or self._num_envs == 1):
                raise refusal(core, "seed", "its envs are not seeded one by one. Use a SerialEnv of single envs")
            if isinstance(seeds, int):
                seeds = start.seed
            else:
                seeds[i] = start.seed
        self._auto_resets.clear()
        if all(start.options is None for start in starts):
            self._put(tape, 0, everyone, row_offset, *self._reset_all(seeds))
            return
        passes_options_on = not self._legacy and bool(self.classes & {"SyncVectorEnv", "AsyncVectorEnv"})
        if not (passes_options_on and self._env is core):  # a vector wrapper's reset is meant for all envs at once
            raise refusal(self._env, "options", "its envs cannot each have their own. Use a SerialEnv of single envs")
        if not self._has_been_reset:  # a reset mask needs an observation of the other envs
            _reset(self._env, seed=seeds)
            self._has_been_reset = True
        layers.call_seed_methods_inside(core, seeds)
        for i in everyone:
            options = starts[i].options if i < len(starts) else None
            mask = {"reset_mask": np.equal(everyone, i)}
            self._put(tape, 0, [i], row_offset, *_reset(self._env, seed=seeds, options={**(options or {}), **mask}))

    def _reset_all(self, seeds: Any) -> Any:
        core = self._env.unwrapped
        if isinstance(seeds, list):
            layers.call_seed_methods_inside(core, seeds)
        elif isinstance(seeds, int):
            layers.call_seed_methods(core, seeds)
        return _reset(self._env, seed=seeds)

    def call_each(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The result of each env inside the vector env, or None if only the vector env or its wrappers can answer."""
        core = self._env.unwrapped
        if holders := [layers.holder_of(env, name) for env in layers.inner_envs(core)]:
            if not any(hasattr(holder, name) for holder in holders):
                return None
            if args or kwargs:  # its own `call` would give the same objects to all of its envs
                return [invoke(holder, name, *own_arguments(args, kwargs)) for holder in holders]
        if not hasattr(core, "call") or (layers.has_remote_envs(core) and not layers.remote_envs_have(core, name)):
            return None
        return list(core.call(name, *args, **kwargs))

    def last_infos(self, envs: list[int]) -> list[Info]:
        info, from_wrappers, ended = self._last_step
        if not (self._same_step and ended and "final_info" in info):
            return plain_infos(info, envs)
        of_step = plain_infos({name: info[name] for name in info if str(name).lstrip("_") not in _FINALS}, envs)
        of_wrappers = plain_infos({name: info[name] for name in from_wrappers}, envs)
        final = info["final_info"]
        finals = [plain_info(final[i]) for i in envs] if self._legacy else plain_infos(final, envs)
        return [
            final | added if i in ended else running
            for i, running, final, added in zip(envs, of_step, finals, of_wrappers, strict=True)
        ]

    def _seeds(self, seed: int | None) -> Any:
        if is_pool(self._env.unwrapped):
            return None
        if seed is None or not self.classes & _HONOUR_RESET_MASK:
            return seed
        seeds = spawn_seeds(seed, self._num_envs)
        return np.array(seeds) if "AtariVectorEnv" in self.classes else seeds

    def step_into(self, tape: Tape, row_offset: int, t: int, actions: Any) -> list[int]:
        rows = slice(row_offset, row_offset + self._num_envs)
        action = spaces.native_action(self._env.single_action_space, actions, rows)
        if self._has_empty_actions:
            action = spaces.one_for_each_env(self._env.single_action_space, action, self._num_envs)
        if self._has_wrapper_info:
            result, from_wrappers = self._step_wrapped(action)
        else:
            with ENV_CODE:
                result, from_wrappers = self._env.step(action), []
        observation, reward, terminated, truncated, info = result
        for key, values in self._observations.split(observation):
            tape.put_rows(key, rows, t + 1, values)
        ended = tape.put_outcome(rows, t, reward, terminated, truncated)
        self._last_step = info, from_wrappers, ended and [row - row_offset for row in ended]
        if self._info.names:
            for i in range(self._num_envs):
                own_info = self._step_info(info, i, from_wrappers, ended=row_offset + i in ended)
                self._info.put_step(tape, row_offset + i, t + 1, own_info)
            self._info.check_spelling(info, ended=bool(ended))
        if self._same_step:
            if from_wrappers:
                info = {name: value for name, value in info.items() if name not in from_wrappers}
            self._auto_resets = {row - row_offset: (observation, info) for row in ended}
            for row in ended:
                final = info["final_observation" if self._legacy else "final_obs"][row - row_offset]
                for key, value in self._observations.split(final):
                    tape.put(key, row, t + 1, value)
        return ended

    def _step_wrapped(self, action: Any) -> tuple[Any, list[str]]:
        """The step's result, and the names that the vector env's wrappers added to its info.

        Where an episode ends in `SAME_STEP` mode, the envs' own entries describe the reset, while the wrappers'
        entries beside them describe the step. Only a look at the unwrapped env's result tells the two apart.
        """
        core = self._env.unwrapped
        core_step, assigned_step = core.step, vars(core).get("step")
        core_names: list[set[str]] = []

        def step_and_look(*args: Any, **kwargs: Any) -> Any:
            result = core_step(*args, **kwargs)
            core_names.append(set(result[4]))
            return result

        core.step = step_and_look
        try:
            with ENV_CODE:
                result = self._env.step(action)
        finally:
            if assigned_step is None:
                del core.step
            else:
                core.step = assigned_step
        return result, [name for name in result[4] if core_names and name not in core_names[-1]]

    def _step_info(self, info: Any, i: int, from_wrappers: list[str], *, ended: bool) -> Any:
        if not (ended and self._same_step and "final_info" in info):
            return row_info(info, self._info.names, i)
        final = info["final_info"][i] if self._legacy else row_info(info["final_info"], self._info.names, i)
        return {**final, **row_info(info, [name for name in self._info.names if name in from_wrappers], i)}

    def _put(self, tape: Tape, t: int, chosen: list[int], row_offset: int, observation: Any, info: Any) -> None:
        for key, values in self._observations.split(observation):
            picked = values[chosen] if isinstance(values, np.ndarray) else [values[i] for i in chosen]
            tape.put_rows(key, np.add(chosen, row_offset), t, picked)
        for i in chosen if self._info.names else ():
            self._info.put_reset(tape, row_offset + i, t, row_info(info, self._info.names, i))

    def _put_one(self, tape: Tape, t: int, row: int, observation: Any, info: Any) -> None:
        for key, value in self._observations.split(observation):
            tape.put(key, row, t, value)
        self._info.put_reset(tape, row, t, info)


def _reset(env: Any, **options: Any) -> Any:
    with ENV_CODE:
        return env.reset(**options)
