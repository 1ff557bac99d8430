"""The libraries whose own env objects a factory may return, and the class that wraps each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.libs.gym.wrapper import GymWrapper
from distcollect.envs.libs.pettingzoo.wrapper import PettingZooWrapper, is_pettingzoo_env
from distcollect.envs.tensordict_adapter import TensorDictAdapter


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """One row of the table."""

    #: The libraries' names, for error messages.
    libraries: tuple[str, ...]
    #: Whether an object with `step` and `reset` is one of their envs. It must not import them.
    accepts: Callable[[Any], bool]
    wrap: Callable[[Any], ArrayEnv]


#: The first row that accepts an env wraps it.
ADAPTERS = [
    Adapter(
        libraries=("distcollect", "TorchRL"), accepts=lambda env: hasattr(type(env), "rollout"), wrap=TensorDictAdapter
    ),
    Adapter(libraries=("PettingZoo",), accepts=is_pettingzoo_env, wrap=PettingZooWrapper),
    Adapter(libraries=("gym", "gymnasium"), accepts=lambda env: hasattr(env, "action_space"), wrap=GymWrapper),
]
