"""LeRobot's format, under the names that its policies look for. It has no place for a final observation."""

from __future__ import annotations

import os
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from distcollect.data.schema import Role
from distcollect.datasets.columns import TASK_COLUMN, find_column
from distcollect.datasets.episode import Episode
from distcollect.export.source import Entry, Source

_RESERVED = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")
#: Its video codec needs even sides of at least this. Other images are stored as PNG.
_SMALLEST_VIDEO_SIDE = 64


def write(
    source: Source, path: Path, *, fps: Fraction, task: str | None = None, task_column: str | None = None
) -> None:
    if (task is None) == (task_column is None):
        raise ValueError(
            "LeRobot needs a text for each episode's task: pass either --task TEXT or --task-column COLUMN"
        )
    if fps.denominator != 1:
        raise ValueError(f"LeRobot needs a whole number for --fps, not {float(fps):g}")
    tasks_of = _tasks(source, task=task, column=task_column)
    entries = _by_feature_name(source)
    datasets.disable_progress_bars()
    os.environ.setdefault("SVT_LOG", "1")  # the encoder would describe itself for each episode
    features = {name: _feature(entry) for name, entry in entries.items()}
    dataset = LeRobotDataset.create("local/export", fps=int(fps), features=features, root=path)
    try:
        for episode in source:
            columns = {name: _steps(entry, episode) for name, entry in entries.items()}
            columns["task"] = tasks_of(episode)
            for step in range(episode.length):
                dataset.add_frame({name: values[step] for name, values in columns.items()})
            dataset.save_episode(parallel_encoding=False)
    finally:
        dataset.finalize()


def _tasks(source: Source, *, task: str | None, column: str | None) -> Callable[[Episode], Any]:
    """Gives the text for each step of an episode."""
    if column is None:
        return lambda episode: [task] * episode.length
    texts = {each.name: each for each in source.entries if each.dtype == "text"}
    name = find_column(column, [*dict.fromkeys([*source.summary.column_names, *texts])], flag="--task-column")
    if name in texts:
        return texts[name].values_in
    if missing := source.summary[name].null_count:
        raise ValueError(f"--task-column {name!r} is empty for {missing} of the episodes")
    by_task = dict(zip(source.summary[TASK_COLUMN].to_pylist(), source.summary[name].to_pylist(), strict=True))
    return lambda episode: [str(by_task[episode.task_id])] * episode.length


def _by_feature_name(source: Source) -> dict[str, Entry]:
    states = [each for each in source.entries if each.is_observation and not each.is_image and each.dtype != "text"]
    named: dict[str, Entry] = {}
    for entry in source.entries:
        entry.require_plain()
        own = entry.name.removeprefix("observation.")
        if entry.is_observation:
            own = f"images.{own}" if entry.is_image else "state" if states == [entry] or own == "observation" else own
            name = f"observation.{own}"
        else:
            name = ("task." if entry.role is Role.TASK else "next." if entry.column.is_info else "") + entry.name
        name = name if entry.is_image else name.replace("image", "img")  # LeRobot would take it for one
        if "/" in name or name in (*_RESERVED, *named):
            raise entry.refusal("has a slash in its name" if "/" in name else f"would take the place of {name!r}")
        named[name] = entry
    return named


def _feature(entry: Entry) -> dict[str, Any]:
    if not entry.is_image:  # flat, since its statistics of a matrix fail after an episode of one step
        return {
            "dtype": "string" if entry.dtype == "text" else entry.dtype,
            "shape": (entry.size,),
            "names": None,
        }
    shape = entry.as_rgb(np.zeros((1, *entry.shape), np.uint8)).shape[1:]
    is_video = all(side >= _SMALLEST_VIDEO_SIDE and side % 2 == 0 for side in shape[:2])
    return {"dtype": "video" if is_video else "image", "shape": shape, "names": ["height", "width", "channels"]}


def _steps(entry: Entry, episode: Episode) -> np.ndarray:
    """An info entry belongs to the step that gave it, as "next.success" does."""
    values = entry.values_in(episode)
    values = values[1:] if entry.column.is_info else values[: episode.length]
    if entry.dtype == "text":
        return values
    return entry.as_rgb(values) if entry.is_image else values.reshape(len(values), -1)
