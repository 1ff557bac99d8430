"""What `call_env` does with one member of an env."""

from __future__ import annotations

import copy
import inspect
from typing import Any


def invoke(member: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method, or return an attribute as it is."""
    return member(*args, **kwargs) if args or kwargs or inspect.isroutine(member) else member


def own_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the arguments for one env of a batch, such as it would get in a process of its own."""
    try:
        return copy.deepcopy((args, kwargs))
    except (TypeError, RuntimeError):  # a lock, an open file or a queue, which is there to be shared
        return args, kwargs
