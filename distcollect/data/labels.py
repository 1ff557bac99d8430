"""Turns nested values into the flat ones of a summary's row."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData

_DEEPEST = 8


def as_label(value: Any) -> bool | int | float | str | None:
    """None unless it is one flag, number or text."""
    if isinstance(value, NonTensorData):
        return as_label(value.data)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.item() if value.reshape(-1).shape[0] == 1 else None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | PurePath):
        return str(value).encode(errors="backslashreplace").decode()  # a file's name may be no UTF-8
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value) if -(2**63) <= value < 2**63 else str(value)
    return float(value) if isinstance(value, float) else None


def flattened(entries: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """The leaves, with their keys joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in entries.items():
        name = prefix + ".".join(map(str, key if isinstance(key, tuple) else [key]))
        if isinstance(value, Mapping) and depth < _DEEPEST:
            flat |= flattened(value, f"{name}.", depth + 1)
        else:
            flat[name.encode(errors="backslashreplace").decode()] = value
    return flat


def labels_of(entries: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Those leaves that are labels."""
    return {name: label for name, value in flattened(entries, prefix).items() if (label := as_label(value)) is not None}


def is_reserved(name: str) -> bool:
    """Whether the summary has, or may get, a column of its own with this name."""
    return name in ("task_id", "return", "length", "end", "kept") or name.startswith("_")
