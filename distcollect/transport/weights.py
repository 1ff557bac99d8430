"""Sends a version as the tensors that the other end lacks, in parts so small that neither end needs room for more.

A node with several workers keeps its one copy of each version in shared memory, from which they all load.
"""

from __future__ import annotations

import collections
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from distcollect.data.weights import Snapshot, StoredTensor, TensorStore
from distcollect.transport.messages import Piece, SharedTensor, SharedWeights, Weights, WeightsPart
from distcollect.util.memory import Recycler, SharedFile, aligned

PART_BYTES = 8 << 20
#: Each part costs a round trip, which is felt only on one host. Between hosts small parts show a stalled link sooner.
_LARGE_PART_BYTES = 128 << 20
_passing = Recycler(keep=2)


class WeightsSender:
    """A supervisor's end. It lasts as long as one connection, so a new node or worker is sent every tensor."""

    def __init__(self) -> None:
        #: The stamp of each tensor that the other end holds.
        self._held: dict[str, int] = {}

    def parts(self, weights: Weights, *, large: bool = False) -> Iterator[WeightsPart]:
        """The messages for this version, all of which must be sent. There is one even if no tensor has changed."""
        changed = {name: stored for name, stored in weights.tensors.items() if self._held.get(name) != stored.stamp}
        self._held.update((name, stored.stamp) for name, stored in changed.items())
        groups = _in_groups(changed, most=_LARGE_PART_BYTES if large else PART_BYTES)
        for pieces in groups:
            data = [changed[piece.name].data[piece.start : piece.stop] for piece in pieces]
            yield WeightsPart(version=weights.version, pieces=pieces, is_last=pieces is groups[-1], data=data)


def _in_groups(tensors: Snapshot, *, most: int) -> list[list[Piece]]:
    """The pieces of each part: a large tensor is cut up, and small ones travel together."""
    groups: list[list[Piece]] = [[]]
    room = most
    for name, stored in tensors.items():
        size = len(stored.data)
        for start in range(0, max(size, 1), most):
            stop = min(start + most, size)
            if stop - start > room:
                groups.append([])
                room = most
            groups[-1].append(Piece(name=name, form=stored.form, size=size, start=start, stop=stop))
            room -= stop - start
    return groups


def new_places(part: WeightsPart) -> list[np.ndarray]:
    """Room for each of the part's pieces, on its way to somewhere else."""
    bounds = [0, *itertools.accumulate(piece.stop - piece.start for piece in part.pieces)]
    room = _passing.take(bounds[-1])
    return [room[start:stop] for start, stop in itertools.pairwise(bounds)]


class WeightsReceiver:
    """A node's end. It keeps a copy of every tensor that was sent, since the policy may change its own."""

    def __init__(self) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._store = TensorStore()

    def places(self, part: WeightsPart) -> list[np.ndarray]:
        """Where the link is to write each piece, which is where it stays."""
        places = []
        for piece in part.pieces:
            if piece.start == 0:
                # The old copy goes first. Its memory is then reused, unless a version that is still in use has it.
                self._tensors.pop(piece.name, None)
                data = self._store.allocate(piece.name, piece.size)
                self._tensors[piece.name] = StoredTensor(form=piece.form, data=data)
            places.append(self._tensors[piece.name].data[piece.start : piece.stop])
        return places

    def add(self, part: WeightsPart) -> Weights | None:
        """Take a part that lies in its `places`. Returns the whole version, once this is its last part."""
        return Weights(version=part.version, tensors=dict(self._tensors)) if part.is_last else None


class SharedWeightsReceiver:
    """Like `WeightsReceiver`, for a node whose workers have processes of their own.

    All tensors lie in one file. A tensor's place is used again once no `SharedWeights` of this process refers to it,
    so whoever sends one to a worker keeps it until that worker has loaded it.
    """

    def __init__(self) -> None:
        self._file = SharedFile()
        self._end = 0
        self._stamps = itertools.count()
        self._first_names: frozenset[str] | None = None
        self._tensors: dict[str, SharedTensor] = {}
        #: By a tensor's name: the offset and the capacity of each place that an earlier value of it has left.
        self._free: dict[str, collections.deque[tuple[int, int]]] = collections.defaultdict(collections.deque)

    def places(self, part: WeightsPart) -> list[np.ndarray]:
        return new_places(part)

    def add(self, part: WeightsPart) -> SharedWeights | None:
        for piece, data in zip(part.pieces, part.data, strict=True):
            if piece.start == 0:
                self._tensors.pop(piece.name, None)
                self._tensors[piece.name] = self._place(piece)
            os.pwrite(self._file.descriptor, data.data, self._tensors[piece.name].offset + piece.start)
        if not part.is_last:
            return None
        names = frozenset(self._tensors)
        self._first_names = names if self._first_names is None else self._first_names
        return SharedWeights(
            version=part.version, path=self._file.path, tensors=dict(self._tensors), late=names - self._first_names
        )

    def _place(self, piece: Piece) -> SharedTensor:
        free = self._free[piece.name]
        while free and free[0][1] < piece.size:  # a sparse tensor has outgrown it
            free.popleft()
        if free:
            offset, capacity = free.popleft()
        else:
            offset, capacity = self._end, aligned(max(1, piece.size * (1 if piece.form.kind == "dense" else 2)))
            self._file.reserve(offset, capacity, advice="use fewer or smaller weights")
            self._end += capacity
        tensor = SharedTensor(form=piece.form, offset=offset, size=piece.size, stamp=next(self._stamps))
        weakref.finalize(tensor, free.append, (offset, capacity)).atexit = False
        return tensor


def open_shared(weights: SharedWeights) -> Snapshot:
    """The tensors, without a copy. They are valid until this worker answers its next credit."""
    if not weights.tensors:
        return {}
    with open(weights.path, "rb") as file:
        # Copy-on-write, since torch warns of memory that is read-only. No write can reach the node's copy.
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    return {
        name: StoredTensor(form=each.form, data=memory[each.offset : each.offset + each.size], stamp=each.stamp)
        for name, each in weights.tensors.items()
    }
