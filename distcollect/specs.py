"""Spaces as tensors. A spec's shape includes its env's batch dimensions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from distcollect.arrays import OBJECT, Key, as_key, to_tensor

ShapeLike = int | Sequence[int]
Device = torch.device | str | int | None
SpecT = TypeVar("SpecT", bound="TensorSpec")


def to_size(shape: ShapeLike) -> torch.Size:
    return torch.Size([int(shape)] if isinstance(shape, int | np.integer) else [int(n) for n in shape])


class TensorSpec:
    """The shape, dtype and allowed values of one entry."""

    def __init__(self, shape: ShapeLike, device: Device, dtype: torch.dtype | None) -> None:
        self.shape = to_size(shape)
        self.device = torch.device("cpu" if device is None else device)
        self.dtype = dtype

    def rand(self, shape: ShapeLike = ()) -> Any:
        """A random value, with `shape` in front of the spec's own."""
        return self._draw(to_size(shape) + self.shape).to(self.device, self.dtype)

    def zero(self, shape: ShapeLike = ()) -> Any:
        """Zeros, with `shape` in front of the spec's own."""
        return torch.zeros(to_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def is_in(self, value: Any) -> bool:
        """Whether `value` is a member of this space, or a stack of members."""
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            return False
        own = value.shape[max(0, value.ndim - len(self.shape)) :]
        return own == self.shape and bool(self._allows(value.cpu()))

    def expand(self: SpecT, *shape: Any) -> SpecT:
        """This spec with leading dimensions added; `shape` is the whole new shape."""
        size = to_size(shape[0] if len(shape) == 1 else shape)
        if size[max(0, len(size) - len(self.shape)) :] != self.shape:
            raise ValueError(f"cannot expand a spec of shape {list(self.shape)} to {list(size)}")
        spec = copy.copy(self)
        spec.shape = size
        return spec

    @property
    def space(self: SpecT) -> SpecT:
        """The spec itself, for scripts that read `spec.space.low` or `spec.space.n`."""
        return self

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        raise NotImplementedError

    def _allows(self, value: torch.Tensor) -> Any:
        return True

    def __repr__(self) -> str:
        n = f"n={self.n}, " if hasattr(self, "n") else ""
        return f"{type(self).__name__}({n}shape={list(self.shape)}, dtype={self.dtype})"


class UnboundedContinuousTensorSpec(TensorSpec):
    """Any value of a shape and dtype."""

    def __init__(self, shape: ShapeLike = (1,), device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(shape, device, dtype or torch.float32)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randn(shape)


class BoundedTensorSpec(TensorSpec):
    """Values from `low` to `high`, both included. A bound may be infinite."""

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: ShapeLike | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or torch.float32
        self.low, self.high = (torch.as_tensor(bound, dtype=dtype).cpu().clone() for bound in (low, high))
        bounds = torch.broadcast_shapes(self.low.shape, self.high.shape)
        super().__init__(bounds if shape is None else shape, device, dtype)
        self.low, self.high = self.low.expand(self.shape), self.high.expand(self.shape)
        if (self.low.double() > self.high.double()).any():
            raise ValueError(f"low must not exceed high, but low={low} and high={high}")

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        low, high = self.low.double(), self.high.double()
        uniform = torch.rand(shape, dtype=torch.float64)
        if not self.low.is_floating_point():
            return (low + uniform * (high - low + 1)).floor().minimum(high)
        value = low + uniform * (high - low)
        if value.isfinite().all():
            return value
        normal = torch.randn(shape, dtype=torch.float64)
        unbounded = (low + normal.abs()).where(low.isfinite(), (high - normal.abs()).where(high.isfinite(), normal))
        return value.where(value.isfinite(), unbounded)

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value.double() >= self.low.double()) & (value.double() <= self.high.double())).all()


class DiscreteTensorSpec(TensorSpec):
    """Indices from 0 to `n - 1`."""

    def __init__(self, n: int, shape: ShapeLike = (), device: Device = None, dtype: torch.dtype = torch.int64) -> None:
        super().__init__(shape, device, dtype)
        self.n = int(n)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randint(self.n, shape)

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value >= 0) & (value < self.n)).all()


class _LastDimensionSpec(TensorSpec):
    def __init__(self, n: int, shape: ShapeLike | None, device: Device, dtype: torch.dtype) -> None:
        super().__init__(n if shape is None else shape, device, dtype)
        self.n = int(n)
        if self.shape[-1:] != (n,):
            raise ValueError(f"shape must end in n={n}, but is {list(self.shape)}")

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value == 0) | (value == 1)).all()


class OneHotDiscreteTensorSpec(_LastDimensionSpec):
    """One of `n` choices, as a single 1 along the last dimension."""

    def __init__(
        self, n: int, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(n, shape, device, dtype)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.nn.functional.one_hot(torch.randint(self.n, shape[:-1]), self.n)

    def _allows(self, value: torch.Tensor) -> Any:
        return super()._allows(value) and (value.sum(-1) == 1).all()


class BinaryDiscreteTensorSpec(_LastDimensionSpec):
    """`n` independent bits along the last dimension."""

    def __init__(
        self, n: int, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(n, shape, device, dtype)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randint(2, shape)


class MultiDiscreteTensorSpec(BoundedTensorSpec):
    """Several indices, each below its entry of `nvec`."""

    def __init__(
        self, nvec: Any, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        self.nvec = torch.as_tensor(nvec, dtype=torch.int64)
        super().__init__(0, self.nvec - 1, shape, device, dtype)


class NonTensorSpec(TensorSpec):
    """Any picklable object. `rand` calls `sample` if it is given, and copies `example_data` otherwise."""

    def __init__(
        self,
        shape: ShapeLike = (),
        device: Device = None,
        *,
        example_data: Any = None,
        sample: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(shape, device, None)
        self.example_data = example_data
        self._sample = sample

    def rand(self, shape: ShapeLike = ()) -> Any:
        return self._fill(shape, self._sample) if self._sample else self.zero(shape)

    def zero(self, shape: ShapeLike = ()) -> Any:
        return self._fill(shape, lambda: copy.deepcopy(self.example_data))

    def is_in(self, value: Any) -> bool:
        return not isinstance(value, torch.Tensor)

    def _fill(self, shape: ShapeLike, make: Callable[[], Any]) -> Any:
        array = np.empty(to_size(shape) + self.shape, OBJECT)
        for index in np.ndindex(array.shape):
            array[index] = make()
        return to_tensor(array)


class CompositeSpec(TensorSpec, MutableMapping[Any, TensorSpec]):
    """Named specs, possibly nested, that describe a TensorDict whose batch size is `shape`."""

    def __init__(
        self, specs: Mapping[Any, Any] | None = None, /, *, shape: ShapeLike = (), device: Device = None, **named: Any
    ) -> None:
        super().__init__(shape, device, None)
        self._specs: dict[str, TensorSpec] = {}
        self.update({**(specs or {}), **named})

    def __getitem__(self, key: str | Key) -> Any:
        name, *rest = as_key(key)
        spec: Any = self._specs[name]
        return spec[tuple(rest)] if rest else spec

    def __setitem__(self, key: str | Key, spec: Any) -> None:
        name, *rest = as_key(key)
        if rest:
            group: Any = self._specs.setdefault(name, CompositeSpec(shape=self.shape))
            group[tuple(rest)] = spec
            return
        if isinstance(spec, dict):
            spec = CompositeSpec(spec, shape=self.shape)
        if spec.shape[: len(self.shape)] != self.shape:
            raise ValueError(f"the shape of {name!r}, {list(spec.shape)}, must start with {list(self.shape)}")
        self._specs[name] = spec

    def __delitem__(self, key: str) -> None:
        del self._specs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def rand(self, shape: ShapeLike = ()) -> TensorDict:
        return TensorDict({name: spec.rand(shape) for name, spec in self.items()}, to_size(shape) + self.shape)

    def zero(self, shape: ShapeLike = ()) -> TensorDict:
        return TensorDict({name: spec.zero(shape) for name, spec in self.items()}, to_size(shape) + self.shape)

    def is_in(self, value: Any) -> bool:
        return isinstance(value, TensorDictBase) and all(
            name in value and spec.is_in(value.get(name)) for name, spec in self.items()
        )

    def expand(self, *shape: Any) -> CompositeSpec:
        size = super().expand(*shape).shape
        specs = {name: spec.expand(size + spec.shape[len(self.shape) :]) for name, spec in self.items()}
        return CompositeSpec(specs, shape=size, device=self.device)

    def __repr__(self) -> str:
        return f"CompositeSpec({self._specs}, shape={list(self.shape)})"


def leaf_specs(spec: TensorSpec, prefix: Key = ()) -> dict[Key, TensorSpec]:
    """The specs of the single entries under `spec`, by their full keys."""
    if not isinstance(spec, CompositeSpec):
        return {prefix: spec}
    return {key: leaf for name, child in spec.items() for key, leaf in leaf_specs(child, (*prefix, name)).items()}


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
