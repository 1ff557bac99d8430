"""Lossless compression of a run of images.

A run is one zstd frame. It holds the images themselves or, if that is much shorter, 64-bit words: the first image,
the gaps between the words that differ from the image before, and those words. Finding them is faster than zstd's own
search, and so is putting them back.
"""

from __future__ import annotations

import threading

import numpy as np
import zstandard

from distcollect.util.threads import spread

#: The bytes in one step's value below which it is not worth trying.
IMAGE_BYTES = 1024


class _Contexts(threading.local):
    """zstd's contexts, which one thread at a time may use."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def pays(array: np.ndarray, mode: str | None) -> bool:
    """Whether to compress an array of [rows, steps, ...]; "auto" tries two steps and wants a third saved."""
    if mode is None or array.dtype != np.uint8 or array[0, 0].nbytes < IMAGE_BYTES:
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
            return _compress_changes(words[0], places, words[1:].ravel()[places])
    return _deflate(content)


def compress_indices(images: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """`compress` for the colours of images that hold indices into `palette`. Only what changes is looked up."""
    content = np.ascontiguousarray(images).reshape(len(images), -1)
    if len(images) > 1 and content.shape[1] % 8 == 0:
        words, channels = content.view(np.int64), palette.shape[1]
        places = np.flatnonzero(words[1:] != words[:-1])
        if len(places) < words[1:].size // 3:
            # A word of eight indices becomes a word for each channel.
            first, values = (
                palette.take(each.view(np.uint8), axis=0).ravel().view(np.int64)
                for each in (words[0], words[1:].ravel()[places])
            )
            return _compress_changes(first, (channels * places[:, None] + np.arange(channels)).ravel(), values)
    return _deflate(palette.take(content, axis=0))


def in_colour(images: np.ndarray, palettes: np.ndarray) -> np.ndarray:
    """The colours of images that hold indices, each into a palette of its own: [images, 256, channels]."""
    colours = np.empty((*images.shape, palettes.shape[-1]), np.uint8)
    for image, palette, out in zip(images, palettes, colours, strict=True):
        out[...] = palette.take(image, axis=0)
    return colours


def _compress_changes(first: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    return _deflate(np.concatenate([first, np.diff(places, prepend=0), values]))


def _deflate(content: np.ndarray) -> np.ndarray:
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
    first, (gaps, values) = content[: image // 8], content[image // 8 :].reshape(2, -1)
    steps, places = np.divmod(gaps.cumsum(), len(first))
    # The changes that lead to image t are those from bounds[t] to bounds[t + 1].
    bounds = [0, *np.searchsorted(steps, np.arange(len(out))).tolist()]

    def write_images(start: int, stop: int) -> None:
        words = first.copy()
        words[places[: bounds[start]]] = values[: bounds[start]]  # of several values for a place, numpy keeps the last
        current = words.view(np.uint8).reshape(out.shape[1:])
        for t in range(start, stop):
            words[places[bounds[t] : bounds[t + 1]]] = values[bounds[t] : bounds[t + 1]]
            out[t] = current
            if later is not None and t:
                later[t - 1] = current  # while it is in the cache

    spread(write_images, count=len(out), size=out.nbytes)


def _inflate(packed: np.ndarray, out: np.ndarray) -> np.ndarray:
    if _contexts.decompressor.stream_reader(packed.data).readinto(out.data) != out.nbytes:
        raise ValueError(f"a compressed array should hold {out.nbytes} bytes, but is cut short")
    return out
