"""Turns fragments into batches."""

from __future__ import annotations

import dataclasses
import math
import threading

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.arrays import Arrays, Shape, nest, show, to_tensor
from distcollect.envs.base import FLAGS, blank
from distcollect.memory import Recycler
from distcollect.rollout.fragment import NEXT_DONE, Forms, size_of, unpack
from distcollect.transport.channel import MAX_DATA
from distcollect.transport.control import check_size
from distcollect.transport.messages import Fragment

TRAJ_IDS, WORKER_ID, VERSION, MASK = (
    ("collector", name) for name in ("traj_ids", "worker_id", "policy_version", "mask")
)
_NO_DATA = np.empty(0, np.uint8)


class Draft:
    """A batch whose slots are being filled, each by the thread that received its fragment."""

    def __init__(self, slots: int, memory: Recycler) -> None:
        self._slots, self._memory = slots, memory
        self._lock = threading.Lock()
        self._forms: Forms = {}
        self._first = -1
        #: [slots, rows, steps, ...]. Each key has memory of its own, so keeping one does not keep the others.
        self.arrays: Arrays = {}
        #: Each slot's fragment, less its data.
        self.sources: dict[int, Fragment] = {}

    def fill(self, slot: int, fragment: Fragment, frames: int) -> None:
        forms = fragment.layout.forms()
        with self._lock:
            if not self._forms:
                self._allocate(forms, frames)
                self._first = fragment.worker
        if forms != self._forms:
            key = next(key for key in (*forms, *self._forms) if forms.get(key) != self._forms.get(key))
            first, second = (_form(each.get(key)) for each in (self._forms, forms))
            raise ValueError(
                f"workers that share a batch must give the same keys and shapes, but for {show(key)} "
                f"worker {self._first} gives {first} and worker {fragment.worker} gives {second}"
            )
        unpack(fragment.layout, fragment.data, {key: array[slot] for key, array in self.arrays.items()})
        self.sources[slot] = dataclasses.replace(fragment, data=_NO_DATA)

    def _allocate(self, forms: Forms, frames: int) -> None:
        check_size("an unpacked fragment", size_of(forms), MAX_DATA)
        if any(math.prod(shape[:2]) != frames for shape, _ in forms.values()):
            raise ValueError(f"a fragment does not hold the {frames} frames that were asked for")
        for key, (shape, dtype) in forms.items():
            shape = (self._slots, *shape)
            self.arrays[key] = self._memory.array(shape, dtype)
        self._forms = forms


def _form(form: tuple[Shape, np.dtype] | None) -> str:
    return "nothing" if form is None else f"shape {list(form[0][2:])} and dtype {form[1]}"


class Trajectories:
    """Numbers trajectories as they are delivered, so that an id is never reused and never spans a gap."""

    def __init__(self) -> None:
        self.next_id = 0
        self._last: dict[int, tuple[int, np.ndarray]] = {}  # by worker: its last fragment's serial and final ids

    def number(self, source: Fragment, done: np.ndarray, out: np.ndarray) -> None:
        serial, carried = self._last.get(source.worker, (-1, None))
        continues = carried is not None and source.previous == serial
        starts = np.empty(done.shape, bool)
        starts[:, 0] = np.frombuffer(source.fresh, bool) if continues else True
        starts[:, 1:] = done[:, :-1]
        count = starts.cumsum().reshape(done.shape)
        np.add(count, self.next_id - 1, out=out)
        if carried is not None and continues:
            np.copyto(out, carried, where=(count == count[:, :1]) & ~starts[:, :1])
        self.next_id += int(count[-1, -1])
        self._last[source.worker] = source.serial, out[:, -1:].copy()


def finish(draft: Draft, trajectories: Trajectories) -> Arrays:
    """A full draft's arrays, with the entries that the learner adds."""
    arrays = draft.arrays
    done = arrays[NEXT_DONE]
    arrays.update({flag: np.zeros(done.shape, bool) for flag in FLAGS})
    arrays.update({key: np.empty(done.shape[:-1], np.int64) for key in (TRAJ_IDS, WORKER_ID, VERSION)})
    for slot, source in sorted(draft.sources.items()):
        trajectories.number(source, done[slot, ..., 0], arrays[TRAJ_IDS][slot])
        arrays[WORKER_ID][slot] = source.worker
        arrays[VERSION][slot] = source.version
    return arrays


def split_trajectories(arrays: Arrays) -> Arrays:
    """One row for each trajectory, in the order of their first steps, padded with zeros: [1, trajectories, longest]."""
    _, first, inverse, lengths = np.unique(
        arrays[TRAJ_IDS].ravel(), return_index=True, return_inverse=True, return_counts=True
    )
    rank = np.argsort(np.argsort(first))
    source = np.argsort(rank[inverse], kind="stable")
    mask = np.arange(lengths.max()) < lengths[np.argsort(first), None]
    padded: Arrays = {MASK: mask[None]}
    for key, array in arrays.items():
        padded[key] = blank((1, *mask.shape, *array.shape[3:]), array.dtype)
        padded[key][0, mask] = array.reshape(len(source), *array.shape[3:])[source]
    return padded


def to_batch(arrays: Arrays, leading: Shape, device: torch.device) -> TensorDictBase:
    """A TensorDict whose slots and rows are spread over the `leading` dimensions."""
    size = (*leading, arrays[NEXT_DONE].shape[2])
    flat = {key: to_tensor(array.reshape(size + array.shape[3:])) for key, array in arrays.items()}
    batch = nest(flat, size, [*(None for _ in leading), "time"], torch.device("cpu"))
    return batch if device.type == "cpu" else batch.to(device)
