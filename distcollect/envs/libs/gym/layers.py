"""An env's layers, which are its wrappers and the env inside them, and how those with a `seed` method are seeded."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from distcollect.util.seeding import PrivateGenerators


def own_attribute(layer: Any, name: str) -> Any:
    """An attribute of this very layer, or None.

    It is not looked up in `vars(layer)`. That call makes Python give up its quick way to an object's attributes for
    good, which costs CartPole over a tenth of its speed.
    """
    try:
        return object.__getattribute__(layer, name)  # a wrapper's own `__getattr__` would go on to the env inside
    except AttributeError:
        return None


def layers(env: Any) -> list[Any]:
    """The outermost comes first."""
    found = [env]
    while (inner := own_attribute(found[-1], "env")) is not None and not any(inner is each for each in found):
        found.append(inner)
    return found


def holder_of(env: Any, name: str) -> Any:
    """The outermost layer that has this attribute, or else the innermost."""
    while not hasattr(env, name) and hasattr(env, "env"):
        env = env.env
    return env


def _classes(env: Any) -> set[tuple[str, str]]:
    """The library and the name of each of its classes."""
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}


def inner_envs(core: Any) -> list[Any]:
    """The envs of a `SyncVectorEnv`. Anything else has none."""
    return list(core.envs) if _classes(core) & {("gym", "SyncVectorEnv"), ("gymnasium", "SyncVectorEnv")} else []


def has_remote_envs(core: Any) -> bool:
    """Whether this is gymnasium's `AsyncVectorEnv`. Legacy gym's cannot be asked what its envs have."""
    return ("gymnasium", "AsyncVectorEnv") in _classes(core)


def remote_envs_have(core: Any, name: str) -> bool:
    """Whether `has_remote_envs`, and all of them have this attribute. Asking for one that they lack would end them."""
    return has_remote_envs(core) and all(core.call("has_wrapper_attr", name))


def check_wrappers(env: Any, *, vector: bool) -> None:
    """Refuse the wrappers that would make final observations wrong, or hide them."""
    for layer in layers(env):
        if layer is getattr(layer, "unwrapped", layer):
            return
        classes = _classes(layer)
        inside = {("gym", "ObservationWrapper"), ("gym", "NormalizeObservation")} if vector else set()
        if classes & {("gym", "AutoResetWrapper"), *inside}:
            advice = (
                "wrap each env inside the vector env instead" if vector else "leave it out, as collectors reset envs"
            )
            raise ValueError(f"legacy gym's {type(layer).__name__} would give wrong final observations: {advice}")
        if ("gymnasium", "DictInfoToList") in classes:
            raise ValueError("DictInfoToList hides a vector env's final observations: leave it out")


def call_seed_methods(env: Any, seed: int) -> None:
    """Call that of each layer that has one, the outermost last. Do this just before `reset(seed=seed)`."""
    core = getattr(env, "unwrapped", env)  # what it holds in turn is its own to seed
    for layer in [core, *reversed(list(itertools.takewhile(lambda layer: layer is not core, layers(env))))]:
        if not callable(method := own_attribute(layer, "seed")):
            continue
        try:
            # Many also seed the global generators. Those have their seed, and the policy samples from them.
            with PrivateGenerators(torch.device("cpu")):
                method(seed)
        except NotImplementedError:
            pass
        except Exception as error:  # it may be left over, in an env whose `reset` takes the seed
            warnings.warn(
                f"{type(layer).__name__}.seed() raised {error!r}, so only reset(seed=) seeds this env", stacklevel=1
            )


def call_seed_methods_inside(core: Any, seeds: Sequence[int]) -> None:
    """The same for each env of a `SyncVectorEnv` or an `AsyncVectorEnv`."""
    for env, seed in zip(inner_envs(core), seeds, strict=False):
        call_seed_methods(env, seed)
    if remote_envs_have(core, "seed"):
        core.call("seed", _OneEach(seeds))


class _OneEach:
    """Becomes the next of some numbers each time that it is pickled, since `call` has one argument for all envs."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = iter(numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (next(self._numbers),)
