"""Batches of a fixed number of frames, whose trajectories go on from one batch to the next."""

from __future__ import annotations

import collections
import itertools
import math
import sys
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from distcollect.arguments.options import CollectOptions, WorkerOptions
from distcollect.batches.assembly import BatchBuffer, padded
from distcollect.batches.base import Batches, Progress
from distcollect.batches.duplicates import Duplicates
from distcollect.batches.info_columns import InfoColumns
from distcollect.batches.scheduler import Credit, PendingBatch
from distcollect.batches.topology import Topology
from distcollect.data.arrays import Arrays, Shape
from distcollect.data.exclusion import hides_both_copies
from distcollect.data.fragment import Fragment, in_stretches
from distcollect.data.keys import FLAGS, NEXT_DONE, TRAJ_IDS, VERSION, WORKER_ID
from distcollect.data.pieces import Pieces
from distcollect.report.episode_log import EpisodeLog
from distcollect.transport.messages import Collect, Joined, Lost, Notice
from distcollect.util import checks
from distcollect.util.memory import Recycler
from distcollect.util.seeding import FRAMES_STREAM, spawn_seeds


class FrameBatches(Batches[BatchBuffer]):
    """Without a process group, `total_frames` is rounded up to a whole number of batches."""

    def __init__(self, *, topology: Topology, options: CollectOptions, workers: WorkerOptions) -> None:
        super().__init__(topology=topology, options=options, workers=workers)
        assert options.frames_per_batch is not None
        self._size = options.frames_per_batch
        self.fragment_frames: int = self._size // topology.slots
        #: The frames of all ranks' batches together.
        self._joint_size = self._size * topology.world_size
        if options.process_group is None:  # a resume on another number of ranks would make it round again
            self.total_frames = _whole_batches(options.total_frames, self._size)
        self.newer_will_do = topology.slots == 1 and not topology.nodes_share_batches
        self._join_count: collections.Counter[int] = collections.Counter()  # by worker
        self._unseeded: set[int] = set()
        self._contributors: dict[int, set[int]] = {}  # by pending batch: the workers whose fragments have arrived
        self._trajectories, self._info_columns = _Trajectories(topology), InfoColumns()
        #: None if workers may differ in observations that never get here.
        self._duplicates = None if hides_both_copies(options.exclude_keys) else Duplicates()

    def start(self, progress: Progress, *, entropy: int, generation: int) -> None:
        self._entropy, self._generation, self._trajectories.next_id = entropy, generation, progress.next_traj_id
        random_frames = max(0, (self.options.init_random_frames or 0) - progress.frames)
        batches = None if self.total_frames is None else self.batches_left(progress)
        self.scheduler.plan(batches=batches, random_batches=-(-random_frames // self._joint_size))

    def check_resume(self, *, frames: int) -> None:
        total, size = self.total_frames, self._size
        if total is not None and self.options.process_group is None and (total < frames or (total - frames) % size):
            raise ValueError(
                f"the checkpoint is at frame {frames}, from which batches of frames_per_batch={size} "
                f"do not lead to total_frames={total}: change one of the two"
            )

    def batches_left(self, progress: Progress) -> int:
        if self.total_frames is None:
            raise TypeError("an endless collector has no length: set total_frames")
        return max(0, -((progress.frames - self.total_frames) // self._joint_size))

    def add_nodes(self, count: int) -> None:
        for team in self.topology.teams(range(self.nodes, self.nodes + count)):
            self.scheduler.add_team(team)
        super().add_nodes(count)

    def admit(self, joined: Joined) -> None:
        super().admit(joined)
        checks.shares_evenly(self._size, self.topology.slots * math.lcm(*map(math.prod, self.env_sizes.values())))
        if (limits := self.options.limits().in_force()) and not joined.partial_resets:
            raise ValueError(
                f"{limits[0]} needs envs that can be reset one by one, and worker {joined.worker}'s vector env "
                "cannot: leave it out, and give the envs a time limit of their own"
            )

    def share_batches(self, first: int, second: int) -> bool:
        return self.topology.share_batches(first, second)

    def join(self, worker: int) -> None:
        self._join_count[worker] += 1
        self._unseeded.add(worker)
        super().join(worker)

    def command(self, credit: Credit) -> Collect:
        """A worker is seeded once, with its first credit."""
        worker, seeds = credit.worker, None
        if worker in self._unseeded:
            self._unseeded.remove(worker)
            seeds = spawn_seeds(
                self._entropy, 2, key=(FRAMES_STREAM, self._generation, worker, self._join_count[worker])
            )
        batch = None if credit.stands_in else credit.batch.number
        return Collect(worker=worker, serial=credit.serial, random=credit.batch.random, seeds=seeds, batch=batch)

    def count_as_used(self, credit: Credit) -> None:
        self._contributors.setdefault(credit.batch.number, set()).add(credit.worker)
        if not credit.batch.missing:  # until then it may be given up
            self.pool.confirm(self._contributors.pop(credit.batch.number))

    def lose(self, lost: Lost) -> list[PendingBatch]:
        given_up = super().lose(lost)
        for batch in given_up:
            self._contributors.pop(batch.number, None)
        return given_up

    def new_buffer(self, memory: Recycler) -> BatchBuffer:
        return BatchBuffer(self.topology.slots, memory, frames=self.fragment_frames)

    def inspect(self, buffer: BatchBuffer, by_slot: Mapping[int, Fragment]) -> list[Notice]:
        if self._duplicates is None:
            return []
        notices = (self._duplicates.check(fragment, buffer.arrays, slot) for slot, fragment in by_slot.items())
        return [notice for notice in notices if notice]

    def finish(self, buffer: BatchBuffer, progress: Progress, log: EpisodeLog) -> tuple[Arrays, Progress]:
        arrays = buffer.arrays
        self._info_columns.unify(arrays, misfits=buffer.misfits, sources=buffer.sources)
        done = arrays[NEXT_DONE]
        arrays.update({flag: np.zeros(done.shape, bool) for flag in FLAGS})
        sources, pieces = [buffer.sources[slot] for slot in range(len(done))], Pieces(done[..., 0])
        arrays[TRAJ_IDS] = (
            self._trajectories.number(buffer.sources, pieces).repeat(pieces.lengths).reshape(done.shape[:-1])
        )
        for key, values in (
            (WORKER_ID, [each.worker for each in sources]),
            (VERSION, [each.version for each in sources]),
        ):
            arrays[key] = np.array(values).repeat(self.fragment_frames).reshape(done.shape[:-1])
        log.add_frames(arrays, buffer.sources, pieces)
        return arrays, replace(progress, next_traj_id=self._trajectories.next_id)

    def lay_out(self, arrays: Arrays, buffer: BatchBuffer) -> tuple[Arrays, Shape]:
        if not self.options.split_trajs:
            return arrays, self.topology.leading_shape + self.env_sizes[buffer.sources[0].worker]
        _, first_steps, trajectory_of_step, lengths = np.unique(
            arrays[TRAJ_IDS].ravel(), return_index=True, return_inverse=True, return_counts=True
        )
        # The steps, sorted by where their trajectory begins. A stable sort keeps each trajectory's own in order.
        order = np.argsort(first_steps[trajectory_of_step], kind="stable")
        return padded(arrays, lengths[np.argsort(first_steps)], order), (len(lengths),)


def _whole_batches(total: int | None, size: int) -> int | None:
    if total is None or total % size == 0:
        return total
    rounded = total - total % size + size
    message = (
        f"total_frames={total} is not a multiple of frames_per_batch={size}, so {rounded} frames will be collected"
    )
    warnings.warn(message, stacklevel=_depth_of_the_users_call())
    return rounded


def _depth_of_the_users_call() -> int:
    """The `stacklevel` for a warning from our caller. The public classes differ in how many constructors they pass."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in itertools.takewhile(lambda name: name.startswith("distcollect."), modules))


class _Trajectories:
    """Numbers trajectories as they are delivered, so that an id is never reused and never spans a gap.

    Ranks take the ids in turn, so `next_id` is the start of the next round.
    """

    def __init__(self, topology: Topology) -> None:
        self.next_id, self._rank, self._ranks = 0, topology.rank, topology.world_size
        #: By worker: the serial of its last delivered fragment, and the id on each row's last step.
        self._last: dict[int, tuple[int, np.ndarray]] = {}

    def number(self, sources: Mapping[int, Fragment], pieces: Pieces) -> np.ndarray:
        """The id of each piece. A row's first piece may continue a trajectory, and all others get the next ids."""
        ids = np.empty(len(pieces.lengths), np.int64)
        rows = len(pieces.first_of_row[0])
        no_ids = np.zeros(rows, np.int64)
        for slots, stretch in in_stretches(sources):
            starts, last_ids = [], []
            for source in stretch:
                serial, its_ids = self._last.get(source.worker, (-1, no_ids))
                goes_on = source.previous == serial  # unless the fragment in between was dropped, or the worker is new
                starts.append(source.starts_trajectory if goes_on else bytes([True]) * rows)
                last_ids.append(its_ids if goes_on else no_ids)
            first, last = pieces.first_of_row[slots].ravel(), pieces.last_of_row[slots]
            own, is_first_new = slice(first[0], last[-1, -1] + 1), np.frombuffer(b"".join(starts), bool)
            ids[own] = 1
            ids[first] = is_first_new
            count = ids[own].cumsum()
            ids[own] = count * self._ranks + (self.next_id - self._ranks + self._rank)
            ids[first] = np.where(is_first_new, ids[first], np.concatenate(last_ids))
            self.next_id += int(count[-1]) * self._ranks
            for source, its_ids in zip(stretch, ids[last], strict=True):
                self._last[source.worker] = source.serial, its_ids
        return ids
