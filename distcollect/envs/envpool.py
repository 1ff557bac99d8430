"""Envs from EnvPool."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from distcollect.envs import spaces
from distcollect.envs.array_env import ArrayEnv, import_extra
from distcollect.envs.base import invoke
from distcollect.envs.tape import Tape
from distcollect.hardware import cpu_budget
from distcollect.seeding import spawn_seeds
from distcollect.specs import batched


class MultiThreadedEnv(ArrayEnv):
    """`num_workers` envs stepped by EnvPool's threads. Discrete actions are indices."""

    def __init__(
        self, num_workers: int, env_name: str, create_env_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(num_workers, int) or num_workers < 1:
            raise ValueError(f"num_workers must be an integer of at least 1, not {num_workers!r}")
        super().__init__(batch_size=(num_workers,))
        self._library = import_extra("envpool", "envpool")
        self._name = env_name.removeprefix("ALE/")
        if self._name not in self._library.list_all_envs():
            raise ValueError(f"EnvPool has no env {env_name!r}: envpool.list_all_envs() lists those that it has")
        self._options = {"num_threads": min(num_workers, cpu_budget()), **(create_env_kwargs or {}), **kwargs}
        for name in ("num_envs", "batch_size"):
            if self._options.setdefault(name, num_workers) != num_workers:
                raise ValueError(f"{name}={self._options[name]} must be left out, or equal num_workers={num_workers}")
        # Left alone, every pool would start from seed 42.
        self._options.setdefault("seed", spawn_seeds(np.random.SeedSequence(), num_workers))
        spec = self._library.make_spec(self._name, **self._options)
        if spec.config.max_num_players != 1:
            raise ValueError(f"{env_name!r} has several players, and MultiThreadedEnv steps one for each env")
        self._observations = spaces.Observations(spec.gymnasium_observation_space)
        self._action_space = spec.gymnasium_action_space
        self.observation_spec = batched(self._observations.spec, self.batch_size)
        self.action_spec = batched(spaces.action_spec(self._action_space, one_hot=False), self.batch_size)

    @cached_property
    def _pool(self) -> Any:
        return self._library.make(self._name, "gymnasium", **self._options)

    def _set_seed(self, seed: int) -> None:
        self.close()  # a pool's seeds are fixed when it is made
        self._options["seed"] = spawn_seeds(seed, self.rows)

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        # Resetting by id spares the dummy step that EnvPool would take next.
        observation, info = self._pool.reset(np.array(rows, np.int32) - first)
        for key, values in self._observations.split(observation):
            tape.put_rows(key, info["env_id"] + first, t, values)

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        rows = slice(first, first + self.rows)
        observation, reward, terminated, truncated, _ = self._pool.step(
            spaces.native_action(self._action_space, actions, rows)
        )
        for key, values in self._observations.split(observation):
            tape.put_rows(key, rows, t + 1, values)
        return tape.put_outcome(rows, t, reward, terminated, truncated)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(getattr(self if hasattr(self, name) else self._pool, name), args, kwargs)]

    def close(self) -> None:
        if (pool := vars(self).pop("_pool", None)) is not None:
            pool.close()
