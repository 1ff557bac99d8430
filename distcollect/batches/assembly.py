"""Turns fragments into batches."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.batches.info_columns import info_fields
from distcollect.data.arrays import Arrays, Key, Shape, blank, nest, to_tensor
from distcollect.data.fragment import NO_DATA, Fragment, Layout, unpack
from distcollect.data.keys import MASK, NEXT_DONE
from distcollect.data.schema import Schema
from distcollect.transport.channel import MAX_DATA
from distcollect.transport.control import check_size
from distcollect.util.memory import Recycler


class Schemas:
    """Remembers each worker's schema, which its fragments carry only when it is new."""

    def __init__(self) -> None:
        #: By worker: the serial of its latest fragment, and that fragment's schema.
        self._latest: dict[int, tuple[int, Schema]] = {}
        #: Equal schemas become one object, so that a batch can compare them by identity.
        self._distinct: dict[Schema, Schema] = {}

    def complete(self, fragment: Fragment) -> None:
        """Give `fragment` its schema.

        Every fragment that arrives must pass through here, each worker's in order, even one that is then dropped.
        Those of different workers may come from different threads.
        """
        if fragment.schema is not None:
            schema = self._distinct.setdefault(fragment.schema, fragment.schema)
        else:
            serial, known = self._latest.get(fragment.worker, (None, None))
            if known is None or serial != fragment.previous:
                raise ValueError(
                    f"fragment {fragment.serial} of worker {fragment.worker} has the schema of "
                    f"fragment {fragment.previous}, which is not the last that came from that worker"
                )
            schema = known
        self._latest[fragment.worker] = fragment.serial, schema
        fragment.schema = schema


class BatchBuffer:
    """A batch whose slots are being filled, each by the thread that received its fragment."""

    def __init__(self, slots: int, memory: Recycler, *, frames: int) -> None:
        self._slots, self._memory, self._frames = slots, memory, frames
        self._lock = threading.Lock()
        #: The schema of the fragment that came first, and its worker.
        self._schema: Schema | None = None
        self._first_worker = -1
        #: [slots, rows, steps, ...]. Each key has memory of its own, so keeping one does not keep the others.
        self.arrays: Arrays = {}
        #: By slot, the info entries that `arrays` has in another form, or not at all: [rows, steps, ...].
        self.misfits: dict[int, Arrays] = {}
        self.sources: dict[int, Fragment] = {}

    def fill(self, by_slot: Mapping[int, Fragment]) -> None:
        first, alike = 0, list[Fragment]()
        for slot, fragment in sorted(by_slot.items()):
            if alike and not (slot == first + len(alike) and _can_unpack_together(alike[0], fragment)):
                self._fill_slots(first, alike)
                alike = []
            if not alike:
                first = slot
            alike.append(fragment)
        self._fill_slots(first, alike)

    def _fill_slots(self, first: int, fragments: list[Fragment]) -> None:
        """Unpack fragments that are alike into the slots from `first` on, in one pass."""
        schema, layout, worker = fragments[0].schema, fragments[0].layout, fragments[0].worker
        assert schema is not None
        if layout.rows * layout.steps != self._frames:
            raise ValueError(f"a fragment does not hold the {self._frames} frames that were asked for")
        with self._lock:
            if self._schema is None:
                self._allocate(schema, layout)
                self._schema, self._first_worker = schema, worker
        count = len(fragments)
        out = {key: array[first : first + count] for key, array in self.arrays.items()}
        misfits = {}
        if schema is not self._schema:
            require_same_fields(self._schema, self._first_worker, schema, worker)
            misfits = {
                key: blank((count, layout.rows, layout.steps, *field.shape), field.dtype)
                for key, field in info_fields(schema).items()
                if key not in out or (out[key].shape[3:], out[key].dtype) != (field.shape, field.dtype)
            }
        unpack(schema, [(fragment.layout, fragment.data) for fragment in fragments], out | misfits)
        for slot, fragment in enumerate(fragments, first):
            if misfits or slot in self.misfits:  # a lost worker may have filled this slot before
                self.misfits[slot] = {key: array[slot - first] for key, array in misfits.items()}
            fragment.data = NO_DATA
            self.sources[slot] = fragment

    def _allocate(self, schema: Schema, layout: Layout) -> None:
        check_unpacked_size(schema, layout)
        for key, field in schema.unpacked.items():
            self.arrays[key] = self._memory.array((self._slots, layout.rows, layout.steps, *field.shape), field.dtype)


def check_unpacked_size(schema: Schema, layout: Layout) -> None:
    check_size("an unpacked fragment", layout.rows * layout.steps * schema.unpacked_bytes, MAX_DATA)


def _can_unpack_together(one: Fragment, other: Fragment) -> bool:
    ours, theirs = one.layout, other.layout
    is_plain = not (ours.compressed or ours.pickled or theirs.compressed or theirs.pickled)
    return is_plain and one.schema is other.schema and ours.rows == theirs.rows and ours.steps == theirs.steps


def require_same_fields(schema: Schema, worker: int, other_schema: Schema, other_worker: int) -> None:
    if difference := schema.difference(other_schema):
        key, form, other_form = difference
        raise ValueError(
            f"workers that share a batch must give the same keys and shapes, but for {key} "
            f"worker {worker} gives {form} and worker {other_worker} gives {other_form}"
        )


def padded(arrays: Arrays, lengths: np.ndarray, order: np.ndarray | slice = slice(None)) -> Arrays:
    """The steps, taken in this `order`, as rows of these `lengths` that are padded with zeros: [1, rows, longest]."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    places = mask.ravel().nonzero()[0]
    rows: Arrays = {MASK: mask[None]}
    for key, array in arrays.items():
        flat = blank((mask.size, *array.shape[3:]), array.dtype)
        flat[places] = array.reshape(math.prod(array.shape[:3]), *array.shape[3:])[order]
        rows[key] = flat.reshape(1, *mask.shape, *array.shape[3:])
    return rows


class LaidOut(NamedTuple):
    """A batch that is not yet a TensorDict."""

    #: [slots, rows, steps, ...]
    arrays: Arrays
    #: The dimensions in front of time, over which the slots and rows are spread.
    leading: Shape
    groups: Mapping[Key, Shape]

    def to_batch(self, device: torch.device) -> TensorDictBase:
        size = (*self.leading, self.arrays[NEXT_DONE].shape[2])
        flat = {key: to_tensor(array.reshape(size + array.shape[3:])) for key, array in self.arrays.items()}
        batch = nest(flat, size, [*(None for _ in self.leading), "time"], torch.device("cpu"), groups=self.groups)
        # By default TensorDict does not wait for a copy to a GPU, and the arrays would be recycled meanwhile.
        return batch if device.type == "cpu" else batch.to(device, non_blocking=False)

    def emptied(self) -> LaidOut:
        """A batch of whole episodes, with none of them."""
        none = np.s_[:, :0] if self.leading else np.s_[:, :, :0]
        arrays = {key: array[none].copy() for key, array in self.arrays.items()}
        return LaidOut(arrays, (0,) if self.leading else (), self.groups)
