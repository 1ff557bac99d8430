"""`exclude_keys`: what is left out of batches, and how much of that a worker need not even send."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import warnings
from collections.abc import Collection

from distcollect.data.arrays import Key, format_key
from distcollect.data.keys import FLAGS, under_next
from distcollect.data.recording import Recording
from distcollect.data.schema import Field, Role, Schema


def is_excluded(key: Key, exclude_keys: Collection[Key]) -> bool:
    """Whether `key` is among them, or lies in a group that is. A group's flags stay."""
    return any(key[: len(each)] == each for each in exclude_keys) and key[-1:] not in FLAGS


def hides_both_copies(exclude_keys: Collection[Key]) -> bool:
    """Whether some entry is left out both at the root and under "next"."""
    return any(is_excluded(key[1:] if key[0] == "next" else under_next(key), exclude_keys) for key in exclude_keys)


class Exclusion:
    """Takes the excluded entries out of a worker's recordings. The learner drops the few that it needs itself."""

    def __init__(self, keys: Collection[Key]) -> None:
        self._keys = self._unchecked = keys
        #: The latest recording's schema, and what is left of it.
        self._whole: Schema | None = None
        self._kept = Schema()

    def apply(self, recording: Recording) -> Recording:
        """`recording` without them."""
        if not self._keys:
            return recording
        if recording.schema is not self._whole:
            self._whole, self._kept = recording.schema, self._what_is_left(recording.schema)
        columns, palettes = dict(recording.columns), dict(recording.palettes)
        for key in recording.observations:
            if under_next(key) in self._kept.fields:
                columns[under_next(key)] = recording.next_observations(key)
                if key in palettes:
                    palettes[under_next(key)] = palettes[key]
        return dataclasses.replace(recording, columns=columns, palettes=palettes).with_schema(self._kept)

    def _what_is_left(self, schema: Schema) -> Schema:
        fields: dict[Key, Field] = {}
        for key, field in schema.fields.items():
            copies = [key, under_next(key)] if field.also_under_next else [key]
            kept = [each for each in copies if not is_excluded(each, self._keys)]
            # The episode log needs the rewards, and an info entry's two copies are widened together.
            if kept == copies or field.role is Role.REWARD or (kept and field.role is Role.INFO):
                fields[key] = field
            elif kept:
                fields[kept[0]] = dataclasses.replace(field, also_under_next=False)
        return Schema(fields)

    def warn_of_unknown_keys(self, schema: Schema, *, task_keys: Collection[Key]) -> None:
        """Only the first call does. `task_keys` are the entries that are added to a recording later."""
        if not self._unchecked:
            return
        keys, self._unchecked, known = self._unchecked, (), [*schema.unpacked, *task_keys, *map(under_next, task_keys)]
        for key in keys:
            if not any(is_excluded(each, [key]) for each in known):
                advice = f": did you mean {meant}?" if (meant := self._what_was_meant(key, known)) else ""
                warnings.warn(f"exclude_keys has {format_key(key)}, which the first batch lacks{advice}", stacklevel=1)

    def _what_was_meant(self, key: Key, known: list[Key]) -> str | None:
        if (joined := tuple(itertools.chain(*self._keys))) in known:  # one nested key was taken for a list of keys
            return f"[{format_key(joined)}]"
        if key[1:] in known:
            return format_key(key[1:])
        allowed = [format_key(each) for each in known if each[-1:] not in FLAGS]
        return next(iter(difflib.get_close_matches(format_key(key), allowed, n=1, cutoff=0.8)), None)
