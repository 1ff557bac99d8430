"""Records chosen entries of a gym `info` dict beside the observation."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from distcollect.data.arrays import Key, format_key
from distcollect.loop.tape import Tape

#: Entries of `info`, or a mapping from names in the batch to entries. A tuple is the path to a nested entry.
InfoKeys = str | Iterable[str | Key] | Mapping[Any, str | Key]

_RESERVED = {"action", "reward", "done", "terminated", "truncated", "next", "collector"}
_ABSENT: Any = object()
#: How many steps an entry may take to appear, in an env whose first episode does not end.
_PATIENCE = 10_000


class InfoRecorder:
    """Writes the entries that `info_keys` names to a tape, and warns of those that never come."""

    def __init__(self, info_keys: InfoKeys, *, observations: Iterable[str]) -> None:
        #: The path into `info`, by the key in the batch.
        self._paths = _parse(info_keys)
        _check_names(self._paths, taken={*observations, *_RESERVED})
        #: The top-level entries of `info` that are read.
        self.names = list(dict.fromkeys(path[0] for path in self._paths.values()))
        self._unseen = set(self._paths.values())
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._paths)

    def put_reset(self, tape: Tape, row: int, t: int, info: Mapping[str, Any]) -> None:
        """Record the info of a reset. An entry that it lacks may yet prove to be a number on the first step."""
        for key, path in self._paths.items():
            if (value := self._read(info, path)) is not None or key in tape.obs:
                tape.put_info(key, row, t, value)

    def put_step(self, tape: Tape, row: int, t: int, info: Mapping[str, Any]) -> None:
        """Record the info of the step that led to observation `t`."""
        for key, path in self._paths.items():
            tape.put_info(key, row, t, self._read(info, path))

    def check_spelling(self, info: Mapping[str, Any], *, ended: bool) -> None:
        """Call this after each step. Many entries come only with an episode's end, so the warning waits for one.

        It comes at once if the first step has an entry with nearly the same name.
        """
        if not self._unseen:
            return
        self._steps += 1
        is_due = ended or self._steps >= _PATIENCE
        for path in sorted(self._unseen) if is_due or self._steps == 1 else ():
            similar = _similar(info, path)
            if is_due or similar:
                self._unseen.remove(path)
                question = f" Did you mean {format_key(similar)}?" if similar else ""
                warnings.warn(
                    f"info_keys names {format_key(path)}, which the env's info has not held so far, "
                    f"so it is recorded as None.{question}",
                    stacklevel=1,
                )

    def _read(self, info: Any, path: Key) -> Any:
        for name in path:
            if not hasattr(info, "get") or (info := info.get(name, _ABSENT)) is _ABSENT:
                return None
        if self._unseen:
            self._unseen.discard(path)
        return info


def _parse(info_keys: InfoKeys) -> dict[Key, Key]:
    entries = [info_keys] if isinstance(info_keys, str) else info_keys
    pairs = entries.items() if isinstance(entries, Mapping) else [(entry, entry) for entry in entries]
    return {_as_path(name): _as_path(entry) for name, entry in pairs}


def _as_path(entry: Any) -> Key:
    path = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if not path or not all(isinstance(name, str) for name in path):
        raise TypeError(f"info_keys must hold strings, or tuples of strings for nested entries, not {entry!r}")
    return path


def _check_names(paths: Mapping[Key, Key], *, taken: set[str]) -> None:
    for key, path in paths.items():
        holds_another = any(other != key and other[: len(key)] == key for other in paths)
        if key[0] in taken or holds_another:
            raise ValueError(
                f"info_keys has {format_key(key)}, which batches use for something else: give the entry another name, "
                f"as in info_keys={{'info_{'_'.join(path)}': {format_key(path)}}}"
            )


def _similar(info: Any, path: Key) -> Key | None:
    """The path of an entry that `info` has, and whose names are nearly those of `path`."""
    found = []
    for name in path:
        names = [each for each in info if isinstance(each, str)] if isinstance(info, Mapping) else []
        if not (matches := difflib.get_close_matches(name, names, n=1, cutoff=0.85)):
            return None
        found.append(matches[0])
        info = info[matches[0]]
    return None if tuple(found) == path else tuple(found)


def row_info(info: Mapping[str, Any], names: Iterable[str], row: int) -> dict[str, Any]:
    """One env's share of a vector env's `info`, where "_name" says which envs have "name"."""
    found = {}
    for name in names:
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in info
        if name in info and not is_mask and (f"_{name}" not in info or info[f"_{name}"][row]):
            values = info[name]
            if isinstance(values, dict):
                found[name] = row_info(values, values, row)
            else:  # a wrapper may add one value for all the envs
                is_per_env = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
                found[name] = values[row] if is_per_env else values
    return found
