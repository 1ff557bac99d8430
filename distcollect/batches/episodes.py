"""Decides when a batch of whole episodes begins, and puts one together from its groups."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from distcollect.batches.assembly import MASK, TRAJ_IDS, VERSION, WORKER_ID, BatchBuffer, require_same_fields
from distcollect.batches.tasks import TaskBatch, Tasks
from distcollect.data.arrays import Arrays, Key, blank, format_key
from distcollect.data.fragment import Fragment
from distcollect.data.group import Group
from distcollect.data.keys import FLAGS, NEXT_DONE, under_next
from distcollect.data.widening import common_form, widened
from distcollect.util.memory import Recycler

TASK_ID = ("collector", "task_id")


@dataclass(frozen=True, kw_only=True)
class GroupedBatch:
    """A batch that is ready to begin."""

    tasks: TaskBatch
    groups: list[Group]
    #: The number of its first group in the run, or in its round.
    first_group: int
    random: bool


class EpisodePlanner:
    """Draws tasks in the user's thread, and no earlier than the workers can use them."""

    def __init__(self, tasks: Tasks, *, total_frames: int | None, init_random_frames: int) -> None:
        self.tasks, self._total_frames, self._init_random_frames = tasks, total_frames, init_random_frames
        #: The batches that have been drawn and not delivered, oldest first, and how many of them have begun.
        self._drawn: collections.deque[TaskBatch] = collections.deque()
        self._begun = 0
        self._has_run_out = False
        #: What went wrong while drawing ahead. It is raised once the batches before it have been delivered.
        self._error: Exception | None = None

    def has_another_batch(self) -> bool:
        if not self._drawn:
            self._draw()
        if not self._drawn and self._error is not None:
            raise self._error
        return bool(self._drawn)

    def _draw(self) -> bool:
        try:
            batch = None if self._has_run_out else self.tasks.draw()
        except Exception as error:
            batch, self._error = None, error
        self._has_run_out = batch is None
        if batch is not None:
            self._drawn.append(batch)
        return batch is not None

    def batches_to_begin(self, *, frames: int, window: int, group_size: int) -> list[GroupedBatch]:
        """The batches that bring those under way up to `window`, after `frames` have been delivered."""
        random = frames < self._init_random_frames
        if random:  # whether the next batch is random too depends on the length of this one
            window = 1
        while len(self._drawn) < window and not self._surely_reaches_total(frames) and self._draw():
            pass
        new, self._begun = list(self._drawn)[self._begun :], len(self._drawn)
        return [self._grouped(tasks, group_size=group_size, random=random) for tasks in new]

    def _grouped(self, tasks: TaskBatch, *, group_size: int, random: bool) -> GroupedBatch:
        # Groups are numbered by their tasks, so that a resumed run goes on with the same numbers.
        size = self.tasks.batch_size
        first_group = tasks.first_task // size * -(-size // group_size)
        return GroupedBatch(tasks=tasks, groups=tasks.groups(group_size), first_group=first_group, random=random)

    def _surely_reaches_total(self, frames: int) -> bool:
        return self._total_frames is not None and frames + sum(map(len, self._drawn)) >= self._total_frames

    def pop(self) -> TaskBatch:
        """The tasks of the batch that is being delivered."""
        self._begun -= 1
        return self._drawn.popleft()


class GroupBuffer:
    """A batch whose groups are arriving. They differ in length, so each is unpacked into arrays of its own."""

    def __init__(self, memory: Recycler) -> None:
        self._memory = memory
        #: By slot: [steps, ...].
        self._groups: dict[int, Arrays] = {}
        #: Each slot's fragment, less its data.
        self.sources: dict[int, Fragment] = {}

    def fill(self, by_slot: Mapping[int, Fragment]) -> None:
        """Unpack fragments that `Schemas.complete` has seen, and take their data from them."""
        for slot, fragment in by_slot.items():
            alone = BatchBuffer(1, self._memory, frames=fragment.layout.steps)
            alone.fill({0: fragment})
            self._groups[slot] = {key: array[0, 0] for key, array in alone.arrays.items()}
            self.sources[slot] = fragment

    def finish(self, tasks: TaskBatch, *, first_traj_id: int) -> Arrays:
        """The episodes end to end, with the entries that the learner adds: [1, 1, steps, ...]."""
        slots = sorted(self.sources)
        sources, groups = [self.sources[slot] for slot in slots], [self._groups[slot] for slot in slots]
        for source in sources:
            assert source.schema is not None and sources[0].schema is not None
            if source.schema is not sources[0].schema:
                require_same_fields(sources[0].schema, sources[0].worker, source.schema, source.worker)
        keys = dict.fromkeys(key for group in groups for key in group)
        arrays = {key: self._concatenate(key, groups) for key in keys}
        done = arrays[NEXT_DONE]
        if (episodes := int(done.sum())) != len(tasks):
            raise ValueError(f"a batch of {len(tasks)} tasks holds {episodes} episodes")
        episode_of_step = done[:, 0].cumsum() - done[:, 0]
        for key, values in tasks.inputs.items():
            if key in arrays:
                raise ValueError(f"the tasks have an entry {format_key(key)}, and so has the batch: rename the tasks'")
            arrays[key], arrays[under_next(key)] = values[episode_of_step], values[episode_of_step]
        steps = [source.layout.steps for source in sources]
        arrays |= {flag: np.zeros(done.shape, bool) for flag in FLAGS}
        arrays[TRAJ_IDS], arrays[TASK_ID] = episode_of_step + first_traj_id, episode_of_step + tasks.first_task
        arrays[WORKER_ID] = np.repeat([source.worker for source in sources], steps)
        arrays[VERSION] = np.repeat([source.version for source in sources], steps)
        return {key: array[None, None] for key, array in arrays.items()}

    def _concatenate(self, key: Key, groups: list[Arrays]) -> np.ndarray:
        """An entry outside the specs may be missing from some groups, or be wider in some."""
        if len(groups) == 1:
            return groups[0][key]
        shape, dtype = form = common_form([group[key] for group in groups if key in group], leading=1)
        parts = [
            widened(group[key], form, leading=1) if key in group else blank((len(group[NEXT_DONE]), *shape), dtype)
            for group in groups
        ]
        return np.concatenate(parts, out=self._memory.array((sum(map(len, parts)), *shape), dtype))


def pad_episodes(arrays: Arrays) -> Arrays:
    """What `GroupBuffer.finish` returned, with a row for each episode, padded with zeros: [1, episodes, longest]."""
    lengths = np.diff(np.flatnonzero(arrays[NEXT_DONE]), prepend=-1)
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded: Arrays = {MASK: mask[None]}
    for key, array in arrays.items():
        padded[key] = blank((1, *mask.shape, *array.shape[3:]), array.dtype)
        padded[key][0, mask] = array[0, 0]
    return padded
