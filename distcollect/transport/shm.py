"""The link over shared memory, between processes of one host."""

from __future__ import annotations

import numpy as np

from distcollect.memory import Segment, attach, lend
from distcollect.transport.control import Control
from distcollect.transport.link import Link
from distcollect.transport.messages import Job

_HEADER = 64  # its first byte is set while the segment is in use, and cleared by the receiver
Note = tuple[int, int, str]  # the segment's place, size and path


class ShmLink(Link):
    """A sender keeps as many segments as are in use at once, which the credits bound."""

    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        self._ours: list[Segment] = []
        self._theirs: dict[int, np.ndarray] = {}
        self._prepared: tuple[np.ndarray, Note] | None = None

    def allocate(self, size: int) -> np.ndarray:
        place = next((i for i, segment in enumerate(self._ours) if not segment.array[0]), len(self._ours))
        if place == len(self._ours) or len(self._ours[place].array) < _HEADER + size:
            self._ours[place : place + 1] = [Segment(_HEADER + size + size // 8)]
        segment = self._ours[place]
        segment.array[0] = 1
        data = segment.array[_HEADER : _HEADER + size]
        self._prepared = data, (place, len(segment.array), segment.path)
        return data

    def send(self, data: np.ndarray) -> Note:
        if self._prepared is None or self._prepared[0] is not data:
            self.allocate(len(data))[:] = data
        assert self._prepared is not None
        (_, note), self._prepared = self._prepared, None
        return note

    def take(self, size: int, note: Note) -> np.ndarray:
        place, capacity, path = note
        if len(self._theirs.get(place, ())) != capacity:  # a segment is only ever replaced by a larger one
            self._theirs[place] = attach(path)
        segment = self._theirs[place]
        return lend(segment[_HEADER : _HEADER + size], lambda: segment.__setitem__(0, 0))

    def close(self) -> None:
        self._ours.clear()
        self._theirs.clear()
