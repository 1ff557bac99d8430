"""Envs from EnvPool."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distcollect.compat.others import is_a
from distcollect.compat.pools import Pool, State, filled
from distcollect.data.group import Start
from distcollect.data.infos import Info, InfoTable
from distcollect.data.spec_trees import batched
from distcollect.envs.array_env import refusal
from distcollect.envs.libs.gym import spaces
from distcollect.envs.libs.gym.info import InfoKeys, InfoRecorder, row_info
from distcollect.envs.native import LibraryEnv, import_extra
from distcollect.loop.env import Bound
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
    #: What the latest step gave.
    _last_state: Sequence[np.ndarray] = ()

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
        #: The envs that have ended and not been reset, and the latest actions of the envs.
        self._ended: list[int] = []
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

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.env)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        envs = [row - row_offset for row in rows]
        if ended := sorted(set(envs).intersection(self._ended)):
            state = self._go_on_after_end(np.array(ended, np.int32))
            self._ended = sorted(set(self._ended).difference(ended))
            self._put_reset(tape, t, row_offset, filled(self._pool.observation, state), filled(self._pool.info, state))
        if len(ended) < len(envs):
            pool, running = self.env, np.setdiff1d(envs, ended).astype(np.int32)
            with ENV_CODE:
                observation, info = pool.reset(running)
            self._put_reset(tape, t, row_offset, observation, info)

    def _go_on_after_end(self, envs: np.ndarray) -> State:
        """The step after an end ignores its action and resets. Unlike `reset`, it goes on to the game's next life."""
        action = _rows_of(self._last_actions, envs)
        with ENV_CODE:
            return self._pool.step(action, envs)

    def _put_reset(self, tape: Tape, t: int, row_offset: int, observation: Any, info: Any) -> None:
        for key, values in self._observations.split(observation):
            tape.put_rows(key, info["env_id"] + row_offset, t, values)
        for i, env_id in enumerate(info["env_id"]) if self._info.names else ():
            self._info.put_reset(tape, env_id + row_offset, t, row_info(info, self._info.names, i))

    def bind(self, tape: Tape, row_offset: int) -> Bound:
        """A pool's arrays have the shapes and dtypes of its spec, so they are stored as they come."""
        own, pool, everyone = (
            slice(row_offset, row_offset + self.rows),
            self._pool,
            np.arange(self.rows, dtype=np.int32),
        )
        tape.expect_reward((1,))
        rewards, terminations, truncations = (
            each[own].T for each in (tape.scalar_reward, tape.terminated, tape.truncated)
        )
        columns = [
            (tape.obs[key][own].swapaxes(0, 1), place) for key, place in self._observations.split(pool.observation)
        ]
        space, is_plain = self._action_space, spaces.takes_rows_as_they_are(self._action_space)

        def step_into(t: int, actions: Any, rows: list[int] | None = None) -> list[int]:
            action = self._last_actions = actions[own] if is_plain else spaces.native_action(space, actions, own)
            envs = everyone if rows is None or len(rows) == len(everyone) else np.array(rows, np.int32)
            if envs is not everyone:
                action = _rows_of(action, envs)
            with ENV_CODE:
                state = self._last_state = pool.step(action, envs)
            at, done = ... if envs is everyone else state[pool.env_id], state[pool.done]
            for column, place in columns:
                column[t + 1, at] = state[place]
            rewards[t, at], places = state[pool.reward], done.nonzero()[0]
            if len(places):
                truncations[t, at], terminations[t, at] = state[pool.truncated], done > state[pool.truncated]
            ended: list[int] = places.tolist() if envs is everyone else sorted(state[pool.env_id][places].tolist())
            self._ended = ended
            if self._info.names:
                self._put_infos(tape, t + 1, row_offset, filled(pool.info, state))
            return [row_offset + env for env in ended] if row_offset else ended

        def reset_into(t: int, rows: list[int]) -> Iterable[Info]:
            if row_offset or rows != self._ended or self._info.names:
                return in_general.reset(t, rows)
            envs, self._ended = np.array(rows, np.int32), []
            infos, state = _info_table(pool.info, self._last_state, envs), self._go_on_after_end(envs)
            for column, place in columns:
                column[t][state[pool.env_id]] = state[place]
            return infos

        in_general = super().bind(tape, row_offset)
        return Bound(step_into, reset_into, step_into)

    def _put_infos(self, tape: Tape, t: int, row_offset: int, info: Any) -> None:
        for i, env in enumerate(info["env_id"].tolist()):
            self._info.put_step(tape, row_offset + env, t, row_info(info, self._info.names, i))
        self._info.check_spelling(info, ended=bool(self._ended))

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        if any(start.seed is not None for start in starts):
            raise refusal(self, "seed", "EnvPool's seeds are fixed when a pool is made. Use a SerialEnv of GymEnvs")
        super().start_episodes(tape, starts, row_offset)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        if not self._last_state:
            return [{}] * len(rows)
        place_of = {env + row_offset: i for i, env in enumerate(self._last_state[self._pool.env_id].tolist())}
        return list(_info_table(self._pool.info, self._last_state, np.array([place_of[row] for row in rows])))

    def close(self) -> None:
        self._ended, self._last_state = [], ()
        vars(self).pop("_pool", None)
        if (pool := vars(self).pop("env", None)) is not None:
            pool.close()


def _rows_of(action: Any, envs: np.ndarray) -> Any:
    if isinstance(action, dict):
        return {name: _rows_of(each, envs) for name, each in action.items()}
    return action.take(envs, 0)


def _info_table(info: dict[str, Any], state: Sequence[np.ndarray], places: np.ndarray) -> InfoTable:
    """The numbers in a `Pool`'s `info`, for the envs at these places of `state`."""
    entries: dict[str, Iterable[Any]] = {}
    for name, entry in info.items():
        if type(entry) is dict:
            entries[name] = _info_table(entry, state, places)
        elif state[entry].ndim == 1:
            entries[name] = state[entry].take(places).tolist()
    return InfoTable(len(places), entries)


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
