"""Reads a data set's episodes."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import torch
from tensordict import TensorDictBase

from distcollect.data.specs import Device
from distcollect.datasets import folder
from distcollect.datasets.reader import Reader
from distcollect.util import checks


class EpisodeDataset(torch.utils.data.Dataset[Any]):
    """The episodes that `record` has stored, in the order of their tasks.

    `dataset[i]` is the i-th kept episode: a TensorDict with the keys and dtypes of a collector's row, and no padding.
    It holds what was finished when it was opened, so open it again to follow a recording. Nothing is unpickled.
    It works in a `DataLoader` with workers, given a `collate_fn` that takes TensorDicts, such as `torch.cat` or `list`.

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
        self._reader, self._tasks = Reader(found), len(found.task_ids)
        self.summary: pa.Table = found.summary()
        self.failures = found.failures()

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, str | slice):
            raise TypeError(f"an episode is found by its place among the summary's kept rows, not by {index!r}")
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there is no episode {index}: {self!r}")
        episode = self._reader.read(index).to_tensordict(with_mask=self._with_mask).to(self._device)
        return episode if self._postproc is None else self._postproc(episode)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        counts = f"{len(self.summary)} of {self._tasks} tasks finished, {len(self.failures)} failed, {len(self)} kept"
        return f"EpisodeDataset({str(self.path)!r}: {counts})"
