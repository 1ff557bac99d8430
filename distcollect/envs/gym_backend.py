"""Which of gymnasium and legacy gym makes an env, and what each needs before it can."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

_pinned = ["gymnasium"]


class set_gym_backend(contextlib.ContextDecorator):
    """Make `GymEnv` use `gym` or `gymnasium` (the module or its name), as a context manager or a decorator."""

    def __init__(self, backend: ModuleType | str) -> None:
        self._name = backend.__name__ if isinstance(backend, ModuleType) else backend
        if self._name not in ("gym", "gymnasium"):
            raise ValueError(f"the gym backend must be 'gym' or 'gymnasium', not {backend!r}")

    def __enter__(self) -> None:
        _pinned.append(self._name)

    def __exit__(self, *_: object) -> None:
        _pinned.pop()


def current_backend() -> str:
    return _pinned[-1]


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
        entry_point = "distcollect.envs.legacy_atari:LegacyAtariEnv"
        library.register(name, entry_point, max_episode_steps=spec.max_episode_steps, kwargs=spec.kwargs)
    # gym's checker uses np.bool8, and its Acrobot np.float_; numpy 2 has neither.
    env = library.make(name, **{"disable_env_checker": True, **kwargs})
    if acrobot := sys.modules.get("gym.envs.classic_control.acrobot"):
        vars(acrobot)["np"] = _NumpyWithFloatAlias()
    return env


class _NumpyWithFloatAlias:
    float_ = np.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


Registrations = dict[tuple[str, str], bytes]


def export_registrations() -> Registrations:
    """The env ids that are registered in this process."""
    found = {}
    for library in {"gym", "gymnasium"} & sys.modules.keys():
        for name, spec in list(sys.modules[library].envs.registry.items()):
            # Stock entry points go too: the user may have registered a variant of one.
            if not str(spec.entry_point).startswith("ale_py"):
                with contextlib.suppress(pickle.PicklingError, TypeError):  # an error only if it is asked for
                    found[library, name] = cloudpickle.dumps(spec)
    return found


def import_registrations(registrations: Registrations) -> None:
    for (library, name), spec in registrations.items():
        with contextlib.suppress(ImportError):  # a package that only the learner has
            importlib.import_module(library).envs.registry[name] = pickle.loads(spec)
