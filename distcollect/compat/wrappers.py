"""The wrappers that `gymnasium.make` adds."""

from __future__ import annotations

from types import MethodType
from typing import Any

_STOCK = "gymnasium.wrappers.common"


def past_idle_wrappers(env: Any) -> tuple[Any, Any]:
    """The layer whose `step` does the work, and gymnasium's `TimeLimit` above it, if any, whose count the caller keeps.

    The other wrappers that `gymnasium.make` adds only pass a step on, once they have seen the first ones. Together they
    take a twentieth of CartPole's time. A wrapper that is not known to be idle is the one that is returned.
    """
    limit = None
    if _is_stock(env, "TimeLimit") and hasattr(env, "_elapsed_steps") and hasattr(env, "_max_episode_steps"):
        limit, env = env, env.env
    if _is_stock(env, "OrderEnforcing") and env.has_reset:
        env = env.env
    if _is_stock(env, "PassiveEnvChecker") and env.checked_step and getattr(env, "checked_data_reuse", True):
        env = env.env
    return env, limit


def _is_stock(layer: Any, name: str) -> bool:
    """Whether this is gymnasium's own wrapper of that name, with its own `step`."""
    if type(layer).__name__ != name or type(layer).__module__ != _STOCK:
        return False
    step: Any = layer.step
    return isinstance(step, MethodType) and step.__self__ is layer and step.__func__.__globals__["__name__"] == _STOCK
