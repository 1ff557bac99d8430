"""Tells the user's code which worker and env it belongs to."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path

from distcollect.process.scratch import Scratch


class EnvPlace:
    """An env's place in the run, or that of a batch of envs.

    Args:
        index: Its number, which for a batch is that of its first env if `size` is known.
        size: How many envs the learner knows it to hold. It cannot see into a function that makes a batch.
        scratch: Holds the folders of all the envs in one process.
    """

    def __init__(self, index: int, *, size: int = 1, scratch: Scratch | None = None, name: str = "env") -> None:
        self.index, self._size, self.scratch, self.name = index, size, scratch or Scratch(), name
        self._parts: list[EnvPlace] = []
        #: The numbers that were asked for here, or in the process that holds this env.
        self.read: list[int] = []

    def split(self, count: int) -> list[EnvPlace]:
        """The places of the envs of a batch that stands here. Other batches are taken to be of its size."""
        first = self.index if count == self._size else self.index * count
        self._parts = [EnvPlace(first + i, scratch=self.scratch, name=f"{self.name}-{i}") for i in range(count)]
        return self._parts

    def indices_read(self) -> list[int]:
        return [index for part in self._parts for index in part.indices_read()] if self._parts else self.read


class WorkerInfo:
    """What `get_worker_info` returns."""

    def __init__(self, *, node: int, worker_id: int, world_size: int, place: EnvPlace | None) -> None:
        self.node, self.worker_id, self._world_size, self.place = node, worker_id, world_size, place

    @property
    def env_index(self) -> int:
        place = self._own_place("env_index")
        place.read = [place.index]
        return self._index_in_run(place)

    def _index_in_run(self, place: EnvPlace) -> int:
        """Ranks take these numbers in turn, as they do the workers'."""
        return place.index * self._world_size + self.worker_id % self._world_size

    @property
    def scratch(self) -> Path:
        place = self._own_place("scratch")
        return place.scratch.folder(place.name)

    def _own_place(self, name: str) -> EnvPlace:
        if self.place is None:
            raise RuntimeError(
                f"this worker has a batch of envs, each with its own {name}: "
                "call get_worker_info() while the env is being made, and keep the result"
            )
        return self.place

    def at(self, place: EnvPlace | None) -> WorkerInfo:
        return WorkerInfo(node=self.node, worker_id=self.worker_id, world_size=self._world_size, place=place)

    def __repr__(self) -> str:
        index = self.place and self._index_in_run(self.place)
        return f"WorkerInfo(node={self.node}, worker_id={self.worker_id}, env_index={index})"


_of_call: contextvars.ContextVar[WorkerInfo | None] = contextvars.ContextVar("distcollect_worker", default=None)
_of_process: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In an env's factory: which env of the run it is making, as for a port or a folder. Outside a worker it is None.

    Returns:
        node: The number of the node, among its rank's. Each worker of the Multi classes is one.
        worker_id: As in `("collector", "worker_id")`.
        env_index: Counts the run's envs from 0, inside a `SerialEnv` or `ParallelEnv` too. A replacement gets the same
            number. If workers' batches differ in size, put the batches themselves in `create_env_fn`.
        scratch: The `Path` of a private folder of this env's, in its host's `TMPDIR`. It is made on first use, and
            removed when the env is closed or its worker ends, even by SIGKILL.

    Example:
        >>> from distcollect import GymEnv, MultiSyncDataCollector, get_worker_info
        >>> def make_env():
        ...     return GymEnv("Pendulum-v1", g=10.0 + get_worker_info().env_index)
        >>> with MultiSyncDataCollector([make_env] * 2, frames_per_batch=8) as collector:
        ...     collector.call_env("get_wrapper_attr", "g")
        [10.0, 11.0]
    """
    return _of_call.get() or _of_process


@contextlib.contextmanager
def given(info: WorkerInfo | None) -> Iterator[None]:
    """Within this context, and in this thread, `get_worker_info` returns `info`."""
    token = _of_call.set(info)
    try:
        yield
    finally:
        _of_call.reset(token)


def give_to_process(info: WorkerInfo | None) -> None:
    """For a process that does nothing but run envs, and so also for the threads that they start."""
    global _of_process
    _of_process = info


def split(info: WorkerInfo | None, count: int) -> list[WorkerInfo | None]:
    """One for each env of a batch that was made under `info`."""
    return [None] * count if info is None or info.place is None else [*map(info.at, info.place.split(count))]
