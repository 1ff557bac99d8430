"""Sends a version as the tensors that the other end lacks, in parts so small that neither end needs room for more."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from distcollect.data.weights import Snapshot, StoredTensor, TensorStore
from distcollect.transport.messages import Piece, Weights, WeightsPart
from distcollect.util.memory import Recycler

PART_BYTES = 8 << 20


class WeightsSender:
    """A supervisor's end. It lasts as long as one connection, so a new node or worker is sent every tensor."""

    def __init__(self) -> None:
        #: The stamp of each tensor that the other end holds.
        self._held: dict[str, int] = {}
        self._memory = Recycler(keep=2)

    def parts(self, weights: Weights) -> Iterator[WeightsPart]:
        """The messages for this version, all of which must be sent. There is one even if no tensor has changed."""
        changed = {name: stored for name, stored in weights.tensors.items() if self._held.get(name) != stored.stamp}
        self._held.update((name, stored.stamp) for name, stored in changed.items())
        groups = _in_groups(changed)
        for pieces in groups:
            data = self._gather([changed[piece.name].data[piece.start : piece.stop] for piece in pieces])
            yield WeightsPart(version=weights.version, pieces=pieces, is_last=pieces is groups[-1], data=data)

    def _gather(self, arrays: list[np.ndarray]) -> np.ndarray:
        if len(arrays) == 1:
            return arrays[0]
        data = self._memory.take(sum(map(len, arrays)))
        return np.concatenate(arrays, out=data) if arrays else data


def _in_groups(tensors: Snapshot) -> list[list[Piece]]:
    """The pieces of each part: a large tensor is cut up, and small ones travel together."""
    groups: list[list[Piece]] = [[]]
    room = PART_BYTES
    for name, stored in tensors.items():
        size = len(stored.data)
        for start in range(0, max(size, 1), PART_BYTES):
            stop = min(start + PART_BYTES, size)
            if stop - start > room:
                groups.append([])
                room = PART_BYTES
            groups[-1].append(Piece(name=name, form=stored.form, size=size, start=start, stop=stop))
            room -= stop - start
    return groups


class WeightsReceiver:
    """A node's end. It keeps a copy of every tensor that was sent, since the policy may change its own."""

    def __init__(self) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._store = TensorStore()

    def add(self, part: WeightsPart) -> Weights | None:
        """The whole version, once this is its last part."""
        offset = 0
        for piece in part.pieces:
            if piece.start == 0:
                # The old copy goes first. Its memory is then reused, unless a version that is still in use has it.
                self._tensors.pop(piece.name, None)
                data = self._store.allocate(piece.name, piece.size)
                self._tensors[piece.name] = StoredTensor(form=piece.form, data=data)
            end = offset + piece.stop - piece.start
            self._tensors[piece.name].data[piece.start : piece.stop] = part.data[offset:end]
            offset = end
        return Weights(version=part.version, tensors=dict(self._tensors)) if part.is_last else None
