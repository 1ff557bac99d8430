"""A data set as the formats take it: entries of numbers or text, with each discrete choice as its index."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from distcollect.data.arrays import Key, Shape, to_tensor
from distcollect.data.keys import WORKER_ID
from distcollect.data.schema import Role
from distcollect.datasets.columns import Column, find_column
from distcollect.datasets.episode import Episode
from distcollect.datasets.folder import Folder
from distcollect.datasets.reader import Reader

#: A smaller side is that of a stack of frames, or of something that is no picture.
SMALLEST_SIDE = 8


class Entry:
    """One column, its `space` as in the manifest, and the `dtypes` that it has in the files."""

    def __init__(self, column: Column, *, space: Mapping[str, Any], dtypes: Collection[str]) -> None:
        self.column, self.space = column, space
        self.name, self.key, self.role = column.name, column.key, Role(column.role)
        #: The number of choices, or 0 if it is not discrete.
        self.n: int = space.get("n", 0)
        self.shape: Shape = tuple(space["shape"]) if self.n else column.shape
        has_score_for_each = column.shape == (*self.shape, self.n) or (self.size == 1 and column.shape == (self.n,))
        self._holds_scores = self.n > 0 and has_score_for_each
        #: numpy's name, or a kind of object.
        self.dtype = column.stored_as if column.dtype == "object" else "int64" if self.n else _holding(dtypes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_observation(self) -> bool:
        return self.role in (Role.OBSERVATION, Role.STATE, Role.MASK)

    @property
    def is_image(self) -> bool:
        """Whether it is bytes of grey or of RGB, with the channels first or last."""
        sides = [side for side in self.shape if side >= SMALLEST_SIDE]
        forms = [sides, *([*sides, count] for count in (1, 3)), *([count, *sides] for count in (1, 3))]
        return self.dtype == "uint8" and len(sides) == 2 and list(self.shape) in forms

    def as_rgb(self, images: np.ndarray) -> np.ndarray:
        """[count, height, width, 3]."""
        images = images[..., None] if len(self.shape) == 2 else images
        images = np.moveaxis(images, 1, -1) if self.shape[0] < SMALLEST_SIDE else images
        return np.ascontiguousarray(np.broadcast_to(images, (*images.shape[:3], 3)))

    def require_plain(self) -> None:
        if self.column.dtype == "object" and self.dtype != "text":
            raise self.refusal("holds objects that are neither tensors nor text")
        if self.dtype.startswith("complex") or not self.size:
            raise self.refusal("is complex" if self.size else "is empty")

    def values_in(self, episode: Episode) -> np.ndarray:
        """A row for each step, and one more for a value that lies between two steps."""
        values = episode.values.get(self.key)
        if values is None or (values.dtype.hasobject and not all(isinstance(each, str) for each in values)):
            raise self.refusal(f"is missing in some steps of task {episode.task_id!r}")
        if values.dtype.hasobject:
            return values
        values = to_tensor(values).float().numpy() if values.dtype.kind == "V" else values  # bfloat16
        if self.column.is_info and values.shape[1:] != self.shape:
            raise self.refusal(f"has another shape in task {episode.task_id!r}")
        values = values.argmax(-1) if self._holds_scores else values
        return values.reshape(len(values), *self.shape).astype(self.dtype, copy=False)

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"this format cannot hold {self.name!r}, which {problem}: pass --without {self.name!r}")


def _holding(dtypes: Collection[str]) -> str:
    """An info entry may be a flag in one episode and 0.5 in the next. Not every format has 16-bit floats."""
    return np.result_type(*("float32" if "float16" in each else each for each in dtypes if each != "object")).name


class Source:
    """The kept episodes of `folder`, without the columns of the given names."""

    def __init__(self, folder: Folder, *, without: Collection[str]) -> None:
        self._reader, summary = Reader(folder), folder.summary()
        if not len(self._reader):
            raise ValueError(f"{folder.path} has no kept episode")
        self.summary = summary.filter(summary["kept"])
        columns, spaces = folder.manifest.columns, folder.manifest.spaces
        left_out = {find_column(each, [column.name for column in columns], flag="--without") for each in without}
        in_files = self._reader.columns()
        self.entries = [
            Entry(
                column,
                space=spaces.get(column.name, {}),
                dtypes={column.dtype, *(each.dtype for each in in_files if each.key == column.key)},
            )
            for column in columns
            if column.name not in left_out and column.key != WORKER_ID
        ]

    def __iter__(self) -> Iterator[Episode]:
        return map(self._reader.read, tqdm(range(len(self._reader)), unit="episode", disable=None))

    def require(self, key: Key) -> Entry:
        for entry in self.entries:
            if entry.key == key:
                return entry
        raise ValueError(f"this format needs {'.'.join(key)!r}, but has only {[each.name for each in self.entries]}")
