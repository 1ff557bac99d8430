"""A data set as the formats take it: entries of numbers or text, with each discrete choice as its index."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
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
    """One column, and its `space` as in the manifest."""

    def __init__(self, column: Column, space: Mapping[str, Any]) -> None:
        self.column, self.space = column, space
        self.name, self.key, self.role = column.name, column.key, Role(column.role)
        #: The number of choices, or 0 if it is not discrete.
        self.n: int = space.get("n", 0)
        self.shape: Shape = tuple(space["shape"]) if self.n else column.shape
        self._holds_scores = bool(self.n) and column.shape in {(*self.shape, self.n), (self.n,) * (self.size == 1)} - {
            ()
        }
        #: numpy's name, or a kind of object.
        self.dtype = column.stored_as if column.dtype == "object" else column.dtype
        self.dtype = "int64" if self.n else {"bfloat16": "float32", "float16": "float32"}.get(self.dtype, self.dtype)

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
        # An info entry may be a flag in the first episode and 0.5 in this one.
        if self.column.is_info and not np.array_equal(values.astype(self.dtype), values, equal_nan=True):
            raise self.refusal(f"is not always of dtype {self.dtype}, as in task {episode.task_id!r}")
        return values.reshape(len(values), *self.shape).astype(self.dtype, copy=False)

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"this format cannot hold {self.name!r}, which {problem}: pass --without {self.name!r}")


@dataclass(frozen=True, kw_only=True)
class KeptEpisode:
    episode: Episode
    #: Its row of the summary, without the empty cells.
    row: dict[str, Any]


class Source:
    """The kept episodes of `folder`, without the columns of the given names."""

    def __init__(self, folder: Folder, *, without: Collection[str]) -> None:
        self._reader, summary = Reader(folder), folder.summary()
        if not len(self._reader):
            raise ValueError(f"{folder.path} has no kept episode")
        self.summary = summary.filter(summary["kept"])
        columns, spaces = folder.manifest.columns, folder.manifest.spaces
        left_out = {find_column(each, [column.name for column in columns], flag="--without") for each in without}
        self.entries = [
            Entry(column, spaces.get(column.name, {}))
            for column in columns
            if column.name not in left_out and column.key != WORKER_ID
        ]

    def __iter__(self) -> Iterator[KeptEpisode]:
        for index in tqdm(range(len(self._reader)), unit="episode", disable=None):
            [row] = self.summary.slice(index, 1).to_pylist()
            cells = {name: value for name, value in row.items() if value is not None}
            yield KeptEpisode(episode=self._reader.read(index), row=cells)

    def require(self, key: Key) -> Entry:
        for entry in self.entries:
            if entry.key == key:
                return entry
        raise ValueError(f"this format needs {'.'.join(key)!r}, but has only {[each.name for each in self.entries]}")
