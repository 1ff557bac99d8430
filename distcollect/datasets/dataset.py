"""Reads a data set's episodes."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tensordict import TensorDictBase

from distcollect.data.specs import Device
from distcollect.datasets import folder, summary
from distcollect.datasets.columns import Column
from distcollect.datasets.episode import Episode
from distcollect.datasets.episode_file import Footer
from distcollect.util import checks

#: Of so many files, each process keeps the footer.
_REMEMBERED_FILES = 64


class EpisodeDataset(torch.utils.data.Dataset[Any]):
    """The episodes that `record` has stored, in the order of their tasks. It works in a `DataLoader` with workers.

    `dataset[i]` is the i-th kept episode: a TensorDict with the keys and dtypes of a collector's row, and no padding.
    It holds what was finished when it was opened, so open it again to follow a recording. Nothing is unpickled.

    Args:
        path: The `output` of `record`.
        traj_format: With "cat" an episode lacks `("collector", "mask")`, as a batch of that format does.
        storing_device: The device on which episodes are returned.
        postproc: Is called on each episode that is read, and its result is returned.

    Attributes:
        summary: A `pyarrow.Table` with a row for each finished task, in the same order. Its columns are `task_id`, the
            task's plain entries, `return`, `length`, `end`, `kept`, what `summarize` gave, and the last step's info as
            `last_success` and so on. Nested names are joined by dots.
        failures: A dict for each task that failed and is not finished, with its `task_id`, `error` and `traceback`.

    Example:
        >>> from distcollect import EpisodeDataset, GymEnv, record
        >>> _ = record(lambda: GymEnv("Pendulum-v1"), episodes=3, output="swings", launcher="mp")
        >>> episodes = EpisodeDataset("swings")
        >>> len(episodes), episodes[2]["observation"].shape, episodes.summary["length"].to_pylist()
        (3, torch.Size([200, 3]), [200, 200, 200])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        traj_format: str = "padded",
        storing_device: Device = "cpu",
        postproc: Callable[[TensorDictBase], Any] | None = None,
    ) -> None:
        self.path = checks.folder("path", path).expanduser().absolute()
        self._with_mask = checks.choice("traj_format", traj_format, ("padded", "cat")) == "padded"
        self._device, self._postproc = storing_device or "cpu", checks.optional_callable("postproc", postproc)
        found = folder.Folder(self.path)
        self._names, self._tasks = found.names, len(found.task_ids)
        self.summary: pa.Table = found.summary()
        self.failures = found.failures()
        kept = found.rows.filter(found.rows["kept"])
        places = (folder.FILE, summary.ROW_GROUP, summary.FIRST_ROW, "length")
        self._places = [kept[name].to_numpy() for name in places] if len(kept) else [()]

    def __len__(self) -> int:
        return len(self._places[0])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there is no episode {index}: {self!r}")
        file, row_group, first_row, length = (int(each[index]) for each in self._places)
        with folder.reading(path := self.path / folder.EPISODES / self._names[file]):
            metadata, columns = _footer(path)
            with pq.ParquetFile(path, metadata=metadata, page_checksum_verification=True, pre_buffer=False) as opened:
                rows = opened.read_row_group(row_group, use_threads=False).slice(first_row, length)
        episode = Episode.from_rows(rows, columns).to_tensordict(with_mask=self._with_mask).to(self._device)
        return episode if self._postproc is None else self._postproc(episode)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        counts = f"{len(self.summary)} of {self._tasks} tasks finished, {len(self.failures)} failed, {len(self)} kept"
        return f"EpisodeDataset({str(self.path)!r}: {counts})"


@functools.lru_cache(maxsize=_REMEMBERED_FILES)
def _footer(path: Path) -> tuple[pq.FileMetaData, list[Column]]:
    """A published file never changes, and no other gets its name."""
    with pq.ParquetFile(path) as file:
        return file.metadata, Footer.of(file).columns
