"""Lossless compression of images."""

from __future__ import annotations

import threading

import numpy as np
import zstandard

_IMAGE = 1024  # bytes in one step's value, below which it is not worth trying


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def pays(array: np.ndarray, mode: str | None) -> bool:
    """Whether to compress an array of [rows, steps, ...]; "auto" tries two steps and wants a third saved."""
    if mode is None or array.dtype != np.uint8 or array[0, 0].nbytes < _IMAGE:
        return False
    if mode == "zstd":
        return True
    sample = array[0, array.shape[1] // 2 :][:2]
    return bool(3 * len(compress(sample)) < 2 * sample.nbytes)


def compress(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(_contexts.compressor.compress(np.ascontiguousarray(array).data), np.uint8)


def decompress(packed: np.ndarray, out: np.ndarray) -> None:
    """Unpack straight into `out`, which bounds what a frame can make us write."""
    announced = zstandard.frame_content_size(packed.data)
    if announced != out.nbytes or _contexts.decompressor.stream_reader(packed.data).readinto(out.data) != out.nbytes:
        raise ValueError(f"a compressed array should hold {out.nbytes} bytes, but does not (it announces {announced})")
