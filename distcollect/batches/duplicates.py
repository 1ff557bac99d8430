"""Notices workers that deliver the same data, as they do when the seed does not reach their randomness."""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays
from distcollect.data.fragment import Fragment
from distcollect.transport.messages import Notice

#: Two workers may agree by chance on fewer different frames than this, or because their env has no more to show.
_TELLING_FRAMES = 16
#: How many of a worker's frames to search for that many.
_MOST_FRAMES = 256


@dataclass(kw_only=True)
class _Start:
    """What a worker has delivered so far."""

    digest: Any = field(default_factory=hashlib.sha256)
    frames_searched: int = 0
    different_frames: set[int] = field(default_factory=set)


class Duplicates:
    """Compares the workers' first fragments, or their first few if those are short. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: dict[int, _Start] = {}  # by worker, until it has been compared
        self._workers: dict[bytes, int] = {}  # by digest
        self._has_warned = False

    def check(self, fragment: Fragment, batch: Arrays, slot: int) -> Notice | None:
        """The run's one warning, if this fragment shows the need. It has been unpacked into that slot of `batch`."""
        worker = fragment.worker
        if fragment.previous is None and not self._has_warned:
            self._starts[worker] = _Start()
        if (start := self._starts.get(worker)) is None:
            return None
        _add(start, fragment, [array[slot] for _, array in sorted(batch.items())])
        is_telling = len(start.different_frames) >= _TELLING_FRAMES
        if is_telling or start.frames_searched >= _MOST_FRAMES:
            del self._starts[worker]
        if not is_telling:
            return None
        with self._lock:
            first = self._workers.get(digest := start.digest.digest())
            self._workers[digest] = worker
            if first is None or self._has_warned:
                return None
            self._has_warned = True
        low, high = sorted((first, worker))
        who = f"worker {worker} and its replacement" if low == high else f"workers {low} and {high}"
        return Notice(
            text=f"{who} began with exactly the same frames. Unless the env and the policy are both deterministic, "
            "the seed does not reach their randomness: make the env draw from the seed that its reset is given"
        )


def _add(start: _Start, fragment: Fragment, arrays: list[np.ndarray]) -> None:
    for array in arrays:
        if not array.dtype.hasobject:
            start.digest.update(array.reshape(-1).view(np.uint8))
    for pickled in fragment.layout.pickled.values():
        start.digest.update(pickled)
    steps = fragment.layout.steps
    frames = fragment.layout.rows * steps
    for frame in range(0, frames, max(1, frames // _MOST_FRAMES)):
        if len(start.different_frames) >= _TELLING_FRAMES:
            return
        values = (array[frame // steps, frame % steps, ...] for array in arrays)
        start.different_frames.add(hash(tuple(repr(v) if v.dtype.hasobject else v.tobytes() for v in values)))
        start.frames_searched += 1
