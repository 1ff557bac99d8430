"""Lossless compression of a run of images.

A run is one zstd frame. It holds the images themselves or, if that is much shorter, 64-bit words: the first image,
the gaps between the words that differ from the image before, and those words. Finding them is faster than zstd's own
search, and so is putting them back.
"""

from __future__ import annotations

import itertools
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


def compress(images: np.ndarray) -> np.ndarray:
    content = np.ascontiguousarray(images).reshape(len(images), -1)
    if len(images) > 1 and content.shape[1] % 8 == 0:
        words = content.view(np.int64)
        differs = words[1:] != words[:-1]
        if np.count_nonzero(differs) < differs.size // 8:
            places = np.flatnonzero(differs)
            content = np.concatenate([words[0], np.diff(places, prepend=0), words[1:].ravel()[places]])
    return np.frombuffer(_contexts.compressor.compress(content.data), np.uint8)


def decompress(packed: np.ndarray, out: np.ndarray, later: np.ndarray | None = None) -> None:
    """Unpack into `out`, which bounds what a frame can make us write, and all but the first image into `later`."""
    size, image = zstandard.frame_content_size(packed.data), out[0].nbytes
    if size == out.nbytes:
        _inflate(packed, out)
        if later is not None:
            later[:] = out[1:]
        return
    if not image <= size < out.nbytes or image % 8 or (size - image) % 16:
        raise ValueError(f"a compressed array should hold {out.nbytes} bytes, but announces {size}")
    content = _inflate(packed, np.empty(size // 8, np.int64))
    words, (gaps, values) = content[: image // 8], content[image // 8 :].reshape(2, -1)
    steps, places = np.divmod(gaps.cumsum(), len(words))
    bounds = np.searchsorted(steps, np.arange(len(out))).tolist()
    out[0] = current = words.view(np.uint8).reshape(out.shape[1:])
    for t, (start, stop) in enumerate(itertools.pairwise(bounds)):
        words[places[start:stop]] = values[start:stop]
        out[t + 1] = current
        if later is not None:
            later[t] = current  # while it is in the cache


def _inflate(packed: np.ndarray, out: np.ndarray) -> np.ndarray:
    if _contexts.decompressor.stream_reader(packed.data).readinto(out.data) != out.nbytes:
        raise ValueError(f"a compressed array should hold {out.nbytes} bytes, but is cut short")
    return out
