"""What every kind of batch offers the learner, and the sending of credits that they share. No I/O, clock or lock."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from distcollect.arguments.options import MAX_BATCHES_AHEAD, CollectOptions, WorkerOptions
from distcollect.batches.scheduler import Credit, PendingBatch, Scheduler
from distcollect.batches.topology import Topology
from distcollect.data.arrays import Arrays, Shape
from distcollect.data.fragment import Fragment
from distcollect.report.episode_log import EpisodeLog
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import Collect, FilesClosed, Joined, Lost, Notice, Stored
from distcollect.util.memory import Recycler

#: An async team collects one batch, and has the credits for its next one at hand.
_ASYNC_WINDOW = 2


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run as of its last delivered batch. It is replaced whole, so a signal handler never sees half a change."""

    frames: int = 0
    batches: int = 0
    next_traj_id: int = 0
    next_task_id: int = 0
    task_checksum: int = 0
    checksum_is_of_last_task: bool = False
    episodes: int = 0


class Buffer(Protocol):
    """A batch whose fragments are arriving."""

    #: Each slot's fragment, less its data.
    sources: dict[int, Fragment]

    def fill(self, by_slot: Mapping[int, Fragment]) -> None:
        """Unpack fragments that `Schemas.complete` has seen, and take their data from them. Any thread may."""


B = TypeVar("B", bound=Buffer)


class Batches(Generic[B]):
    """The batches of one run. A subclass plans them, seeds their credits, holds their fragments and finishes them."""

    #: How many frames a fragment holds, or None if that depends on its episodes.
    fragment_frames: int | None = None
    #: Whether a credit's own work may be what ends a worker. A loss then counts against its host only by `blame`.
    defers_blame = False
    #: Whether a fragment may never be complete.
    may_be_endless = False
    #: Whether a credit may be collected with a newer version, as it may where timing chooses its version anyway.
    newer_will_do = False
    #: Takes the credits. The engine sets it, since the pool is made for the engine's events.
    pool: WorkerPool

    def __init__(self, *, topology: Topology, options: CollectOptions, workers: WorkerOptions) -> None:
        self.topology, self.options = topology, options
        #: The length of the run, or None if it is endless.
        self.total_frames = options.total_frames
        max_lag = 0 if workers.max_policy_lag is None and topology.nodes_share_batches else workers.max_policy_lag
        window = min(max_lag or 0, MAX_BATCHES_AHEAD) + 1 if topology.nodes_share_batches else _ASYNC_WINDOW
        self.scheduler = Scheduler(window=window, max_lag=max_lag, kind_of=topology.kind_of)
        self.nodes = 0
        #: The batch size of each worker's env.
        self.env_sizes: dict[int, Shape] = {}
        self._worker_of_env: dict[int, int] = {}
        self._retiring_nodes: set[int] = set()
        self._is_sending = False

    # Planning, in the user's thread.

    def start(self, progress: Progress, *, entropy: int, generation: int) -> None:
        """Go on from `progress`. The seeds come from the run's `entropy`, and how often it has been resumed."""
        raise NotImplementedError

    def check_resume(self, *, frames: int) -> None:
        """Raise a `ValueError` if a checkpoint after so many frames does not fit this run."""

    def batches_left(self, progress: Progress) -> int:
        """Raises a `TypeError` if that is not known."""
        raise NotImplementedError

    def has_another_batch(self) -> bool:
        """False if the run ends before its `total_frames`."""
        return True

    def identify_tasks(self) -> str | None:
        """What is equal on two ranks only if their tasks are, up to the end of that batch."""
        return None

    def plan(self, progress: Progress) -> None:
        """Prepare the batches that the next `request` begins. It may run the user's code, so no lock is held."""

    # Credits, under the engine's lock.

    def add_nodes(self, count: int) -> None:
        self.nodes += count

    def ready_nodes(self) -> int:
        """How many nodes have all their workers ready."""
        joined = collections.Counter(map(self.topology.node_of, self.scheduler.live))
        return sum(workers == self.topology.workers_per_node for workers in joined.values())

    def request(self, version: int) -> None:
        """The user waits for a batch."""
        self.scheduler.request(version)
        self.send_credits()

    def admit(self, joined: Joined) -> None:
        """Raises a `ValueError` if this worker's fragments could not go into batches."""
        worker, size = joined.worker, joined.batch_size
        for other, its_size in self.env_sizes.items():
            if its_size != size and self.share_batches(worker, other):
                raise ValueError(
                    f"envs that share a batch need the same batch size, but worker {other}'s has {list(its_size)} "
                    f"and worker {worker}'s has {list(size)}"
                )
        self.env_sizes[worker] = size
        for index in joined.env_indices:
            if (other := self._worker_of_env.setdefault(index, worker)) != worker:
                raise ValueError(
                    f"workers {other} and {worker} have batches of different sizes, so both got env_index {index}: "
                    "put each SerialEnv or ParallelEnv itself in create_env_fn, rather than a function that makes it"
                )

    def share_batches(self, first: int, second: int) -> bool:
        """Whether these two workers' fragments may be in the same batch."""
        return True

    def join(self, worker: int) -> None:
        self.scheduler.join(worker)
        self.send_credits()

    def command(self, credit: Credit) -> Collect:
        """The message that gives a worker this credit, with its seeds."""
        raise NotImplementedError

    def arrive(self, credit: Credit) -> None:
        """The fragment for this credit is in its buffer."""
        self.scheduler.arrive(credit)
        self.count_as_used(credit)
        self._dismiss_finished_nodes()

    def hear(self, event: Stored | FilesClosed) -> None:
        """What a worker that writes a data set says in place of fragments."""
        raise NotImplementedError

    def count_as_used(self, credit: Credit) -> None:
        """`confirm` to the pool those workers whose fragments are now certain to be delivered."""
        raise NotImplementedError

    def describe_work(self, workers: Collection[int]) -> str:
        """What these workers are running, for a message. It is empty if there is nothing particular."""
        return ""

    def retire(self, workers: tuple[int, ...]) -> None:
        for worker in workers:
            self.scheduler.retire(worker)
        self._retiring_nodes.add(self.topology.node_of(workers[0]))
        self._dismiss_finished_nodes()

    def lose(self, lost: Lost) -> list[PendingBatch]:
        """Returns the batches that were given up, since none of their workers is left."""
        given_up = [
            batch for worker in lost.workers for batch in self.scheduler.leave(worker, has_successor=lost.handed_over)
        ]
        self._dismiss_finished_nodes()
        self.send_credits()
        return given_up

    def owes(self, worker: int) -> bool:
        """Whether anything would be lost with this worker."""
        return self.scheduler.owes(worker)

    def _dismiss_finished_nodes(self) -> None:
        for node in list(self._retiring_nodes):
            workers = self.topology.workers_of(node)
            if not any(map(self.owes, workers)):
                self._retiring_nodes.remove(node)
                self.pool.dismiss(workers[0])

    def send_credits(self) -> None:
        if self._is_sending:  # a worker in this process answers within `send`, and a call for each group would nest
            return
        self._is_sending = True
        try:
            while credits := self.scheduler.assign():
                self.pool.send_credits([self.command(credit) for credit in credits])
        finally:
            self._is_sending = False

    # Putting a batch together.

    def new_buffer(self, memory: Recycler) -> B:
        raise NotImplementedError

    def inspect(self, buffer: B, by_slot: Mapping[int, Fragment]) -> list[Notice]:
        """What the user should know of the fragments that `buffer` has just been filled with. Any thread may ask."""
        return []

    def finish(self, buffer: B, progress: Progress, log: EpisodeLog) -> tuple[Arrays, Progress]:
        """A full buffer's arrays, [slots, rows, steps, ...], with the entries that the learner adds.

        Its episodes go into `log`. The result has `progress` with its ids and tasks counted. There are no arrays if
        the buffer has no slots, as when the tasks have run out before this rank's.
        """
        raise NotImplementedError

    def lay_out(self, arrays: Arrays, buffer: B) -> tuple[Arrays, Shape]:
        """Those arrays as the user asked for them, and the batch's dimensions in front of time."""
        raise NotImplementedError
