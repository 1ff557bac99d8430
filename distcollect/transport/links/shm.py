"""The link over shared memory, between processes of one host."""

from __future__ import annotations

import threading

import numpy as np

from distcollect.transport.control import Control
from distcollect.transport.links.base import Link, LinkSettings
from distcollect.util.memory import Segment, attach, lend

_HEADER = 64  # its first byte is set while the segment is in use, and cleared by the receiver
#: A supervisor sends no more while this many bytes wait to be taken, so that a large push never lies here whole.
_MOST_WAITING = 16 << 20
Note = tuple[int, int, str]  # the segment's place, size and path


class ShmLink(Link):
    """A sender keeps as many segments as are in use at once, which the credits bound."""

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        self._ours: list[Segment] = []
        self._theirs: dict[int, np.ndarray] = {}
        self._prepared: tuple[np.ndarray, Note] | None = None
        self._is_supervisor = settings.is_supervisor
        self._interrupted = threading.Event()

    def allocate(self, size: int) -> np.ndarray:
        if self._is_supervisor:
            self._wait_for_room()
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

    def _wait_for_room(self) -> None:
        while sum(len(segment.array) for segment in self._ours if segment.array[0]) > _MOST_WAITING:
            if self._interrupted.wait(0.0002):
                raise ConnectionError("the link was closed")

    def interrupt(self) -> None:
        self._interrupted.set()

    def take(self, size: int, note: Note) -> np.ndarray:
        place, capacity, path = note
        if len(self._theirs.get(place, ())) != capacity:  # a segment is only ever replaced by a larger one
            self._theirs[place] = attach(path)
        segment = self._theirs[place]
        return lend(segment[_HEADER : _HEADER + size], lambda: segment.__setitem__(0, 0))

    def close(self) -> None:
        self._ours.clear()
        self._theirs.clear()
