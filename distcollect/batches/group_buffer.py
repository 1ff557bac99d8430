"""Turns the fragments of groups into a batch of whole episodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

import numpy as np

from distcollect.batches.assembly import check_unpacked_size, padded, require_same_fields
from distcollect.batches.tasks import TaskBatch
from distcollect.data.arrays import Arrays, Key, Shape, format_key
from distcollect.data.compression import IMAGE_BYTES
from distcollect.data.fragment import NO_DATA, Fragment, unpack
from distcollect.data.keys import (
    FLAGS,
    MASK,
    NEXT_DONE,
    NEXT_TERMINATED,
    NEXT_TRUNCATED,
    TASK_ID,
    TRAJ_IDS,
    VERSION,
    WORKER_ID,
    under_next,
)
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.widening import end_to_end
from distcollect.util.memory import Recycler


class GroupBuffer:
    """A batch whose groups are arriving. They stay packed until all are there, and so each step's place is known.

    Images are then unpacked straight into that place. All else is first laid end to end, as the episode log takes it.
    """

    def __init__(self, memory: Recycler, *, is_padded: bool) -> None:
        self._memory, self._is_padded = memory, is_padded
        self.sources: dict[int, Fragment] = {}
        #: In the shape of the batch: [1, episodes, longest, ...], or [1, 1, steps, ...].
        self._images: Arrays = {}
        self._lengths = np.empty(0, np.int64)

    def fill(self, by_slot: Mapping[int, Fragment]) -> None:
        for slot, fragment in by_slot.items():
            check_unpacked_size(_schema(fragment), fragment.layout)
            fragment.data = fragment.data.copy()  # a link lends its memory only briefly
            self.sources[slot] = fragment

    def finish(self, tasks: TaskBatch, *, first_traj_id: int) -> Arrays:
        """The episodes end to end, less their images, with the entries that the learner adds: [1, 1, steps, ...]."""
        sources = [self.sources[slot] for slot in range(len(self.sources))]
        schema = _schema(sources[0])
        for source in sources:
            if source.schema is not schema:
                require_same_fields(schema, sources[0].worker, _schema(source), source.worker)
        images = {key: field for key, field in schema.unpacked.items() if _is_image(field)}
        steps = [source.layout.steps for source in sources]
        arrays = self._end_to_end(sources, without=images)
        done = arrays[NEXT_DONE]
        self._lengths = np.diff(done.ravel().nonzero()[0], prepend=-1)
        if len(self._lengths) != len(tasks):
            raise ValueError(f"a batch of {len(tasks)} tasks holds {len(self._lengths)} episodes")
        if images:
            self._unpack_images(sources, images)
        for source in sources:
            source.data = NO_DATA

        episode_of_step = np.arange(len(tasks)).repeat(self._lengths)
        for key, values in tasks.inputs.items():
            if key in arrays or key in images:
                raise ValueError(f"the tasks have an entry {format_key(key)}, and so has the batch: rename the tasks'")
            arrays[key], arrays[under_next(key)] = values[episode_of_step], values[episode_of_step]
        arrays |= {flag: np.zeros(done.shape, bool) for flag in FLAGS}
        arrays[TRAJ_IDS], arrays[TASK_ID] = episode_of_step + first_traj_id, episode_of_step + tasks.first_task
        arrays[WORKER_ID] = np.array([source.worker for source in sources]).repeat(steps)
        arrays[VERSION] = np.array([source.version for source in sources]).repeat(steps)
        return {key: array[None, None] for key, array in arrays.items()}

    def _end_to_end(self, sources: list[Fragment], *, without: Collection[Key]) -> Arrays:
        """[steps, ...]. Groups differ in their schemas only where an info entry came or widened in some."""
        parts = []
        for _, alike in itertools.groupby(sources, key=lambda source: id(source.schema)):
            run = list(alike)
            start, count = 0, sum(source.layout.steps for source in run)
            fields = {key: field for key, field in _schema(run[0]).unpacked.items() if key not in without}
            arrays = self._allocate(fields, (count,))
            for source in run:
                _unpack(source, arrays, start)
                start += source.layout.steps
            parts.append((count, arrays))
        keys = dict.fromkeys(key for _, arrays in parts for key in arrays)
        return {key: end_to_end(parts, key, allocate=self._memory.array) for key in keys}

    def _unpack_images(self, sources: list[Fragment], fields: Mapping[Key, Field]) -> None:
        lengths = self._lengths.tolist()
        shape = (len(lengths), max(lengths)) if self._is_padded else (1, sum(lengths))
        self._images = self._allocate(fields, (1, *shape))
        flat = {key: array.reshape(-1, *array.shape[3:]) for key, array in self._images.items()}
        episodes = zip(self._first_steps().tolist(), lengths, strict=True)
        for source in sources:
            steps, own, taken = source.layout.steps, [], 0
            while taken < steps:
                own.append(next(episodes))
                taken += own[-1][1]
            flags = {key: np.empty((steps, 1), bool) for key in (NEXT_DONE, NEXT_TERMINATED, NEXT_TRUNCATED)}
            if len(own) == 1 or not self._is_padded:
                _unpack(source, flags | {key: array[own[0][0] :] for key, array in flat.items()}, 0)
                continue
            group, start = self._allocate(fields, (steps,)), 0
            _unpack(source, flags | group, 0)
            for place, length in own:
                for key, array in flat.items():
                    array[place : place + length] = group[key][start : start + length]
                start += length
        for array in self._images.values() if self._is_padded else ():
            for row, length in enumerate(lengths):
                array[0, row, length:].view(np.uint8).fill(0)

    def _allocate(self, fields: Mapping[Key, Field], leading: Shape) -> Arrays:
        return {key: self._memory.array((*leading, *field.shape), field.dtype) for key, field in fields.items()}

    def _first_steps(self) -> np.ndarray:
        """Where each episode begins in the batch, counted through its rows."""
        if self._is_padded:
            return np.arange(len(self._lengths)) * int(self._lengths.max())
        return self._lengths.cumsum() - self._lengths

    def first_observations(self, arrays: Arrays) -> list[np.ndarray]:
        """For each key, the observations on which the episodes began. `arrays` are those of `finish`."""
        firsts = []
        for key in _schema(self.sources[0]).keys_with(Role.OBSERVATION):
            if key[0] != "next" and key in self._images:
                firsts.append(self._images[key].reshape(-1, *self._images[key].shape[3:])[self._first_steps()])
            elif key[0] != "next":
                firsts.append(arrays[key][0, 0, self._lengths.cumsum() - self._lengths])
        return firsts

    def lay_out(self, arrays: Arrays) -> tuple[Arrays, Shape]:
        """Those of `finish` in the shape of the batch, with the images, and the batch's dimensions in front of time."""
        laid_out = (padded(arrays, self._lengths) if self._is_padded else arrays) | self._images
        in_order = {key: laid_out[key] for key in (MASK, *_schema(self.sources[0]).unpacked) if key in laid_out}
        return in_order | laid_out, (len(self._lengths),) if self._is_padded else ()


def _schema(fragment: Fragment) -> Schema:
    assert fragment.schema is not None
    return fragment.schema


def _is_image(field: Field) -> bool:
    is_large = math.prod(field.shape) * field.dtype.itemsize >= IMAGE_BYTES
    return is_large and field.role is Role.OBSERVATION and not field.dtype.hasobject


def _unpack(fragment: Fragment, arrays: Arrays, start: int) -> None:
    """Write the fragment's steps into `arrays`, [steps, ...], from `start` on."""
    at = (None, None, slice(start, start + fragment.layout.steps))
    unpack(_schema(fragment), [(fragment.layout, fragment.data)], {key: array[at] for key, array in arrays.items()})
