"""Configs: objects that hold only small plain values. A worker that has not made its own yet gets one by a push."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from distcollect.data import plain
from distcollect.policy.entries import Path, entries
from distcollect.policy.parts import NAMESPACES, is_small
from distcollect.shipping.pickling import is_sent_by_name
from distcollect.shipping.script import is_users_own

#: The numbers in an object with one of these may be handles, which mean nothing in another process.
_RELEASES = ("close", "__del__", "__exit__")
_DEEPEST = 4


@dataclass(frozen=True, kw_only=True)
class Instance:
    """Says that an object of this class lies at a path. Its attributes have paths of their own."""

    #: Such as "argparse:Namespace".
    class_name: str
    #: Tells the script's objects apart. It does not travel.
    identity: int = 0

    def made(self, *, like: Any) -> Any:
        """`like` if it has the class, and otherwise an object without attributes."""
        cls = pkgutil.resolve_name(self.class_name)
        return like if type(like) is cls else cls.__new__(cls)


def config_values(thing: Any, *, weight_ids: Collection[int], depth: int = 0) -> dict[Path, Any]:
    """By their paths from `thing`, its `Instance` and then what it holds. Anything but a config gives nothing."""
    cls: type = type(thing)
    if depth > _DEEPEST or callable(thing) or not _may_be_config(cls):
        return {}
    found: dict[Path, Any] = {(): Instance(class_name=f"{cls.__module__}:{cls.__qualname__}", identity=id(thing))}
    for step, value in entries(thing).items():
        if is_small(value) and plain.is_plain(value, weight_ids=weight_ids):
            found[step,] = value
        elif inner := config_values(value, weight_ids=weight_ids, depth=depth + 1):
            found |= {(step, *path): each for path, each in inner.items()}
        else:
            return {}
    return found


@functools.lru_cache(maxsize=4096)
def _may_be_config(cls: type) -> bool:
    if cls in NAMESPACES:
        return True
    is_simple = cls.__new__ is object.__new__ and not any(hasattr(cls, name) for name in _RELEASES)
    return is_simple and all(map(is_users_own, cls.__mro__[:-1] or [cls])) and is_sent_by_name(cls)
