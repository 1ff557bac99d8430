"""Checks of public arguments. Each error names the argument and a value that would work."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from tensordict.nn import InteractionType


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int, off: str = "") -> int:
    """A whole number, however it is typed: 1e6 and numpy's integers count."""
    whole = _is_number(value) and abs(value) < math.inf and value % 1 == 0
    if not whole or value < least:
        error = ValueError if isinstance(value, numbers.Real) else TypeError
        raise error(f"{name} must be an integer of at least {least}{off}, not {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, least: int) -> int | None:
    return None if value is None or value == -1 else integer(name, value, least, ", or -1 for none")


def seconds(name: str, value: Any) -> float:
    if not (_is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number of seconds, such as 30, not {value!r}")
    return float(min(value, 1e6))


def timeout(value: Any) -> float:
    """How long a call may wait. It is infinite for None, and for more years than a lock can be told to wait."""
    if value is not None and not (_is_number(value) and value >= 0):
        raise ValueError(f"timeout must be a number of seconds, such as 60, or None, not {value!r}")
    return math.inf if value is None or value > 1e9 else float(value)


def flag(name: str, value: Any) -> bool:
    """True or False. 0, 1, None and numpy's booleans count, but no text does: "false" would be true."""
    if value is not None and (isinstance(value, str) or np.ndim(value) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def optional_mapping(name: str, value: Any) -> Mapping[str, Any] | None:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must be a dict of keyword arguments, or None, not {value!r}")
    return value


def optional_mappings(name: str, value: Any) -> Any:
    """A dict of keyword arguments, or a list of such dicts."""
    for each in value if isinstance(value, list | tuple) else [value]:
        optional_mapping(name, each)
    return value


def optional_text(name: str, value: Any) -> str | None:
    """One line of text, without the spaces around it. Empty text counts as None."""
    if value is not None and not (isinstance(value, str) and value.strip().isprintable()):
        raise TypeError(f"{name} must be one line of text, or None, not {value!r}")
    return (value and value.strip()) or None


def folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, such as 'logs', not {value!r}")
    return Path(value)


def optional_callable(name: str, value: Any) -> Any:
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise TypeError(f"{name} must be None or a callable on TensorDicts, such as a module, not {value!r}")
    return value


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


def host(name: str, value: Any) -> str | None:
    if (text := optional_text(name, value)) and ":" in text:
        raise ValueError(f"{name}={value!r} must be a host name or an IPv4 address alone: a port goes in tcp_port")
    return text


def process_group(name: str, value: Any) -> Any:
    if isinstance(value, int) and value == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"this process is not a rank of {name}: only that group's own ranks may use it")
    if value is not None and not isinstance(value, dist.ProcessGroup):
        raise TypeError(f"{name} must be a process group, such as torch.distributed.group.WORLD, not {value!r}")
    return value
