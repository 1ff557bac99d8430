"""What a worker does with a group's recording in place of sending it: it summarizes its episodes, and writes them."""

from __future__ import annotations

import json
import pickle
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distcollect.data import labels
from distcollect.data.arrays import Arrays, Key, format_key
from distcollect.data.group import Group
from distcollect.data.infos import each_info
from distcollect.data.keys import NEXT_DONE, NEXT_TERMINATED, WORKER_ID, under_next
from distcollect.data.pieces import Pieces
from distcollect.data.recording import Recording
from distcollect.data.rewards import Rewards
from distcollect.data.schema import Field, Role
from distcollect.data.spec_trees import observation_specs
from distcollect.data.specs import BoundedTensorSpec, DiscreteTensorSpec, OneHotDiscreteTensorSpec
from distcollect.datasets import columns
from distcollect.datasets.episode import Episode
from distcollect.datasets.summary import Row
from distcollect.envs.array_env import ArrayEnv
from distcollect.transport.messages import Event, NodeSpec, Stored
from distcollect.util.errors import final
from distcollect.worker.open_files import OpenFiles


class Storing:
    """Errors in `summarize` and `keep` pass through, before any episode of the group is written."""

    def __init__(self, spec: NodeSpec, emit: Callable[[Event], None]) -> None:
        assert spec.storage is not None
        self._worker, self._exclude_keys = spec.workers[0].id, spec.options.exclude_keys
        self._summarize, self._keep = pickle.loads(spec.storage.judges)
        self._spaces: dict[Key, Any] | None = None
        self.files = OpenFiles(spec.storage, worker=self._worker, emit=emit)

    def store(self, recording: Recording, *, group: Group, env: ArrayEnv, answer: Callable[..., Stored]) -> None:
        """`answer` makes the credit's, given `returns` and `lengths`."""
        arrays = recording.columns | {NEXT_DONE: recording.done()}
        pieces, rewards = Pieces(arrays[NEXT_DONE][None, ..., 0]), Rewards(recording.schema)
        with np.errstate(all="ignore"):  # rewards may be infinite
            returns = rewards.as_numbers(rewards.add_up(arrays, pieces)).tolist()
        judged = []
        each = zip(
            self._episodes(recording, pieces, group), group.labels, each_info(recording.final_infos), strict=True
        )
        for place, ((fields, values), label, info) in enumerate(each):
            row, length = json.loads(label), len(values[NEXT_DONE])
            end = "terminated" if values[NEXT_TERMINATED][-1] else "truncated"
            row |= {"return": returns[place], "length": length, "end": end, "kept": self._keep is not False}
            episode = Episode(task_id=row["task_id"], length=length, columns=(), values=values)
            if self._summarize is not None or callable(self._keep):
                row |= self.judge_episode(replace(episode, columns=columns.lay_out(fields, values)), row)
            row |= {name: value for name, value in labels.labels_of(info, "last_").items() if name not in row}
            if row["kept"]:
                episode = replace(episode, columns=columns.lay_out(fields, values, exclude_keys=self._exclude_keys))
                columns.refuse_unfit(episode.columns, values)
            judged.append((row, episode if row["kept"] else None))
        if self._spaces is None:
            self._spaces = _spaces(env)
        kept = next((episode.columns for _, episode in judged if episode is not None), ())
        spaces = {column.name: self._spaces[column.key] for column in kept if column.key in self._spaces}
        self.files.add(judged, spaces=spaces, answer=lambda: answer(returns=returns, lengths=pieces.lengths.tolist()))

    def _episodes(
        self, recording: Recording, pieces: Pieces, group: Group
    ) -> Iterator[tuple[dict[Key, Field], Arrays]]:
        """The fields and values of each, with its task's entries."""
        _, inputs = group.tasks()
        fields = {**recording.schema.fields, NEXT_DONE: recording.schema.unpacked[NEXT_DONE]}
        fields[WORKER_ID] = Field(shape=(), dtype=np.dtype(np.int64), role=Role.INFO)
        for key, values in inputs.items():
            if key in fields or under_next(key) in fields:
                problem = f"the tasks have an entry {format_key(key)}, and so has the episode: rename the tasks'"
                raise final(ValueError(problem))
            fields[key] = Field(shape=values.shape[1:], dtype=values.dtype, role=Role.TASK, also_under_next=True)
        per_step = recording.columns | {NEXT_DONE: recording.done()}
        for place, (first, length) in enumerate(zip(pieces.first_steps.tolist(), pieces.lengths.tolist(), strict=True)):
            steps, own = slice(first, first + length), slice(place, place + 1)
            episode = {key: values[0, steps].copy() for key, values in per_step.items()}
            episode[WORKER_ID] = np.full(length, self._worker)
            for key, values in recording.observations.items():
                episode[key] = np.concatenate([values[0, steps], recording.final_observations[key][own]])
            yield fields, episode | {key: values[own].repeat(length + 1, axis=0) for key, values in inputs.items()}

    def judge_episode(self, episode: Episode, row: Row) -> Row:
        """What `summarize` and `keep` add to its row. `node/call_watch.py` knows this function by its name."""
        added = {} if self._summarize is None else _summary(self._summarize(episode.to_tensordict()), taken=row)
        if callable(self._keep):
            if not isinstance(kept := labels.as_label(given := self._keep(episode.to_tensordict())), int):
                raise final(TypeError(f"keep must return True or False, not {reprlib.repr(given)}"))
            added["kept"] = bool(kept)
        return added


def _summary(given: Any, *, taken: Row) -> Row:
    if not isinstance(given, Mapping):
        raise final(TypeError(f"summarize must return a dict, such as {{'success': True}}, not {reprlib.repr(given)}"))
    for name, value in labels.flattened(given).items():
        if name in taken or labels.is_reserved(name):
            raise final(ValueError(f"summarize gave {name!r}, which the summary has already or reserves: rename it"))
        if value is not None and labels.as_label(value) is None:
            shown = f"of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else reprlib.repr(value)
            raise final(
                TypeError(f"summarize must give one number, flag or text for each name, but {name!r} is {shown}")
            )
    return labels.labels_of(given)


def _spaces(env: ArrayEnv) -> dict[Key, Any]:
    """What an export needs to know of the specs, and cannot tell from the values."""
    spaces: dict[Key, Any] = {}
    for key, spec in {**observation_specs(env.observation_spec), **env.decode.specs}.items():
        if isinstance(spec, DiscreteTensorSpec | OneHotDiscreteTensorSpec):
            of_indices = spec.shape[len(env.batch_size) : -1 if isinstance(spec, OneHotDiscreteTensorSpec) else None]
            spaces[key] = {"n": spec.n, "shape": list(of_indices)}
        elif isinstance(spec, BoundedTensorSpec) and key in env.decode.specs:
            first_env = (0,) * len(env.batch_size)
            spaces[key] = {"low": spec.low[first_env].tolist(), "high": spec.high[first_env].tolist()}
    return spaces
