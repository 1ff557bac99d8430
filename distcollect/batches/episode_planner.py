"""Decides when a batch of whole episodes begins."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from distcollect.arguments.options import CollectOptions
from distcollect.batches.tasks import TaskBatch, Tasks
from distcollect.data.group import Group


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

    def __init__(self, tasks: Tasks, options: CollectOptions) -> None:
        self.tasks, self._total_frames = tasks, options.total_frames
        self._init_random_frames = options.init_random_frames or 0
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
