"""A fragment: some steps of one worker's envs, in one flat buffer, with each observation stored once."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle
import numpy as np

from distcollect.arrays import OBJECT, Arrays, Key, Shape
from distcollect.memory import aligned
from distcollect.rollout import compression

NEXT_REWARD, NEXT_DONE = ("next", "reward"), ("next", "done")
NEXT_TERMINATED, NEXT_TRUNCATED = ("next", "terminated"), ("next", "truncated")

Forms = dict[Key, tuple[Shape, np.dtype]]


@dataclass(frozen=True)
class Recording:
    #: Before each step: [rows, steps, ...].
    observations: Arrays
    #: The next observations that no later step starts from: each row's last, then the final ones by step and row.
    tails: Arrays
    #: Everything else: [rows, steps, ...].
    columns: Arrays
    #: Whether each row starts a trajectory.
    fresh: np.ndarray
    returns: list[float]
    lengths: list[int]


class Block(NamedTuple):
    """Where one array lies."""

    shape: Shape
    dtype: np.dtype
    offset: int
    #: The sizes of its zstd frames, one for each row, or one for a tail. Empty if it is stored as it is.
    packed: tuple[int, ...] = ()
    #: An array of objects lies here instead.
    pickled: bytes = b""


class Layout(NamedTuple):
    observations: dict[Key, tuple[Block, Block]]  # with the tail
    columns: dict[Key, Block]

    def forms(self) -> Forms:
        """The shape, [rows, steps, ...], and dtype of each array that `unpack` fills."""
        forms = {}
        for key, (block, _) in self.observations.items():
            forms[key] = forms[("next", *key)] = (block.shape, block.dtype)
        forms.update({key: (block.shape, block.dtype) for key, block in self.columns.items()})
        forms[NEXT_DONE] = forms[NEXT_TERMINATED]
        return forms


def pack(recording: Recording, mode: str | None, allocate: Callable[[int], np.ndarray]) -> tuple[Layout, np.ndarray]:
    """Write a recording into a buffer from `allocate`, with images compressed according to `mode`."""
    pieces: list[tuple[int, np.ndarray]] = []
    size = 0

    def place(array: np.ndarray, compress: bool, by_row: bool = True) -> Block:
        nonlocal size
        if array.dtype == OBJECT:
            return Block(array.shape, OBJECT, 0, pickled=cloudpickle.dumps(array))
        offset = size = aligned(size)
        parts = [compression.compress(part) for part in (array if by_row else [array])] if compress else [array]
        for part in parts:
            pieces.append((size, part))
            size += part.nbytes
        return Block(array.shape, array.dtype, offset, tuple(map(len, parts)) if compress else ())

    observations = {}
    for key, array in recording.observations.items():
        compress = compression.pays(array, mode)
        observations[key] = place(array, compress), place(recording.tails[key], compress, by_row=False)
    columns = {key: place(array, compression.pays(array, mode)) for key, array in recording.columns.items()}
    data = allocate(size)
    for offset, part in pieces:
        np.ndarray(part.shape, part.dtype, data, offset)[...] = part
    return Layout(observations, columns), data


def unpack(layout: Layout, data: np.ndarray, out: Arrays) -> None:
    """Fill contiguous arrays of the layout's forms."""
    for key, block in layout.columns.items():
        _read(block, data, out[key])
    done = np.logical_or(out[NEXT_TERMINATED], out[NEXT_TRUNCATED], out=out[NEXT_DONE])
    steps, rows = np.nonzero(done[..., 0].T)
    for key, (block, tail_block) in layout.observations.items():
        now, following = out[key], out[("next", *key)]
        tail = np.empty((len(done) + len(rows), *now.shape[2:]), now.dtype)
        _read(block, data, now, following[:, :-1])
        _read(tail_block._replace(shape=(1, *tail_block.shape)), data, tail[None])
        following[:, -1] = tail[: len(done)]
        following[rows, steps] = tail[len(done) :]


def _read(block: Block, data: np.ndarray, out: np.ndarray, later: np.ndarray | None = None) -> None:
    """Fill `out`, and `later` with all but its first step."""
    if block.shape != out.shape:
        raise ValueError(f"a fragment holds an array of shape {list(block.shape)} in place of {list(out.shape)}")
    if block.packed:
        offset = block.offset
        for row, size in zip(range(len(out)), block.packed, strict=True):
            compression.decompress(data[offset : offset + size], out[row], None if later is None else later[row])
            offset += size
        return

    def stored() -> np.ndarray:
        # Objects are unpickled each time, so that editing one under "next" leaves the following step's alone.
        return (
            pickle.loads(block.pickled) if block.pickled else np.ndarray(block.shape, block.dtype, data, block.offset)
        )

    out[...] = stored()
    if later is not None:
        later[...] = stored()[:, 1:]


def size_of(forms: Forms) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values())
