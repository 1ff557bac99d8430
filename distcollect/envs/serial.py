"""A batch of envs in this process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from distcollect.data.group import Start
from distcollect.data.running_statistics import RunningStatistics, joined, shared_out
from distcollect.data.specs import Device
from distcollect.envs.array_env import ArrayEnv, own_arguments
from distcollect.envs.batch import Description, EnvBatch, Factory
from distcollect.envs.creator import as_array_env
from distcollect.loop.env import Info
from distcollect.loop.errors import SpecsChanged, add_place
from distcollect.loop.tape import Tape
from distcollect.util.seeding import spawn_seeds

T = TypeVar("T")


class SerialEnv(EnvBatch):
    """`num_workers` envs stepped one after another in this process. They are made on first use.

    The envs need the same specs, though their bounds may differ.

    Args:
        num_workers: The number of envs.
        create_env_fn: A function that makes an env, or a list with one for each env.
        create_env_kwargs: Keyword arguments for that function, or a list with those of each env.
        use_buffers: Has no effect here. It is taken so that `SerialEnv` can stand in for `ParallelEnv`.
        device: Where the TensorDicts of `reset`, `step` and `rollout` lie. None is the CPU.

    Example:
        >>> from distcollect import GymEnv, SerialEnv
        >>> env = SerialEnv(4, lambda: GymEnv("Pendulum-v1"))
        >>> env.rollout(5)["observation"].shape
        torch.Size([4, 5, 3])
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factory | Sequence[Factory],
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        use_buffers: bool = True,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(num_workers, create_env_fn, create_env_kwargs, use_buffers, device=device)

    @functools.cached_property
    def _envs(self) -> list[ArrayEnv]:
        return [as_array_env(create()) for create in self._creators]

    @functools.cached_property
    def _steppers(self) -> list[tuple[Any, int]]:
        """Each env's `step_into` and its first row, looked up once."""
        return [(env.step_into, i * env.rows) for i, env in enumerate(self._envs)]

    def _describe(self) -> None:
        self._adopt([Description.of(env) for env in self._envs])
        first, *others = self._envs
        self.palette_keys = tuple(key for key in first.palette_keys if all(key in env.palette_keys for env in others))

    def _set_seed(self, seed: int) -> None:
        self.start()
        for env, own in zip(self._envs, spawn_seeds(seed, self.num_envs), strict=True):
            env.set_seed(own)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        by_env = self._group_by_env(rows, row_offset)
        self._reset_each(by_env, lambda env, own_rows, offset: env.reset_into(tape, t, own_rows, offset), row_offset)

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        by_env = self._starts_by_env(starts)
        self._reset_each(
            by_env, lambda env, own_starts, offset: env.start_episodes(tape, own_starts, offset), row_offset
        )

    def _reset_each(self, by_env: Mapping[int, T], reset: Callable[[ArrayEnv, T, int], None], row_offset: int) -> None:
        self.start()
        self._last_reset, have_changed = list(by_env), False
        for i, own in by_env.items():
            try:
                reset(self._envs[i], own, row_offset + i * self._rows_per_env)
            except SpecsChanged:
                have_changed = True
            except BaseException as error:
                add_place(error, f"env {i} of a SerialEnv")
                raise
        if have_changed:
            self.hold_reset()
            self._adopt_after_reset({i: Description.of(self._envs[i]) for i in by_env})
            raise SpecsChanged

    def hold_reset(self) -> None:
        for i in self._last_reset:
            self._envs[i].hold_reset()

    def running_statistics(self) -> RunningStatistics:
        return joined([env.running_statistics() for env in self._envs])

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        present = [env.running_statistics() for env in self._envs]
        for env, own in zip(self._envs, shared_out(statistics, like=present), strict=True):
            env.load_running_statistics(own)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        infos = []
        for row in rows:
            i = (row - row_offset) // self._rows_per_env
            infos += self._envs[i].last_infos([row], row_offset + i * self._rows_per_env)
        return infos

    def step_some_into(self, tape: Tape, t: int, actions: Any, rows: list[int]) -> list[int]:
        return self.step_into(tape, t, actions, 0, [self._steppers[row] for row in rows])

    def step_into(
        self, tape: Tape, t: int, actions: Any, row_offset: int, steppers: list[tuple[Any, int]] | None = None
    ) -> list[int]:
        ended: list[int] = []
        for step, own_offset in steppers or self._steppers:
            try:
                ended += step(tape, t, actions, row_offset + own_offset)
            except BaseException as error:
                add_place(error, f"env {own_offset // self._rows_per_env} of a SerialEnv")
                raise
        return ended

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self.start()
        results = []
        for env in self._envs:
            own_args, own_kwargs = own_arguments(args, kwargs)
            results += env.call(name, *own_args, **own_kwargs)
        return results

    def close(self) -> None:
        vars(self).pop("_steppers", None)
        self.started = False
        with contextlib.ExitStack() as closing:  # one that raises does not keep the others open
            for env in reversed(vars(self).pop("_envs", ())):
                closing.callback(env.close)
