"""Checks of public arguments. Each error names the argument and a value that would work."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from tensordict.nn import InteractionType


def integer(name: str, value: Any, least: int, off: str = "") -> int:
    """A whole number, however it is typed: 1e6 and numpy's integers count."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value) and value % 1 == 0
    if not whole or value < least:
        error = ValueError if isinstance(value, numbers.Real) else TypeError
        raise error(f"{name} must be an integer of at least {least}{off}, not {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, least: int) -> int | None:
    return None if value is None or value == -1 else integer(name, value, least, ", or -1 for none")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a positive number of seconds, such as 30, not {value!r}")
    return min(float(value), 1e6)


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def port(name: str, value: Any) -> int:
    if value is None:
        return 0
    if not str(value).strip().isdecimal() or int(value) > 65535:
        raise ValueError(f"{name} must be a port number, such as 29500, or None for any free port, not {value!r}")
    return int(value)


def exploration(value: Any) -> InteractionType:
    name = "random" if value is None else str(getattr(value, "name", value)).lower()
    return InteractionType[choice("exploration_type", name, [kind.name.lower() for kind in InteractionType]).upper()]


def shares_evenly(frames_per_batch: int, envs: int) -> None:
    if frames_per_batch % envs:
        below = frames_per_batch // envs * envs
        nearest = " or ".join(str(value) for value in (below, below + envs) if value)
        raise ValueError(f"frames_per_batch={frames_per_batch} cannot be shared evenly by {envs} envs: use {nearest}")
