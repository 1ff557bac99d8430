"""Env factories, and what they may return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import EnvBase
from distcollect.envs.gym import GymWrapper
from distcollect.envs.gym_backend import current_backend, set_gym_backend
from distcollect.envs.tensordict_env import TensorDictEnv


class EnvCreator:
    """A factory with its keyword arguments, and the gym backend that was pinned when it was made."""

    def __init__(
        self, create_env_fn: Callable[..., Any], create_env_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if is_env(create_env_fn) or not callable(create_env_fn):
            raise TypeError(
                f"create_env_fn must be a function or class that makes an env, not {create_env_fn!r}: "
                "for example, lambda: GymEnv('CartPole-v1')"
            )
        self.create_env_fn = create_env_fn
        self.create_env_kwargs = {**(create_env_kwargs or {}), **kwargs}
        self._backend = current_backend()

    def __call__(self, **kwargs: Any) -> Any:
        # The default pins nothing, so that a creator made beforehand follows a backend pinned around its use.
        with set_gym_backend(current_backend() if self._backend == "gymnasium" else self._backend):
            return self.create_env_fn(**{**self.create_env_kwargs, **kwargs})


def is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def as_array_env(env: Any) -> ArrayEnv:
    """Whatever a factory returned, behind the one interface."""
    if isinstance(env, ArrayEnv):
        methods = ("_step", "_reset", "step", "reset")
        overridden = any(getattr(type(env), name) is not getattr(ArrayEnv, name) for name in methods)
        return TensorDictEnv(env) if overridden else env
    if isinstance(env, EnvBase) or (is_env(env) and hasattr(type(env), "rollout")):
        return TensorDictEnv(env)
    if is_env(env) and hasattr(env, "action_space"):
        return GymWrapper(env)
    raise TypeError(f"an env factory must return a distcollect, gym, gymnasium or TorchRL env, not {env!r}")


def one_each(name: str, value: Any, count: int) -> list[Any]:
    """An argument that is given once for all, or as a list."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but needs {count}, or a single one for all")
    return list(value)
