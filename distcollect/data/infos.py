"""The infos of episodes' last steps. They become dicts only if somebody asks, since most are never read."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

Info = dict[Any, Any]
#: Infos in the pieces in which an env gave them.
Infos = list[Iterable[Info]]


class InfoTable:
    """The infos of `count` envs, which all have the same entries. Each is a list of their values, or a table."""

    def __init__(self, count: int, entries: dict[str, Iterable[Any]]) -> None:
        self._count, self._entries = count, entries

    def __iter__(self) -> Iterator[Info]:
        rows = zip(*self._entries.values(), strict=True) if self._entries else [()] * self._count
        return (dict(zip(self._entries, row, strict=True)) for row in rows)


def each_info(infos: Infos) -> Iterator[Info]:
    return itertools.chain.from_iterable(infos)


def pickled_infos(infos: Infos) -> bytes:
    """It is empty if there is nothing to tell."""
    return pickle.dumps(infos) if any(each_info(infos)) else b""


def unpickled_infos(pickled: bytes) -> Iterator[Info]:
    return each_info(pickle.loads(pickled))
