"""What a value holds, for checksums. Unlike its pickle, that is alike in every process."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import zlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData

from distcollect.data.arrays import to_array


def checksum(value: Any, earlier: int = 0) -> int:
    """The checksum of `value`, after the values whose checksum is `earlier`. Checkpoints hold these."""
    return _crc(_contents(value, _object_contents), earlier)


def digest(task: Any) -> str:
    """A longer checksum, which data sets hold. A number or a text counts as such, whichever library's it is."""
    contents = _contents(_with_own_scalars(task), _object_contents)
    return hashlib.sha256(repr(contents).encode(errors="replace")).hexdigest()[:16]


def _with_own_scalars(value: Any) -> Any:
    if isinstance(value, NonTensorData):
        return _with_own_scalars(value.data)
    if isinstance(value, Mapping):
        return {name: _with_own_scalars(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_own_scalars(each) for each in value]
    return value.item() if isinstance(value, np.generic | np.ndarray | torch.Tensor) and not value.ndim else value


def checksum_of_format_2(value: Any) -> int:
    """As checkpoints of that format hold it. It sees only numbers and text."""
    return _crc(_contents(value, lambda value: None), 0)


def _crc(contents: Any, earlier: int) -> int:
    return zlib.crc32(repr(contents).encode(errors="replace"), earlier)


def _contents(value: Any, of_object: Callable[[Any], Any]) -> Any:
    if type(value) in (bool, int, float, str):
        return value
    if isinstance(value, NonTensorData):
        return _contents(value.data, of_object)
    if isinstance(value, Mapping):
        return sorted(repr(_contents(item, of_object)) for item in value.items())
    if isinstance(value, list | tuple):
        return [_contents(each, of_object) for each in value]
    if isinstance(value, torch.Tensor):
        value = to_array(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    return of_object(value)


def _object_contents(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """None for an object that is not known to be a plain value. It may hold an address, a time or a cache."""
    if isinstance(value, PurePath | enum.Enum | bytes | range):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(map(checksum, value))
    if isinstance(value, np.ndarray):
        return checksum(value.tolist())
    if dataclasses.is_dataclass(value) and id(value) not in outer:  # it may refer to one that holds it
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare]
        return _contents(fields, lambda inner: _object_contents(inner, (*outer, id(value))))
    return None
