"""What `call_env` does with one member of an env."""

from __future__ import annotations

import copy
import inspect
import reprlib
from typing import Any


def invoke(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of `owner`, or return an attribute as it is."""
    member = getattr(owner, name)
    if not (args or kwargs):
        return member() if inspect.isroutine(member) else member
    if callable(member):
        return member(*args, **kwargs)
    advice = "give the env a method that sets it"
    if hasattr(owner, "set_wrapper_attr"):
        value = reprlib.repr(args[0]) if len(args) == 1 else "value"
        advice = f"to set it, call configure_env('set_wrapper_attr', {name!r}, {value})"
    raise TypeError(f"{name!r} is no method of the env, but an attribute: {advice}")


def own_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the arguments for one env of a batch, such as it would get in a process of its own."""
    try:
        return copy.deepcopy((args, kwargs))
    except (TypeError, RuntimeError):  # a lock, an open file or a queue, which is there to be shared
        return args, kwargs
