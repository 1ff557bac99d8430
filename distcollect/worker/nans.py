"""Looks for NaN in what an env returned, once for each recording."""

from __future__ import annotations

import numpy as np

from distcollect.data.arrays import Key, format_key
from distcollect.data.group import Group
from distcollect.data.keys import under_next
from distcollect.data.recording import Recording
from distcollect.data.schema import Role

_CHECKED = (Role.OBSERVATION, Role.REWARD)


def describe_nan(recording: Recording, *, worker: int, group: Group | None) -> str | None:
    """The warning about the first NaN among the observations and rewards, or None if there is none."""
    for key, field in recording.schema.fields.items():
        if field.dtype.kind != "f" or field.role not in _CHECKED:
            continue
        if field.also_under_next:
            parts = [recording.observations[key], recording.last_observations[key], recording.final_observations[key]]
        else:
            parts = [recording.columns[key]]
        for part in parts:
            if part.size and (least := part.min()) != least:  # one pass, which makes no array
                return _describe(recording, key, worker=worker, group=group)
    return None


def _describe(recording: Recording, key: Key, *, worker: int, group: Group | None) -> str:
    if key in recording.columns:
        arrays = {key: recording.columns[key]}
    else:
        arrays = {key: recording.observations[key], under_next(key): recording.next_observations(key)}
    key, places = next((key, places) for key, each in arrays.items() if len(places := np.argwhere(np.isnan(each))))
    env, step = places[0, :2].tolist()
    task = ""
    if group is not None:  # its one row holds the episodes of its envs end to end
        env = int(recording.done()[0, :step].sum())
        task = f", on task {group.first_task + env},"
    return (
        f"env {env} of worker {worker}{task} returned NaN in {format_key(key)}. Its frames are delivered as they are, "
        "and this is said only once"
    )
