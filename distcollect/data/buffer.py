"""Several arrays in one flat buffer. Fragments, weights and a `ParallelEnv`'s shared memory are all laid out so."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import numpy as np

from distcollect.data.arrays import Shape
from distcollect.util.memory import aligned

Name = TypeVar("Name", bound=Hashable)


class BufferLayout(Generic[Name]):
    """Arrays of the given shapes and dtypes, one after another, each starting on a cache line."""

    def __init__(self, arrays: Mapping[Name, tuple[Shape, np.dtype]]) -> None:
        self._arrays = arrays
        #: Where each array starts, in bytes.
        self.offsets: dict[Name, int] = {}
        size = 0
        for name, (shape, dtype) in arrays.items():
            self.offsets[name] = size
            size = aligned(size + math.prod(shape) * dtype.itemsize)
        #: How many bytes the buffer needs.
        self.size = size

    def views(self, buffer: np.ndarray) -> dict[Name, np.ndarray]:
        """The arrays inside `buffer`, which they share memory with."""
        offsets = self.offsets
        return {name: np.ndarray(shape, dtype, buffer, offsets[name]) for name, (shape, dtype) in self._arrays.items()}
