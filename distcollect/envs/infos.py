"""The part of an env's `info` that the episode log keeps: its numbers and strings, in nested dicts too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distcollect.data.infos import Info

_PLAIN = (bool, int, float, str)
#: Ends the search in a dict that holds itself.
_DEEPEST = 8


def plain_info(info: Any, depth: int = 0) -> Info:
    """A copy of the numbers and strings of `info`, as Python's own types."""
    plain: Info = {}
    if not (type(info) is dict or isinstance(info, Mapping)) or depth > _DEEPEST:
        return plain
    for name, value in info.items():
        if type(value) not in _PLAIN and (value := _plain_value(value, depth)) is None:
            continue
        if type(name) is str or (name := _plain_value(name, depth)) is not None:
            plain[name] = value
    return plain


def _plain_value(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.item() if value.ndim == 0 else None
    if type(value) in _PLAIN or value is None:
        return value
    if isinstance(value, Mapping):
        return plain_info(value, depth + 1)
    if isinstance(value, str):  # a subclass, such as an enum, may not be importable in the learner
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else None


def plain_infos(info: Any, envs: Sequence[int]) -> list[Info]:
    """`plain_info` for these envs of a vector env, whose `info` has arrays, and "_name" for who has "name"."""
    infos: list[Info] = [{} for _ in envs]
    for name, values in info.items() if isinstance(info, Mapping) else ():
        if isinstance(name, str) and name.startswith("_") and name[1:] in info:
            continue
        has_it = info.get(f"_{name}")
        for env, own, value in zip(envs, infos, _each(values, envs), strict=True):
            if value is not None and (has_it is None or has_it[env]):
                own[name] = value
    return infos


def _each(values: Any, envs: Sequence[int]) -> list[Any]:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf" and len(values) > max(envs):
        return list(map(values.item, envs))
    if isinstance(values, Mapping):
        return plain_infos(values, envs)
    if (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) and len(values) > max(envs):
        return [_plain_value(values[env], 0) for env in envs]
    return [_plain_value(values, 0)] * len(envs)  # a wrapper may add one value for all the envs
