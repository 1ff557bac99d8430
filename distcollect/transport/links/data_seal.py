"""Seals the arrays that a link carries, for a library that sends them where no stream covers them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from distcollect.transport.seal import RECORD_BYTES, TAG_BYTES, Keys
from distcollect.util.memory import Recycler


def sealed_size(size: int) -> int:
    return size + -(-size // RECORD_BYTES) * TAG_BYTES


def _records(size: int) -> Iterator[tuple[slice, slice]]:
    """Where each record lies in the plain data, and in the sealed."""
    for number, start in enumerate(range(0, size, RECORD_BYTES)):
        stop = min(start + RECORD_BYTES, size)
        yield slice(start, stop), slice(start + number * TAG_BYTES, stop + (number + 1) * TAG_BYTES)


class DataSeal:
    """Arrays open only in the order in which the other end sealed them."""

    def __init__(self, keys: Keys, memory: Recycler) -> None:
        self._outgoing, self._incoming = keys.seals("data")
        self._memory = memory

    def apply(self, data: np.ndarray) -> np.ndarray:
        sealed = self._memory.take(sealed_size(len(data)))
        for in_plain, in_sealed in _records(len(data)):
            self._outgoing.apply(data[in_plain], into=sealed[in_sealed])
        return sealed

    def open(self, sealed: np.ndarray, size: int) -> np.ndarray:
        data = self._memory.take(size)
        for in_plain, in_sealed in _records(size):
            self._incoming.open(sealed[in_sealed], into=data[in_plain])
        return data
