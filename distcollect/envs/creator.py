"""Env factories, and what they may return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import EnvBase
from distcollect.envs.libs.gym.backend import current_backend, set_gym_backend
from distcollect.envs.libs.table import ADAPTERS


class EnvCreator:
    """A factory with its keyword arguments, and the gym backend that was pinned when it was made.

    Args:
        create_env_fn: A function or class that makes an env.
        create_env_kwargs: Keyword arguments for it.
        **kwargs: More keyword arguments for it.

    Example:
        >>> from distcollect import EnvCreator, GymEnv
        >>> make_env = EnvCreator(GymEnv, name="CartPole-v1")
        >>> make_env().action_spec.shape
        torch.Size([2])
    """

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

    def __call__(self, /, **kwargs: Any) -> Any:
        """Make an env.

        Args:
            **kwargs: Keyword arguments that are added to the stored ones, or override them.
        """
        # The default pins nothing, so that a creator made beforehand follows a backend pinned around its use.
        with set_gym_backend(current_backend() if self._backend == "gymnasium" else self._backend):
            return self.create_env_fn(**{**self.create_env_kwargs, **kwargs})


def is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def as_array_env(env: Any) -> ArrayEnv:
    """Whatever a factory returned, behind the one interface."""
    if isinstance(env, EnvBase):
        return env._as_array_env()
    if is_env(env):
        for adapter in ADAPTERS:
            if adapter.accepts(env):
                return adapter.wrap(env)
    *others, last = (name for adapter in ADAPTERS for name in adapter.libraries)
    raise TypeError(f"an env factory must return a {', '.join(others)} or {last} env, not {env!r}")


def one_each(name: str, value: Any, count: int) -> list[Any]:
    """An argument that is given once for all, or as a list."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but needs {count}, or a single one for all")
    return list(value)
