"""Taking nested specs apart by key, and putting specs together for groups of agents and batches of envs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distcollect.data.arrays import Key, Shape, as_key
from distcollect.data.specs import BoundedTensorSpec, CompositeSpec, SpecT, TensorSpec


def leaf_specs(spec: Any, prefix: Key = ()) -> dict[Key, TensorSpec]:
    """The specs of the single entries under `spec`, by their full keys."""
    if not isinstance(spec, CompositeSpec):
        return {prefix: spec}
    return {key: leaf for name, child in spec.items() for key, leaf in leaf_specs(child, (*prefix, name)).items()}


def observation_specs(spec: TensorSpec) -> dict[Key, TensorSpec]:
    """The leaves of an env's `observation_spec`, which may be a single spec."""
    return leaf_specs(spec, () if isinstance(spec, CompositeSpec) else ("observation",))


def bare_action_spec(spec: Any, action_key: str | Key) -> Any:
    """`spec`, or its one entry if that is the action itself."""
    inner = spec
    for name in as_key(action_key):
        if not hasattr(inner, "keys") or list(inner.keys()) != [name]:
            return spec
        inner = inner[name]
    return inner


def spec_groups(spec: Any, env_dims: int, prefix: Key = ()) -> dict[Key, Shape]:
    """The dimensions that groups in `spec` add to the `env_dims` of the env's batch size, for those that add any."""
    if not isinstance(spec, CompositeSpec):
        return {}
    groups = {prefix: tuple(spec.shape[env_dims:])} if prefix and len(spec.shape) > env_dims else {}
    for name, child in spec.items():
        groups |= spec_groups(child, env_dims, (*prefix, name))
    return groups


def composite_of(leaves: Mapping[Key, TensorSpec], batch_size: Shape, groups: Mapping[Key, Shape]) -> CompositeSpec:
    """The reverse of `leaf_specs` and `spec_groups`."""
    spec = CompositeSpec(shape=batch_size)
    for key, shape in groups.items():
        if any(leaf[: len(key)] == key for leaf in leaves):
            spec[key] = CompositeSpec(shape=(*batch_size, *shape))
    spec.update(leaves)
    return spec


def group_dims(spec: TensorSpec, key: Key, env_dims: int) -> int:
    """How many dimensions the group that holds `key` in `spec` has beyond the `env_dims` of the env's batch size."""
    if not isinstance(spec, CompositeSpec):
        return 0
    group = spec[key[:-1]] if len(key) > 1 else spec
    return max(0, len(group.shape) - env_dims)


def batched(spec: SpecT, batch_size: Sequence[int]) -> SpecT:
    return spec.expand((*batch_size, *spec.shape))


def stack_specs(specs: Sequence[Any]) -> Any:
    """One spec for a batch of envs that differ in their bounds at most."""
    first = specs[0]
    if isinstance(first, CompositeSpec) and all(set(spec) == set(first) for spec in specs):
        stacked = {name: stack_specs([spec[name] for spec in specs]) for name in first}
        return CompositeSpec(stacked, shape=(len(specs), *first.shape))
    for spec in specs:
        if repr(spec) != repr(first):
            raise ValueError(f"the envs of a batch need the same specs, but one has {first} and another {spec}")
    result = batched(first, [len(specs)])
    if isinstance(result, BoundedTensorSpec):
        result.low = torch.stack([spec.low.expand(spec.shape) for spec in specs])
        result.high = torch.stack([spec.high.expand(spec.shape) for spec in specs])
    return result
