"""Seeds envs through the `seed` method of gym's older API, which some envs still need: they ignore `reset(seed=)`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from distcollect.envs.libs.gym.layers import inner_envs, layers, own_attribute, remote_envs_have
from distcollect.util.seeding import PrivateGenerators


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
