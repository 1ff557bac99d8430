"""Names the forward hooks of a policy's modules, which run in workers although a script rarely thinks of them."""

from __future__ import annotations

import collections
import inspect
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from distcollect.compat.modules import forward_hooks
from distcollect.policy.bytecode import returns_something
from distcollect.policy.networks import Networks, modules_of


def hooks_of(networks: Networks) -> Iterator[tuple[str, Any]]:
    """Each hook, after the words that name it."""
    for name, module in modules_of(networks).items():
        for hook in forward_hooks(module):
            own_name = getattr(hook, "__qualname__", type(hook).__qualname__)
            yield f"the forward hook {own_name} of {repr(name) if name else 'the policy'}", hook


def hook_that_raised(error: BaseException, networks: Networks) -> str | None:
    running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    return next((name for name, hook in hooks_of(networks) if _code_of(hook) in running), None)


def acting_hooks(networks: Networks) -> collections.Counter[str]:
    """The hooks that may return another input or output for their module, by the words that name them."""
    codes = ((name, _code_of(hook)) for name, hook in hooks_of(networks))
    return collections.Counter(name for name, code in codes if code is None or returns_something(code))


def _code_of(hook: Any) -> CodeType | None:
    function = getattr(hook, "func", hook)  # that of a partial
    function = function if inspect.isroutine(function) else type(function).__call__
    return getattr(inspect.unwrap(function), "__code__", None)
