"""Which of gymnasium and legacy gym makes an env, and what each needs before it can."""

from __future__ import annotations

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

#: The backends that are pinned now, the innermost last.
_stack = ["gymnasium"]


class set_gym_backend(contextlib.ContextDecorator):
    """Make `GymEnv` use legacy gym or gymnasium, as a context manager or a decorator.

    A collector or a batch of envs that is made meanwhile keeps the choice, in other processes too.

    Args:
        backend: "gym" or "gymnasium", or the module itself.

    Example:
        >>> from distcollect import GymEnv, set_gym_backend
        >>> with set_gym_backend("gymnasium"):
        ...     env = GymEnv("CartPole-v1")
        >>> type(env.env).__module__.partition(".")[0]
        'gymnasium'
    """

    def __init__(self, backend: ModuleType | str) -> None:
        self._name = backend.__name__ if isinstance(backend, ModuleType) else backend
        if self._name not in ("gym", "gymnasium"):
            raise ValueError(f"the gym backend must be 'gym' or 'gymnasium', not {backend!r}")

    def __enter__(self) -> None:
        _stack.append(self._name)

    def __exit__(self, *_: object) -> None:
        _stack.pop()


def current_backend() -> str:
    return _stack[-1]


def is_atari(name: str) -> bool:
    """Whether `name` is an id of ale-py. Importing that registers its ids, with gymnasium only."""
    registry = importlib.import_module("gymnasium").registry
    if name not in registry:
        importlib.import_module("ale_py")
    return name in registry and str(registry[name].entry_point).startswith("ale_py")


def require_registered(name: str) -> None:
    """Refuse an id that gymnasium could not make, without making an env."""
    gymnasium = importlib.import_module("gymnasium")
    if ":" in name or is_atari(name) or any(known.startswith(f"{name}-v") for known in gymnasium.registry):
        return
    try:
        gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"unknown env {name!r}: {error}") from None


def make(name: str, kwargs: dict[str, Any]) -> Any:
    library = importlib.import_module(current_backend())
    if current_backend() == "gymnasium":
        return library.make(name, **kwargs)
    if name not in library.envs.registry and is_atari(name):
        spec = sys.modules["gymnasium"].spec(name)
        entry_point = "distcollect.envs.libs.gym.legacy_atari:LegacyAtariEnv"
        library.register(name, entry_point, max_episode_steps=spec.max_episode_steps, kwargs=spec.kwargs)
    # gym's checker uses np.bool8, and its Acrobot np.float_; numpy 2 has neither.
    env = library.make(name, **{"disable_env_checker": True, **kwargs})
    if acrobot := sys.modules.get("gym.envs.classic_control.acrobot"):
        vars(acrobot)["np"] = _NumpyWithFloatAlias()
    return env


class _NumpyWithFloatAlias:
    """numpy, with the one old name that legacy gym's Acrobot needs."""

    float_ = np.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)
