"""A batch of envs in processes of their own."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.buffer import BufferLayout
from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.keys import NEXT_REWARD
from distcollect.data.running_statistics import RunningStatistics, joined, shared_out
from distcollect.data.schema import Role, Schema
from distcollect.data.specs import Device
from distcollect.envs.batch import Description, EnvBatch, Factory
from distcollect.envs.creator import as_array_env
from distcollect.envs.processes import EnvProcesses, serve
from distcollect.loop.actions import select
from distcollect.loop.env import Bound
from distcollect.loop.errors import SpecsChanged
from distcollect.loop.tape import Rows, Tape
from distcollect.process import worker_info
from distcollect.process.hardware import share_cpus
from distcollect.process.shutdown import wind_up
from distcollect.process.warning_relay import SeenWarnings
from distcollect.process.worker_info import WorkerInfo
from distcollect.shipping.context import Context
from distcollect.shipping.generators import seeding_shared_generators
from distcollect.shipping.pickling import serialize
from distcollect.util import memory
from distcollect.util.seeding import seed_globals, spawn_seeds

#: What comes back through the pipe: each key's role, whether it has been widened, and its value in some rows.
_Unshared = dict[Key, tuple[Role, bool, np.ndarray]]


class ParallelEnv(EnvBatch):
    """`num_workers` envs stepped at the same time, each in its own process.

    Every step is a round trip to each process, so this pays only for slow envs. The processes start on first use,
    with the script's state at that moment. If you step it yourself, a call that lasts 30 s draws warnings that name the
    env, and Ctrl-C ends the processes.

    Args:
        num_workers: The number of envs.
        create_env_fn: A function that makes an env, or a list with one for each env.
        create_env_kwargs: Keyword arguments for that function, or a list with those of each env.
        use_buffers: Whether tensor observations come back through shared memory. All else is pickled.
        device: Where the TensorDicts of `reset`, `step` and `rollout` lie. None is the CPU.

    Example:
        >>> from distcollect import GymEnv, ParallelEnv
        >>> env = ParallelEnv(2, lambda: GymEnv("Pendulum-v1"))
        >>> env.rollout(5)["observation"].shape
        torch.Size([2, 5, 3])
        >>> env.close()
    """

    _shared: Arrays
    _last_infos: list[Info]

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
    def _warnings(self) -> SeenWarnings:
        """It outlives the processes, which are started once more if a spec is read first."""
        return SeenWarnings()

    @functools.cached_property
    def _processes(self) -> EnvProcesses:
        processes = EnvProcesses(f"{__name__}:_serve", count=self.num_envs, seen=self._warnings)
        try:
            # From numpy's generator, so that what the factories draw is seeded if this process is.
            seeds = spawn_seeds(int(np.random.randint(2**31)), self.num_envs)
            common = {"context": Context.capture(), "num_envs": self.num_envs}
            infos = worker_info.split(self._worker, self.num_envs)
            builds = {
                i: {"creator": serialize("create_env_fn", creator), "seed": seeds[i], "info": infos[i], **common}
                for i, creator in enumerate(seeding_shared_generators(self._creators))
            }
            descriptions, indices_read = zip(*processes.ask("build", builds).values(), strict=True)
            for info, indices in zip(infos, indices_read, strict=True):
                if info and info.place:
                    info.place.read = indices
            self._adopt(descriptions)
            self._share_memory(processes)
            self._last_infos = [{}] * self.rows
        except BaseException:
            processes.close()
            raise
        return processes

    def _share_memory(self, processes: EnvProcesses) -> None:
        self._shared = {}
        layout = _shared_layout(self.schema, self.rows)
        if self.use_buffers and layout.size:
            segment = memory.Segment(layout.size)
            self._shared = layout.views(segment.array)
            shares = {i: {"path": segment.path, "layout": layout, "rows": self._rows_of(i)} for i in self._indices}
            processes.ask("share", shares)

    @property
    def _indices(self) -> range:
        return range(self.num_envs)

    def _rows_of(self, index: int, row_offset: int = 0) -> slice:
        start = row_offset + index * self._rows_per_env
        return slice(start, start + self._rows_per_env)

    def _describe(self) -> None:
        self._processes  # noqa: B018 - starting them describes the batch
        if not self.started:  # reading a spec leaves no process behind
            self.close()

    def _ask(self, method: str, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        self.start()
        return self._processes.ask(method, arguments)

    def _set_seed(self, seed: int) -> None:
        self._ask("seed", {i: {"seed": own} for i, own in enumerate(spawn_seeds(seed, self.num_envs))})

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        by_env = self._group_by_env(rows, row_offset)
        asked = {i: {"rows": [(row - row_offset) % self._rows_per_env for row in own]} for i, own in by_env.items()}
        for i, unshared in self._ask_for_reset("reset", asked).items():
            _put_unshared(tape, np.array(by_env[i]), t, unshared)
        self._put_shared(tape, t, rows, row_offset)

    def _ask_for_reset(self, method: str, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, _Unshared]:
        self._last_reset, replies = list(arguments), self._ask(method, arguments)
        if None in replies.values():
            self.hold_reset()
            self._adopt_after_reset(self._ask("describe", {i: {} for i in replies}))
            self._share_memory(self._processes)
            raise SpecsChanged
        return replies

    def hold_reset(self) -> None:
        self._ask("hold_reset", {i: {} for i in self._last_reset})

    def running_statistics(self) -> RunningStatistics:
        return joined(self._statistics_of_each())

    def _statistics_of_each(self) -> list[RunningStatistics]:
        return list(self._ask("running_statistics", {i: {} for i in self._indices}).values())

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        parts = shared_out(statistics, like=self._statistics_of_each())
        self._ask("load_running_statistics", {i: {"statistics": own} for i, own in enumerate(parts)})

    def _put_shared(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        for key, column in self._shared.items():
            tape.obs[key][rows, t] = column[np.subtract(rows, row_offset), 1]

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        asked = {i: {"starts": serialize("tasks", own)} for i, own in self._starts_by_env(starts).items()}
        for i, unshared in self._ask_for_reset("start_episodes", asked).items():
            _put_unshared(tape, self._rows_of(i, row_offset), 0, unshared)
        self._put_shared(tape, 0, list(range(row_offset, row_offset + len(asked) * self._rows_per_env)), row_offset)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        return [self._last_infos[row - row_offset] for row in rows]

    def bind(self, tape: Tape, row_offset: int) -> Bound:
        def step_into(t: int, actions: Any, rows: list[int]) -> list[int]:
            self._step_envs(tape, t, actions, {row: self._rows_of(row) for row in rows})
            self._put_shared(tape, t + 1, rows, 0)
            return tape.ended(slice(0, self.rows), t)

        return super().bind(tape, row_offset)._replace(step_some=step_into if self.can_step_some else None)

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> list[int]:
        self._step_envs(tape, t, actions, {i: self._rows_of(i, row_offset) for i in self._indices})
        every_row = slice(row_offset, row_offset + self.rows)
        for key, column in self._shared.items():
            tape.obs[key][every_row, t + 1] = column[:, 1]
        return tape.ended(every_row, t)

    def _step_envs(self, tape: Tape, t: int, actions: Any, rows: Mapping[int, slice]) -> None:
        """Step the envs with these indices, and write all that does not come through shared memory into their rows."""
        state_keys = self.schema.keys_with(Role.STATE)
        asked = {
            i: {"actions": select(actions, own), "state": {key: tape.obs[key][own, t] for key in state_keys}}
            for i, own in rows.items()
        }
        for i, (unshared, outcomes, undeclared, infos) in self._ask("step", asked).items():
            self._last_infos[self._rows_of(i)] = infos
            _put_unshared(tape, rows[i], t + 1, unshared)
            if NEXT_REWARD in outcomes:
                tape.expect_reward(outcomes[NEXT_REWARD].shape[1:])
            for key, values in outcomes.items():
                if key in undeclared:
                    tape.put_group_reward(key, rows[i], t, values, batch_dims=undeclared[key])
                else:
                    tape.outcomes[key][rows[i], t] = values

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = self._ask("call", {i: {"name": name, "args": args, "kwargs": kwargs} for i in self._indices})
        return [result for of_one_env in results.values() for result in of_one_env]

    def close(self) -> None:
        if processes := vars(self).pop("_processes", None):
            processes.close()
        self._shared = {}
        self.started = False


def _shared_layout(schema: Schema, rows: int) -> BufferLayout[Key]:
    """The tensor observations of a tape of one step, which has room for the value before and after it."""
    tensors = {key: field for key, field in schema.stored_once.items() if not field.dtype.hasobject}
    return BufferLayout({key: ((rows, 2, *field.shape), field.dtype) for key, field in tensors.items()})


def _put_unshared(tape: Tape, rows: Rows, t: int, unshared: _Unshared) -> None:
    for key, (role, was_widened, values) in unshared.items():
        tape.put_any(key, rows, t, values, role)
        if was_widened:
            tape.mark_widened(key)


class _RemoteEnv:
    """One env in its own process, on a tape of one step. `ParallelEnv` calls these methods by name."""

    def build(
        self, *, context: Context, creator: bytes, num_envs: int, seed: int, info: WorkerInfo | None
    ) -> tuple[Description, list[int]]:
        """Also returns the values of `env_index` that were read."""
        share_cpus(num_envs)
        worker_info.give_to_process(info)
        context.apply()
        seed_globals(seed)
        self._env = as_array_env(pickle.loads(creator)())
        self._env.start()
        if info and isinstance(self._env, EnvBatch):
            worker_info.give_to_process(info.at(None))
        return self.describe(), info.place.indices_read() if info and info.place else []

    def describe(self) -> Description:
        """It also lays the tape out for the specs as they are now."""
        self._tape = Tape(self._env.schema, rows=self._env.rows, steps=1)
        self._shared: Arrays = {}
        return Description.of(self._env)

    def share(self, *, path: str, layout: BufferLayout[Key], rows: slice) -> None:
        self._shared = {key: view[rows] for key, view in layout.views(memory.attach(path)).items()}
        self._tape.obs.update(self._shared)

    def seed(self, *, seed: int) -> None:
        seed_globals(seed)
        self._env.set_seed(seed)

    def reset(self, *, rows: list[int]) -> _Unshared | None:
        """Like `start_episodes`, it returns None if the specs have changed."""
        try:
            self._env.reset_into(self._tape, 1, rows, 0)
        except SpecsChanged:
            return None
        return self._unshared(rows)

    def start_episodes(self, *, starts: bytes) -> _Unshared | None:
        if self._tape.schema.stored_once != self._env.schema.stored_once:  # no group may see an earlier one's columns
            self._tape = Tape(self._env.schema, rows=self._env.rows, steps=1)
            self._tape.obs.update(self._shared)
        try:
            self._env.start_episodes(self._tape, pickle.loads(starts), 0)
        except SpecsChanged:
            return None
        for column in self._tape.obs.values():
            column[:, 1] = column[:, 0]
        return self._unshared(slice(None))

    def step(self, *, actions: Any, state: Arrays) -> tuple[_Unshared, Arrays, dict[Key, int], list[Info]]:
        """Also returns the `batch_dims` of the rewards that the env's schema lacks."""
        tape = self._tape
        tape.rewind()
        for key, values in state.items():
            tape.put_rows(key, slice(0, tape.rows), 0, values)
        self._env.bind(tape, 0).step_on_arrays(0, actions)
        outcomes = {key: column[:, 0] for key, column in tape.outcomes.items()}
        undeclared = {key: tape.schema.fields[key].batch_dims for key in outcomes if key not in self._env.schema.fields}
        # With every step, since asking at the end of an episode would cost a round trip.
        return self._unshared(slice(None)), outcomes, undeclared, self._env.last_infos(list(range(tape.rows)), 0)

    def __getattr__(self, name: str) -> Any:
        """The env's own methods, such as `hold_reset`."""
        return getattr(object.__getattribute__(self, "_env"), name)

    def call(self, *, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._env.call(name, *args, **kwargs)

    def close(self) -> None:
        if hasattr(self, "_env"):  # or else the factory raised
            self._env.close()

    def _unshared(self, rows: slice | list[int]) -> _Unshared:
        fields = self._tape.schema.fields
        return {
            key: (fields[key].role, fields[key].widened, column[rows, 1])
            for key, column in self._tape.obs.items()
            if key not in self._shared
        }


def _serve(fd: int) -> None:
    env = _RemoteEnv()
    try:
        serve(env, fd)
        env.close()
    finally:
        wind_up()
