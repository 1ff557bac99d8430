"""A node's one copy of each version, in shared memory, from which all of its workers load."""

from __future__ import annotations

import collections
import mmap
import os
import weakref

import numpy as np

from distcollect.data.weights import Snapshot, StoredTensor
from distcollect.transport.messages import Piece, SharedTensor, SharedWeights, WeightsPart
from distcollect.util.memory import SharedFile, aligned


class SharedWeightsReceiver:
    """Like `WeightsReceiver`, for a node whose workers have processes of their own.

    All tensors lie in one file. A tensor's place is used again once no `SharedWeights` of this process refers to it,
    so whoever sends one to a worker keeps it until that worker has loaded it.
    """

    def __init__(self) -> None:
        self._file = SharedFile()
        self._end = 0
        self._tensors: dict[str, SharedTensor] = {}
        #: By a tensor's name: the offset and the capacity of each place that an earlier value of it has left.
        self._free: dict[str, collections.deque[tuple[int, int]]] = collections.defaultdict(collections.deque)

    def add(self, part: WeightsPart) -> SharedWeights | None:
        """The whole version, once this is its last part."""
        offset = 0
        for piece in part.pieces:
            if piece.start == 0:
                self._tensors.pop(piece.name, None)
                self._tensors[piece.name] = self._place(piece)
            end = offset + piece.stop - piece.start
            os.pwrite(self._file.descriptor, part.data[offset:end].data, self._tensors[piece.name].offset + piece.start)
            offset = end
        if not part.is_last:
            return None
        return SharedWeights(version=part.version, path=self._file.path, tensors=dict(self._tensors))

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
        tensor = SharedTensor(form=piece.form, offset=offset, size=piece.size)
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
        name: StoredTensor(form=each.form, data=memory[each.offset : each.offset + each.size])
        for name, each in weights.tensors.items()
    }
