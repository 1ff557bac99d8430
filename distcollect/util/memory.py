"""Recycled and shared memory."""

from __future__ import annotations

import collections
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable

import numpy as np
import torch

SHM_DIR = "/dev/shm"
_SMALL = 1 << 17  # below this, malloc recycles by itself


def aligned(size: int) -> int:
    return -(-size // 64) * 64


def lend(block: np.ndarray, on_return: Callable[[], object]) -> np.ndarray:
    """A view of `block`; `on_return` runs once it, and every array and tensor made from it, is gone."""
    # Through a memoryview, so that numpy makes this array, not `block`, the base of later views.
    view = np.frombuffer(block.data, np.uint8)
    weakref.finalize(view, on_return).atexit = False
    return view


class Recycler:
    """Hands out byte arrays, and reuses the large ones, since fresh memory costs a fault for every page."""

    def __init__(self, keep: int = 4, pinned: bool = False) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=keep)
        self._pinned = pinned

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        return (
            np.empty(shape, dtype) if size < _SMALL or dtype.hasobject else self.take(size).view(dtype).reshape(shape)
        )

    def take(self, size: int) -> np.ndarray:
        if size < _SMALL:
            return np.empty(size, np.uint8)
        block = self._reuse(size)
        if block is None:
            room = size + size // 8  # sizes vary a little with the number of resets
            block = (
                torch.empty(room, dtype=torch.uint8, pin_memory=True).numpy()
                if self._pinned
                else np.empty(room, np.uint8)
            )
        return lend(block[:size], lambda: self._free.append(block))

    def _reuse(self, size: int) -> np.ndarray | None:
        # No lock: a block may come back from the garbage collector at any point, in any thread.
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._free.appendleft(block)
        return None


class SharedFile:
    """Shared memory with no name, so that it goes with the last process that has it open, however that ends."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(dir=SHM_DIR)  # noqa: SIM115 - peers open it through /proc
        weakref.finalize(self, file.close).atexit = False  # a peer may still open it while this process ends
        self.descriptor = file.fileno()
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"

    def reserve(self, offset: int, size: int, *, advice: str) -> None:
        """Without this, a full file system shows as a bus error on some later write."""
        try:
            os.posix_fallocate(self.descriptor, offset, size)
        except OSError as error:
            raise MemoryError(
                f"{SHM_DIR} on {os.uname().nodename} has no room for {size:,} more bytes ({error.strerror}): "
                f"free or enlarge it, or {advice}"
            ) from None


class Segment(SharedFile):
    """A shared file of a fixed size, mapped as `array`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.reserve(0, size, advice="use smaller batches")
        self.array = attach(self.path)


def attach(path: str) -> np.ndarray:
    """Map the segment at `path`."""
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
