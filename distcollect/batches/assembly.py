"""Turns fragments into batches."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.batches.info_columns import InfoColumns, info_fields
from distcollect.data.arrays import Arrays, Key, Shape, blank, format_key, nest, to_tensor
from distcollect.data.fragment import NO_DATA, Fragment, Layout, unpack
from distcollect.data.keys import FLAGS, NEXT_DONE
from distcollect.data.schema import Schema
from distcollect.transport.channel import MAX_DATA
from distcollect.transport.control import check_size
from distcollect.util.memory import Recycler

TRAJ_IDS, WORKER_ID, VERSION, MASK = (
    ("collector", name) for name in ("traj_ids", "worker_id", "policy_version", "mask")
)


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
        #: Each slot's fragment, less its data.
        self.sources: dict[int, Fragment] = {}

    def fill(self, by_slot: Mapping[int, Fragment]) -> None:
        """Unpack fragments that `Schemas.complete` has seen, and take their data from them."""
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
        step_size = sum(math.prod(field.shape) * field.dtype.itemsize for field in schema.unpacked.values())
        check_size("an unpacked fragment", layout.rows * layout.steps * step_size, MAX_DATA)
        for key, field in schema.unpacked.items():
            self.arrays[key] = self._memory.array((self._slots, layout.rows, layout.steps, *field.shape), field.dtype)


def _can_unpack_together(one: Fragment, other: Fragment) -> bool:
    ours, theirs = one.layout, other.layout
    is_plain = not (ours.compressed or ours.pickled or theirs.compressed or theirs.pickled)
    return is_plain and one.schema is other.schema and ours.rows == theirs.rows and ours.steps == theirs.steps


def require_same_fields(schema: Schema, worker: int, other_schema: Schema, other_worker: int) -> None:
    """Two schemas may share a batch if they differ only in their order, their roles and their info entries."""
    for key in (*other_schema.unpacked, *schema.unpacked):
        if all(key in info_fields(each) or key not in each.unpacked for each in (schema, other_schema)):
            continue
        form, other_form = (str(each.unpacked.get(key, "nothing")) for each in (schema, other_schema))
        if form != other_form:
            raise ValueError(
                f"workers that share a batch must give the same keys and shapes, but for {format_key(key)} "
                f"worker {worker} gives {form} and worker {other_worker} gives {other_form}"
            )


class Trajectories:
    """Numbers trajectories as they are delivered, so that an id is never reused and never spans a gap."""

    def __init__(self) -> None:
        self.next_id = 0
        #: By worker: the serial of its last delivered fragment, and the id on each row's last step.
        self._last: dict[int, tuple[int, np.ndarray]] = {}

    def number(self, sources: Sequence[Fragment], done: np.ndarray, out: np.ndarray) -> None:
        """Write each step's id into `out`. Like `done`, it is [fragments, rows, steps]. No worker may come twice.

        With `next_id` at 10, for a row that continues trajectory 7 and a row that starts a new one:

            done      no   yes  no        no   no   no
            starts    no   no   yes       yes  no   no
            id        7    7    10        11   11   11
        """
        rows = done.shape[1]
        no_ids = np.zeros((rows, 1), np.int64)
        first_starts, last_ids = [], []
        for source in sources:
            serial, ids = self._last.get(source.worker, (-1, no_ids))
            goes_on = source.previous == serial  # unless the fragment in between was dropped, or the worker is new
            first_starts.append(source.starts_trajectory if goes_on else bytes([True]) * rows)
            last_ids.append(ids if goes_on else no_ids)
        starts = np.empty(done.shape, bool)
        starts[..., 0] = np.frombuffer(b"".join(first_starts), bool).reshape(-1, rows)
        starts[..., 1:] = done[..., :-1]
        starts_so_far = starts.cumsum().reshape(done.shape)  # counted through one row after another
        np.add(starts_so_far, self.next_id - 1, out=out)
        before_first_start = (starts_so_far == starts_so_far[..., :1]) & ~starts[..., :1]
        np.copyto(out, np.concatenate(last_ids).reshape(-1, rows, 1), where=before_first_start)
        self.next_id += int(starts_so_far[-1, -1, -1])
        for source, ids in zip(sources, out[..., -1:].copy(), strict=True):
            self._last[source.worker] = source.serial, ids


def in_stretches(sources: Mapping[int, Fragment]) -> Iterator[tuple[slice, list[Fragment]]]:
    """A full batch's slots with their fragments, cut wherever a worker comes again, as one that stands in does."""
    start, by_worker = 0, dict[int, Fragment]()
    for slot in range(len(sources)):
        if sources[slot].worker in by_worker:
            yield slice(start, slot), list(by_worker.values())
            start, by_worker = slot, {}
        by_worker[sources[slot].worker] = sources[slot]
    yield slice(start, len(sources)), list(by_worker.values())


def finish(buffer: BatchBuffer, trajectories: Trajectories, info_columns: InfoColumns) -> Arrays:
    """A full buffer's arrays, with the entries that the learner adds."""
    arrays = buffer.arrays
    info_columns.unify(arrays, misfits=buffer.misfits, sources=buffer.sources)
    done = arrays[NEXT_DONE]
    arrays.update({flag: np.zeros(done.shape, bool) for flag in FLAGS})
    arrays.update({key: np.empty(done.shape[:-1], np.int64) for key in (TRAJ_IDS, WORKER_ID, VERSION)})
    for slots, sources in in_stretches(buffer.sources):
        trajectories.number(sources, done[slots, ..., 0], arrays[TRAJ_IDS][slots])
        arrays[WORKER_ID][slots] = np.array([source.worker for source in sources])[:, None, None]
        arrays[VERSION][slots] = np.array([source.version for source in sources])[:, None, None]
    return arrays


def split_trajectories(arrays: Arrays) -> Arrays:
    """One row for each trajectory, in the order of their first steps, padded with zeros: [1, trajectories, longest]."""
    _, first_steps, trajectory_of_step, lengths = np.unique(
        arrays[TRAJ_IDS].ravel(), return_index=True, return_inverse=True, return_counts=True
    )
    # The steps, sorted by where their trajectory begins. A stable sort keeps each trajectory's own in order.
    order = np.argsort(first_steps[trajectory_of_step], kind="stable")
    mask = np.arange(lengths.max()) < lengths[np.argsort(first_steps), None]
    padded: Arrays = {MASK: mask[None]}
    for key, array in arrays.items():
        padded[key] = blank((1, *mask.shape, *array.shape[3:]), array.dtype)
        padded[key][0, mask] = array.reshape(len(order), *array.shape[3:])[order]
    return padded


def to_batch(arrays: Arrays, leading: Shape, device: torch.device, groups: Mapping[Key, Shape]) -> TensorDictBase:
    """A TensorDict whose slots and rows are spread over the `leading` dimensions."""
    size = (*leading, arrays[NEXT_DONE].shape[2])
    flat = {key: to_tensor(array.reshape(size + array.shape[3:])) for key, array in arrays.items()}
    batch = nest(flat, size, [*(None for _ in leading), "time"], torch.device("cpu"), groups=groups)
    # By default TensorDict does not wait for a copy to a GPU, and the arrays would be recycled while it is under way.
    return batch if device.type == "cpu" else batch.to(device, non_blocking=False)
