"""Minari's HDF5 format. What is neither observation, action, reward nor flag goes among the infos."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import h5py  # noqa: F401  (Minari imports these two only once it writes)
import minari
import numpy as np
import PIL  # noqa: F401
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from distcollect.data.keys import NEXT_DONE, NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.schema import Role
from distcollect.datasets.episode import Episode
from distcollect.export.source import Entry, Source

#: Minari's `Text` needs a limit, and does not check it.
_LONGEST_TEXT = 2**31 - 1


def write(source: Source, path: Path) -> None:
    if not re.fullmatch(r"[-\w]+-v\d+", path.name):
        raise ValueError(f"Minari takes DEST's name for an id, which must be like my-set-v0, not {path.name!r}")
    outcomes = [source.require(key) for key in (NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED)]
    observations = [each for each in source.entries if each.is_observation]
    actions = [each for each in source.entries if each.role is Role.ACTION]
    infos = [
        each for each in source.entries if each not in (*outcomes, *observations, *actions) and each.key != NEXT_DONE
    ]
    if not (observations and actions):
        raise ValueError(f"Minari needs {'an action' if observations else 'an observation'}, and there is none")
    for entry in source.entries:
        entry.require_plain()
        if any(part in ("", ".") or "/" in part for part in entry.key):
            raise entry.refusal("has a name that HDF5 would read as a path")

    def buffer(episode: Episode) -> EpisodeBuffer:
        def values(entry: Entry) -> Any:
            found = entry.values_in(episode)
            if entry.dtype == "text" and any("\0" in each for each in found):
                raise entry.refusal(f"has a NUL in task {episode.task_id!r}")
            return found.tolist() if entry.dtype == "text" else found

        rewards, terminations, truncations = (
            each.squeeze(1) if each.shape[1:] == (1,) else each for each in map(values, outcomes)
        )
        return EpisodeBuffer(
            observations=_bare_or_nested(observations, values, dict),
            actions=_bare_or_nested(actions, values, dict),
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            infos=_nested(infos, values, dict),
        )

    path.mkdir()
    storage = MinariStorage.new(
        path / "data",
        observation_space=_bare_or_nested(observations, _space, gymnasium.spaces.Dict),
        action_space=_bare_or_nested(actions, _space, gymnasium.spaces.Dict),
        jpeg_encoding=False,
    )
    storage.update_metadata({"dataset_id": path.name, "minari_version": minari.__version__})
    storage.update_episodes(map(buffer, source))
    storage.update_episode_metadata(map(_metadata, source.summary.to_pylist()))


def _metadata(row: dict[str, Any]) -> dict[str, Any]:
    """Under "summary", since Minari has names of its own, such as "id"."""
    cells = {name.replace("/", "."): value for name, value in row.items() if value is not None}
    return {f"summary/{name}": value for name, value in cells.items()}


def _bare_or_nested(entries: Sequence[Entry], leaf: Callable[[Entry], Any], group: Callable[[Any], Any]) -> Any:
    """An env whose space is no `Dict` has one entry, of one of these names."""
    is_bare = [each.key for each in entries] in ([("observation",)], [("pixels",)], [("action",)])
    return leaf(entries[0]) if is_bare else _nested(entries, leaf, group)


def _nested(entries: Sequence[Entry], leaf: Callable[[Entry], Any], group: Callable[[Any], Any], depth: int = 0) -> Any:
    parts: dict[str, list[Entry]] = {}
    for entry in entries:
        parts.setdefault(entry.key[depth], []).append(entry)
    return group(
        {
            name: leaf(own[0]) if len(own[0].key) == depth + 1 else _nested(own, leaf, group, depth + 1)
            for name, own in parts.items()
        }
    )


def _space(entry: Entry) -> gymnasium.Space[Any]:
    spaces = gymnasium.spaces
    if entry.dtype == "text":
        return spaces.Text(_LONGEST_TEXT, min_length=0)
    if entry.n:
        return spaces.MultiDiscrete(np.full(entry.shape, entry.n)) if entry.shape else spaces.Discrete(entry.n)
    dtype: Any = np.dtype(entry.dtype)
    low, high = _limits_of(dtype)
    if np.size(entry.space.get("low", ())) == entry.size:
        low, high = np.clip([entry.space["low"], entry.space["high"]], low, high).astype(dtype).reshape(2, *entry.shape)
    return spaces.Box(low, high, shape=entry.shape, dtype=dtype)


def _limits_of(dtype: Any) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
