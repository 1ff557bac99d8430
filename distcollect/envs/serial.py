"""A batch of envs in this process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.running_statistics import RunningStatistics, joined, shared_out
from distcollect.data.specs import Device
from distcollect.envs.array_env import ArrayEnv, own_arguments
from distcollect.envs.batch import Description, EnvBatch, Factory
from distcollect.envs.creator import as_array_env
from distcollect.loop.env import Bound
from distcollect.loop.errors import SpecsChanged, add_place
from distcollect.loop.tape import Tape
from distcollect.process import worker_info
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
        envs = []
        for create, info in zip(self._creators, worker_info.split(self._worker, self.num_envs), strict=True):
            with worker_info.given(info):
                envs.append(as_array_env(create()))
        return envs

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
        infos, envs, size = [], self._envs, self._rows_per_env
        for row in rows:
            i = (row - row_offset) // size
            infos += envs[i].last_infos([row], row_offset + i * size)
        return infos

    def bind(self, tape: Tape, row_offset: int) -> Bound:
        size = self._rows_per_env
        bound = [env.bind(tape, row_offset + i * size) for i, env in enumerate(self._envs)]
        takes_lists = all(each.takes_lists for each in bound)
        steps = [each.step if each.takes_lists == takes_lists else each.step_on_arrays for each in bound]
        resets = [each.reset for each in bound]

        def step_into(t: int, actions: Any, envs: Iterable[int] = range(len(steps))) -> list[int]:
            ended: list[int] = []
            try:
                for i in envs:
                    if own := steps[i](t, actions):
                        ended += own
            except BaseException as error:
                add_place(error, f"env {i} of a SerialEnv")
                raise
            return ended

        def reset_into(t: int, rows: Sequence[int]) -> list[Info]:
            infos: list[Info] = []
            try:
                for row in rows:
                    infos += resets[row - row_offset](t, (row,))
            except BaseException as error:
                add_place(error, f"env {row - row_offset} of a SerialEnv")
                raise
            return infos

        if size > 1:
            return Bound(step_into, super().bind(tape, row_offset).reset, None, takes_lists)
        return Bound(step_into, reset_into, step_into, takes_lists)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self.start()
        results = []
        for env in self._envs:
            own_args, own_kwargs = own_arguments(args, kwargs)
            results += env.call(name, *own_args, **own_kwargs)
        return results

    def close(self) -> None:
        self.started = False
        with contextlib.ExitStack() as closing:  # one that raises does not keep the others open
            for env in reversed(vars(self).pop("_envs", ())):
                closing.callback(env.close)
