"""Finds the attributes of the objects that a module makes on import, as by `cfg = Config(level=1)`."""

from __future__ import annotations

import argparse
import enum
import pathlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from distcollect.shipping.source_names import NO_LITERAL, ClassPath, SourceNames, literal_keywords

_DATA = (type(None), int, float, str, bytes, enum.Enum, pathlib.PurePath, np.generic, np.ndarray)
_DEEPEST = 4


@dataclass(frozen=True, kw_only=True)
class Attribute:
    """One that holds data. A model or an open log that the script hangs on such an object is not sent."""

    #: The way from the module to `owner`.
    path: ClassPath
    owner: Any
    name: str
    #: What an import gives it. That is unknown if it is computed, or if the object's own code changes it.
    literal: Any


def attributes_of_objects(
    variables: Mapping[str, Any], names: SourceNames, *, own: Mapping[str, SourceNames]
) -> Iterator[Attribute]:
    """Those of the module with these variables and names. `own` has the names of each of the user's modules."""

    def walk(owner: Any, path: ClassPath, given: Mapping[str, Any] | None) -> Iterator[Attribute]:
        """`given` has the keywords that `owner` was made with, and is None if they are not known."""
        cls = type(owner)
        classes = [(own[base.__module__], base) for base in cls.__mro__ if base.__module__ in own]
        is_settings = cls in (SimpleNamespace, argparse.Namespace) or (
            classes and not issubclass(cls, type | enum.Enum)
        )
        if not is_settings or not cls.__dictoffset__ or len(path) > _DEEPEST:
            return
        literals: dict[str, Any] = {}
        for source, base in reversed(classes):
            literals |= source.literals.get(tuple(base.__qualname__.split(".")), {})
        literals = {} if given is None else {**literals, **given}
        for name, value in list(vars(owner).items()):
            if not _is_data(value):
                yield from walk(value, (*path, name), None if given is None or name in given else {})
                continue
            is_state = any(change.owner.rpartition(".")[2] == path[-1] for change in names.changes(name)) or any(
                change.owner == "self" and change.classes[-1:] == (base.__name__,)
                for source, base in classes
                for change in source.changes(name)
            )
            literal = NO_LITERAL if is_state else literals.get(name, NO_LITERAL)
            yield Attribute(path=path, owner=owner, name=name, literal=literal)

    for name, call in names.calls.items():
        keywords = [keyword.arg for keyword in call.keywords]
        given = dict.fromkeys(map(str, keywords), NO_LITERAL) | literal_keywords(call)
        yield from walk(variables.get(name), (name,), None if call.args or None in keywords else given)


def _is_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, list, tuple, set, frozenset):
        items = (*value, *value.values()) if type(value) is dict else value
        return depth < _DEEPEST and all(_is_data(item, depth + 1) for item in items)
    return issubclass(type(value), _DATA)
