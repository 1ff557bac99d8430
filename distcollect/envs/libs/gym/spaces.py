"""Gym and gymnasium spaces as specs, and their values as flat entries.

Spaces are recognised by class name, so that one code serves both libraries and imports neither.

Gymnasium's Sync and Async vector envs split a batch of actions by zipping the parts of `action_space`, which fails for
an empty Dict or Tuple. They simply iterate over a Box's value, so a Box stands in for each, with a list of empty ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distcollect.data.arrays import Key, torch_dtype
from distcollect.data.specs import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    NonTensorSpec,
    OneHotDiscreteTensorSpec,
    TensorSpec,
)

Path = tuple[Any, ...]
_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_LIMITS = ("low", "high", "n", "nvec", "start")


def kind(space: Any) -> str:
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in _KINDS), "other")


def _leaves(space: Any, path: Path = ()) -> dict[Path, Any]:
    if kind(space) not in ("Dict", "Tuple"):
        return {path: space}
    children = space.spaces.items() if kind(space) == "Dict" else enumerate(space.spaces)
    return {below: leaf for name, child in children for below, leaf in _leaves(child, (*path, name)).items()}


def _spec(space: Any, *, action: bool, one_hot: bool = False) -> TensorSpec:
    name = kind(space)
    if name == "other":
        return NonTensorSpec(sample=space.sample)
    dtype = torch_dtype(space.dtype)
    start = getattr(space, "start", 0)
    if name == "Box":
        return BoundedTensorSpec(space.low.copy(), space.high.copy(), space.shape, dtype=dtype)
    if name == "MultiBinary":
        return BinaryDiscreteTensorSpec(space.shape[-1], space.shape, dtype=dtype)
    if not action and np.any(start):  # observations keep their values, while actions count from 0
        count = space.n if name == "Discrete" else space.nvec
        return BoundedTensorSpec(np.array(start), np.array(start + count - 1), space.shape, dtype=dtype)
    if name == "MultiDiscrete":
        return MultiDiscreteTensorSpec(space.nvec.copy(), dtype=dtype)
    return OneHotDiscreteTensorSpec(space.n) if one_hot else DiscreteTensorSpec(space.n)


def form(observation_space: Any, action_space: Any) -> list[Any]:
    """All in these spaces that decides how steps are stored, and how actions are drawn."""
    found: list[Any] = []
    for space, names in ((observation_space, ("shape", "dtype")), (action_space, ("shape", "dtype", *_LIMITS))):
        for path, leaf in _leaves(space).items():
            values: list[Any] = [] if kind(leaf) == "other" else [getattr(leaf, name, None) for name in names]
            found.append((path, kind(leaf), [each.tolist() if hasattr(each, "tolist") else each for each in values]))
    return found


class Observations:
    """The spec of an observation space, and where each entry lies in an observation."""

    def __init__(self, space: Any) -> None:
        image = kind(space) == "Box" and space.dtype == np.uint8 and len(space.shape) == 3 and space.shape[2] == 3
        prefix = () if kind(space) == "Dict" else ("pixels" if image else "observation",)
        leaves = _leaves(space)
        self.paths: dict[Key, Path] = {(*prefix, *map(str, path)): path for path in leaves}
        self.spec = CompositeSpec({key: _spec(leaves[path], action=False) for key, path in self.paths.items()})

    def split(self, observation: Any) -> list[tuple[Key, Any]]:
        return [(key, follow(observation, path)) for key, path in self.paths.items()]


def follow(observation: Any, path: Path) -> Any:
    """The part of an observation that `path` leads to."""
    for name in path:
        observation = observation[name]
    return observation


def action_spec(space: Any, one_hot: bool) -> TensorSpec:
    specs = {tuple(map(str, path)): _spec(leaf, action=True, one_hot=one_hot) for path, leaf in _leaves(space).items()}
    return specs[()] if () in specs else CompositeSpec(specs)


def takes_rows_as_they_are(space: Any) -> bool:
    """Whether `native_action` would change nothing but a dtype."""
    return kind(space) == "Box" or (kind(space) == "Discrete" and space.start == 0)


def native_action(space: Any, actions: Any, rows: int | slice, key: Key = ("action",)) -> Any:
    """The decoded actions of one row, or of a slice of rows, in the library's own form."""
    name = kind(space)
    if name == "Dict":
        return {n: native_action(child, actions, rows, (*key, str(n))) for n, child in space.spaces.items()}
    if name == "Tuple":
        return tuple(native_action(child, actions, rows, (*key, str(i))) for i, child in enumerate(space.spaces))
    column = actions[key] if isinstance(actions, dict) else actions
    if name == "other":
        return tuple(column[rows]) if isinstance(rows, slice) else column[rows]
    if name in ("Discrete", "MultiDiscrete"):
        return (column[rows] + getattr(space, "start", 0)).astype(space.dtype, copy=False)
    return column[rows, ...]


def has_empty_part(space: Any) -> bool:
    if kind(space) not in ("Dict", "Tuple"):
        return False
    return not space.spaces or any(map(has_empty_part, space.values() if kind(space) == "Dict" else space.spaces))


def with_stand_ins(space: Any, num_envs: int) -> Any:
    """A batched action space with a Box in the place of each empty part."""
    from gymnasium import spaces

    if not has_empty_part(space):
        return space
    if not space.spaces:
        return spaces.Box(0, 1, (num_envs,))
    if kind(space) == "Dict":
        return spaces.Dict([(name, with_stand_ins(child, num_envs)) for name, child in space.items()])
    return spaces.Tuple([with_stand_ins(child, num_envs) for child in space.spaces])


def one_for_each_env(space: Any, action: Any, num_envs: int) -> Any:
    """A batch of actions of the single `space`, with a list of empty values for each of its empty parts."""
    if not has_empty_part(space):
        return action
    if not space.spaces:
        return [type(action)() for _ in range(num_envs)]
    if kind(space) == "Dict":
        return {name: one_for_each_env(child, action[name], num_envs) for name, child in space.items()}
    return tuple(one_for_each_env(child, part, num_envs) for child, part in zip(space.spaces, action, strict=True))
