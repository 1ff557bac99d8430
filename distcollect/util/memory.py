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


def _with_room(size: int) -> int:
    return size + size // 8  # sizes vary a little with the number of resets


class Recycler:
    """Hands out byte arrays, and reuses the large ones, since fresh memory costs a fault for every page.

    Those that it reuses may be `pinned`. Only the script's thread pins memory: in another thread, that would break a
    CUDA graph which the script is capturing. Until it has, the arrays are ordinary ones.
    """

    def __init__(self, keep: int = 4, pinned: bool = False) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=keep)
        self._pinned = pinned
        self._missing: collections.deque[int] = collections.deque(maxlen=keep)

    def pin_what_was_missing(self) -> None:
        """For the script's thread."""
        while self._missing:
            room = _with_room(self._missing.pop())
            self._free.append(torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True).numpy())

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        return (
            np.empty(shape, dtype) if size < _SMALL or dtype.hasobject else self.take(size).view(dtype).reshape(shape)
        )

    def take(self, size: int) -> np.ndarray:
        if size < _SMALL:
            return np.empty(size, np.uint8)
        block = self._pop(least=size, most=2 * size)
        if block is None:  # one that has been outgrown goes, or batches that get longer would leave one of each size
            self._pop(least=size // 2, most=size)
        if block is None and self._pinned:
            self._missing.append(size)
            return np.empty(size, np.uint8)
        if block is None:
            block = np.empty(_with_room(size), np.uint8)
        return lend(block[:size], lambda: self._free.append(block))

    def _pop(self, *, least: int, most: int) -> np.ndarray | None:
        # No lock: a block may come back from the garbage collector at any point, in any thread.
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()
            except IndexError:
                break
            if least <= len(block) <= most:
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
