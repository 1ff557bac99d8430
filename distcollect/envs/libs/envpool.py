"""Envs from EnvPool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distcollect.compat.others import is_a
from distcollect.data.group import Start
from distcollect.data.keys import NEXT_REWARD
from distcollect.data.spec_trees import batched
from distcollect.envs.array_env import refusal
from distcollect.envs.infos import plain_infos
from distcollect.envs.libs.gym import spaces
from distcollect.envs.libs.gym.info import InfoKeys, InfoRecorder, row_info
from distcollect.envs.native import LibraryEnv, import_extra
from distcollect.loop.actions import select
from distcollect.loop.env import Info
from distcollect.loop.errors import ENV_CODE
from distcollect.loop.tape import Tape
from distcollect.process.hardware import cpu_budget
from distcollect.util import checks
from distcollect.util.seeding import spawn_seeds


class MultiThreadedEnv(LibraryEnv):
    """`num_workers` envs stepped by EnvPool's threads. Discrete actions are indices. It needs the extra `envpool`.

    Args:
        num_workers: The number of envs.
        env_name: The id that EnvPool knows the env by, such as "Pong-v5". A leading "ALE/" is dropped.
        create_env_kwargs: Keyword arguments for `envpool.make`. By default `num_threads` fits the job's CPUs.
        info_keys: The entries of `info` to record. A mapping gives each its name in the batch, so
            `{"raw_reward": "reward"}` records Atari's unclipped reward.
        **kwargs: More keyword arguments for `envpool.make`.

    Example:
        >>> from distcollect import MultiThreadedEnv
        >>> env = MultiThreadedEnv(4, "Pendulum-v1")
        >>> env.rollout(5)["observation"].shape
        torch.Size([4, 5, 3])
        >>> env.close()
    """

    can_step_some = True

    def __init__(
        self,
        num_workers: int,
        env_name: str,
        create_env_kwargs: Mapping[str, Any] | None = None,
        *,
        info_keys: InfoKeys = (),
        **kwargs: Any,
    ) -> None:
        num_envs = checks.integer("num_workers", num_workers, 1)
        super().__init__(batch_size=(num_envs,))
        self._library = import_extra("envpool", "envpool")
        self._name = env_name.removeprefix("ALE/")
        if self._name not in self._library.list_all_envs():
            raise ValueError(f"EnvPool has no env {env_name!r}: envpool.list_all_envs() lists those that it has")
        self._options = {"num_threads": min(num_envs, cpu_budget()), **(create_env_kwargs or {}), **kwargs}
        if self._options.setdefault("num_envs", num_envs) != num_envs:
            raise ValueError(f"num_envs={self._options['num_envs']} must be left out, or equal num_workers={num_envs}")
        self._options.setdefault("batch_size", num_envs)
        # Left alone, every pool would start from seed 42.
        self._options.setdefault("seed", spawn_seeds(None, num_envs))
        spec = self._library.make_spec(self._name, **self._options)
        check_pool(spec.config)
        self._observations = spaces.Observations(spec.gymnasium_observation_space)
        self._info = InfoRecorder(info_keys, observations=self._observations.spec)
        self._action_space = spec.gymnasium_action_space
        #: The info of the latest step, and the envs that took it, if not all did.
        self._last_step: tuple[Any, list[int] | None] = ({}, None)
        #: The envs that have ended and not been reset, and the latest actions of the envs.
        self._ended: set[int] = set()
        self._last_actions: Any = None
        self.observation_spec = batched(self._observations.spec, self.batch_size)
        self.action_spec = batched(spaces.action_spec(self._action_space, one_hot=False), self.batch_size)

    @cached_property
    def env(self) -> Any:
        """The pool, which is made on first use, so that seeding need not make it twice."""
        return self._library.make(self._name, "gymnasium", **self._options)

    def _set_seed(self, seed: int) -> None:
        self.close()  # a pool's seeds are fixed when it is made
        self._options["seed"] = spawn_seeds(seed, self.rows)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        envs = [row - row_offset for row in rows]
        if ended := [i for i in envs if i in self._ended]:
            # The step after an end ignores its action and resets. Unlike `reset`, it goes on to the game's next life.
            self._ended.difference_update(ended)
            observation, *_, info = self._step_some(self._last_actions, ended)
            self._put_reset(tape, t, row_offset, observation, info)
        if len(ended) < len(envs):
            pool, running = self.env, np.setdiff1d(envs, ended).astype(np.int32)
            with ENV_CODE:
                observation, info = pool.reset(running)
            self._put_reset(tape, t, row_offset, observation, info)

    def _put_reset(self, tape: Tape, t: int, row_offset: int, observation: Any, info: Any) -> None:
        for key, values in self._observations.split(observation):
            tape.put_rows(key, info["env_id"] + row_offset, t, values)
        for i, env_id in enumerate(info["env_id"]) if self._info.names else ():
            self._info.put_reset(tape, env_id + row_offset, t, row_info(info, self._info.names, i))

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> list[int]:
        rows = slice(row_offset, row_offset + self.rows)
        pool, action = self.env, spaces.native_action(self._action_space, actions, rows)
        with ENV_CODE:
            observation, reward, terminated, truncated, info = pool.step(action)
        for key, values in self._observations.split(observation):
            tape.put_rows(key, rows, t + 1, values)
        ended = tape.put_outcome(rows, t, reward, terminated, truncated)
        self._last_step = info, None
        if ended:
            self._ended, self._last_actions = {row - row_offset for row in ended}, select(actions, rows)
        else:
            self._ended.clear()
        if self._info.names:
            for i in range(self.rows):
                self._info.put_step(tape, row_offset + i, t + 1, row_info(info, self._info.names, i))
            self._info.check_spelling(info, ended=bool(ended))
        return ended

    def _step_some(self, actions: Any, envs: list[int]) -> Any:
        chosen = np.array(envs, np.int32)
        pool, action = self.env, spaces.native_action(self._action_space, select(actions, chosen), slice(None))
        with ENV_CODE:
            return pool.step(action, chosen)

    def step_some_into(self, tape: Tape, t: int, actions: Any, rows: list[int]) -> list[int]:
        observation, reward, terminated, truncated, info = self._step_some(actions, rows)
        stepped = info["env_id"]
        for key, values in self._observations.split(observation):
            tape.put_rows(key, stepped, t + 1, values)
        tape.outcomes[NEXT_REWARD][stepped, t, 0] = reward
        tape.terminated[stepped, t], tape.truncated[stepped, t] = terminated, truncated
        self._last_step = info, stepped.tolist()
        for i, row in enumerate(stepped) if self._info.names else ():
            self._info.put_step(tape, row, t + 1, row_info(info, self._info.names, i))
        return tape.ended(slice(0, self.rows), t)

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        if any(start.seed is not None for start in starts):
            raise refusal(self, "seed", "EnvPool's seeds are fixed when a pool is made. Use a SerialEnv of GymEnvs")
        super().start_episodes(tape, starts, row_offset)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        info, stepped = self._last_step
        return plain_infos(info, [row - row_offset if stepped is None else stepped.index(row) for row in rows])

    def close(self) -> None:
        self._ended.clear()
        if (pool := vars(self).pop("env", None)) is not None:
            pool.close()


def check_pool(config: Any) -> None:
    """Refuse a pool whose step does not return one row for each of its envs."""
    if config.batch_size not in (0, config.num_envs):
        raise ValueError(
            f"with batch_size={config.batch_size}, each step of this EnvPool returns only that many of its "
            f"{config.num_envs} envs, whichever are ready: leave batch_size out, and add workers for more overlap"
        )
    if config.max_num_players != 1:
        raise ValueError("this EnvPool env has several players, and a collector steps one for each env")


def is_pool(env: Any) -> bool:
    """Whether `envpool.make` returned this object."""
    return is_a(env, "EnvPoolMixin")


def with_new_seeds(env: Any, seeds: list[int]) -> Any:
    """A pool, or the wrappers around one, with a pool of the same options and these seeds in its place.

    A pool's seeds are fixed when it is made, and it ignores `reset(seed=)`.
    """
    if not is_pool(env):
        if "env" in vars(env):
            env.env = with_new_seeds(env.env, seeds)
        return env
    config = env.spec.config._replace(seed=0, env_seed=seeds)  # what `envpool.make` turns a list of seeds into
    pool = type(env)(type(env.spec)(config))
    vars(pool).update({name: value for name, value in vars(env).items() if name != "spec"})  # as for rendering
    return pool
