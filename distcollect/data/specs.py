"""Spaces as tensors. A spec's shape includes its env's batch dimensions."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from distcollect.data.arrays import OBJECT, Key, as_key, to_tensor

ShapeLike = int | Sequence[int]
Device = torch.device | str | int | None
Numbers = float | Sequence[Any] | np.ndarray | np.generic | torch.Tensor
SpecT = TypeVar("SpecT", bound="TensorSpec")


def to_size(shape: ShapeLike) -> torch.Size:
    return torch.Size([int(shape)] if isinstance(shape, int | np.integer) else [int(n) for n in shape])


class TensorSpec:
    """The shape, dtype and allowed values of one entry. Every other spec is a subclass of this one.

    Args:
        shape: The shape of a value, with the env's batch dimensions in front.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value, or None if it is not a tensor.

    Example:
        >>> from distcollect import DiscreteTensorSpec, TensorSpec
        >>> isinstance(DiscreteTensorSpec(3), TensorSpec)
        True
    """

    def __init__(self, shape: ShapeLike, device: Device, dtype: torch.dtype | None) -> None:
        self.shape = to_size(shape)
        self.device = torch.device("cpu" if device is None else device)
        self.dtype = dtype

    def rand(self, shape: ShapeLike = ()) -> Any:
        """A random value, drawn from torch's global generator.

        Args:
            shape: Dimensions to put in front of the spec's own.
        """
        return self._draw(to_size(shape) + self.shape).to(self.device, self.dtype)

    def zero(self, shape: ShapeLike = ()) -> Any:
        """A value of zeros.

        Args:
            shape: Dimensions to put in front of the spec's own.
        """
        return torch.zeros(to_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def is_in(self, value: Any) -> bool:
        """Whether `value` is a member of this space, or a stack of members.

        Args:
            value: What to check, dtype and shape included.
        """
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            return False
        own = value.shape[max(0, value.ndim - len(self.shape)) :]
        return own == self.shape and bool(self._allows(value.cpu()))

    def expand(self: SpecT, *shape: ShapeLike) -> SpecT:
        """A copy of this spec with leading dimensions added.

        Args:
            *shape: The whole new shape, as numbers or as one tuple.
        """
        size = to_size(shape[0] if len(shape) == 1 else cast(Sequence[int], shape))
        if size[max(0, len(size) - len(self.shape)) :] != self.shape:
            raise ValueError(f"cannot expand a spec of shape {list(self.shape)} to {list(size)}")
        spec = copy.copy(self)
        spec.shape = size
        return spec

    def to_torchrl(self) -> Any:
        """The equal spec of TorchRL's, for the `spec=` of its modules. TorchRL is imported only by this call."""
        return self._as_torchrl(importlib.import_module("torchrl.data"))

    def _as_torchrl(self, specs: Any) -> Any:
        """`specs` is the module that holds TorchRL's spec classes."""
        raise NotImplementedError(f"TorchRL has no spec that equals {type(self).__name__}")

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
    """Any value of a shape and dtype.

    Args:
        shape: The shape of a value.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value. None is float32.

    Example:
        >>> from distcollect import UnboundedContinuousTensorSpec
        >>> UnboundedContinuousTensorSpec(3).zero()
        tensor([0., 0., 0.])
    """

    def __init__(self, shape: ShapeLike = (1,), device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(shape, device, dtype or torch.float32)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randn(shape)

    def _as_torchrl(self, specs: Any) -> Any:
        return specs.Unbounded(shape=self.shape, device=self.device, dtype=self.dtype)


class BoundedTensorSpec(TensorSpec):
    """Values from `low` to `high`, both included. A bound may be infinite.

    Args:
        low: The smallest value: one number, or one for each element.
        high: The largest value: one number, or one for each element.
        shape: The shape of a value. None is that of the bounds.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value. None is float32.

    Example:
        >>> import torch
        >>> from distcollect import BoundedTensorSpec
        >>> BoundedTensorSpec(-1, 1, shape=(2,)).is_in(torch.tensor([0.5, 2.0]))
        False
    """

    def __init__(
        self,
        low: Numbers,
        high: Numbers,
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
        # With one bound, a half-normal from that bound. With none, a normal.
        normal = torch.randn(shape, dtype=torch.float64)
        unbounded = (low + normal.abs()).where(low.isfinite(), (high - normal.abs()).where(high.isfinite(), normal))
        return value.where(value.isfinite(), unbounded)

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value.double() >= self.low.double()) & (value.double() <= self.high.double())).all()

    def _as_torchrl(self, specs: Any) -> Any:
        low, high = (bound.expand(self.shape).clone() for bound in (self.low, self.high))
        return specs.Bounded(low=low, high=high, shape=self.shape, device=self.device, dtype=self.dtype)


class DiscreteTensorSpec(TensorSpec):
    """Indices from 0 to `n - 1`.

    Args:
        n: The number of choices.
        shape: The shape of a value. By default it is a single index.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value.

    Example:
        >>> from distcollect import DiscreteTensorSpec
        >>> DiscreteTensorSpec(3).rand().item() in (0, 1, 2)
        True
    """

    def __init__(self, n: int, shape: ShapeLike = (), device: Device = None, dtype: torch.dtype = torch.int64) -> None:
        super().__init__(shape, device, dtype)
        self.n = int(n)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randint(self.n, shape)

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value >= 0) & (value < self.n)).all()

    def _as_torchrl(self, specs: Any) -> Any:
        return specs.Categorical(self.n, shape=self.shape, device=self.device, dtype=self.dtype)


class _LastDimensionSpec(TensorSpec):
    """Zeros and ones along a last dimension of size `n`."""

    def __init__(self, n: int, shape: ShapeLike | None, device: Device, dtype: torch.dtype) -> None:
        super().__init__(n if shape is None else shape, device, dtype)
        self.n = int(n)
        if self.shape[-1:] != (n,):
            raise ValueError(f"shape must end in n={n}, but is {list(self.shape)}")

    def _allows(self, value: torch.Tensor) -> Any:
        return ((value == 0) | (value == 1)).all()


class OneHotDiscreteTensorSpec(_LastDimensionSpec):
    """One of `n` choices, as a single 1 along the last dimension.

    Args:
        n: The number of choices.
        shape: The shape of a value, which must end in `n`. None is `(n,)`.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value.

    Example:
        >>> from distcollect import OneHotDiscreteTensorSpec
        >>> OneHotDiscreteTensorSpec(3, shape=(2, 3)).rand().sum(-1)
        tensor([1, 1])
    """

    def __init__(
        self, n: int, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(n, shape, device, dtype)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.nn.functional.one_hot(torch.randint(self.n, shape[:-1]), self.n)

    def _allows(self, value: torch.Tensor) -> Any:
        return super()._allows(value) and (value.sum(-1) == 1).all()

    def _as_torchrl(self, specs: Any) -> Any:
        return specs.OneHot(self.n, shape=self.shape, device=self.device, dtype=self.dtype)


class BinaryDiscreteTensorSpec(_LastDimensionSpec):
    """`n` independent bits along the last dimension.

    Args:
        n: The number of bits.
        shape: The shape of a value, which must end in `n`. None is `(n,)`.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value.

    Example:
        >>> import torch
        >>> from distcollect import BinaryDiscreteTensorSpec
        >>> BinaryDiscreteTensorSpec(3).is_in(torch.tensor([1, 0, 1]))
        True
    """

    def __init__(
        self, n: int, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(n, shape, device, dtype)

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        return torch.randint(2, shape)

    def _as_torchrl(self, specs: Any) -> Any:
        return specs.Binary(self.n, shape=self.shape, device=self.device, dtype=self.dtype)


class MultiDiscreteTensorSpec(BoundedTensorSpec):
    """Several indices, each below its entry of `nvec`.

    Args:
        nvec: The number of choices for each index.
        shape: The shape of a value, which must end in that of `nvec`. None is that of `nvec`.
        device: Where `rand` and `zero` put their values. None is the CPU.
        dtype: The dtype of a value.

    Example:
        >>> import torch
        >>> from distcollect import MultiDiscreteTensorSpec
        >>> MultiDiscreteTensorSpec([2, 5]).is_in(torch.tensor([1, 4]))
        True
    """

    def __init__(
        self, nvec: Numbers, shape: ShapeLike | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        self.nvec = torch.as_tensor(nvec, dtype=torch.int64)
        super().__init__(0, self.nvec - 1, shape, device, dtype)

    def _as_torchrl(self, specs: Any) -> Any:
        counts = self.high.long().expand(self.shape) + 1  # the envs of a batch may each have their own
        nvec = self.nvec if (counts == self.nvec).all() else counts
        return specs.MultiCategorical(nvec.clone(), shape=self.shape, device=self.device, dtype=self.dtype)


class NonTensorSpec(TensorSpec):
    """Any picklable object, such as a string or a dict.

    Args:
        shape: The env's batch size. There is one object for each env.
        device: Has no effect on objects. It is taken as by the other specs.
        example_data: What `zero` returns copies of, and `rand` too if there is no `sample`.
        sample: A function that returns a random object, for `rand`.

    Example:
        >>> from distcollect import NonTensorSpec
        >>> NonTensorSpec(shape=(2,), example_data="go").rand().tolist()
        ['go', 'go']
    """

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

    def _as_torchrl(self, specs: Any) -> Any:
        return specs.NonTensor(shape=self.shape, device=self.device, example_data=self.example_data)

    def _fill(self, shape: ShapeLike, make: Callable[[], Any]) -> Any:
        array = np.empty(to_size(shape) + self.shape, OBJECT)
        for index in np.ndindex(array.shape):
            array[index] = make()
        return to_tensor(array)


class CompositeSpec(TensorSpec, MutableMapping[Any, TensorSpec]):
    """Named specs, possibly nested, that describe a TensorDict whose batch size is `shape`.

    Args:
        specs: Specs by key. A tuple as a key, or a dict as a value, makes a nested spec.
        shape: The batch size, with which the shape of every spec must start.
        device: The spec's own `device`. Each entry keeps the device that it was given.
        **named: More specs, by name.

    Example:
        >>> from distcollect import CompositeSpec, UnboundedContinuousTensorSpec
        >>> spec = CompositeSpec(position=UnboundedContinuousTensorSpec((4, 2)), shape=(4,))
        >>> spec.zero()["position"].shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        specs: Mapping[Any, Any] | None = None,
        /,
        *,
        shape: ShapeLike = (),
        device: Device = None,
        **named: TensorSpec | dict[str, Any],
    ) -> None:
        super().__init__(shape, device, None)
        self._specs: dict[str, TensorSpec] = {}
        entries: dict[Any, Any] = {**(specs or {}), **named}
        self.update(entries)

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
        if not hasattr(spec, "shape"):
            raise TypeError(f"the entries of a CompositeSpec must be specs, but {name!r} is {spec!r}")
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

    def expand(self, *shape: ShapeLike) -> CompositeSpec:
        size = super().expand(*shape).shape
        specs = {name: spec.expand(size + spec.shape[len(self.shape) :]) for name, spec in self.items()}
        return CompositeSpec(specs, shape=size, device=self.device)

    def _as_torchrl(self, specs: Any) -> Any:
        # With a device, TorchRL's composite would move every entry there.
        return specs.Composite({name: spec.to_torchrl() for name, spec in self.items()}, shape=self.shape)

    def __repr__(self) -> str:
        return f"CompositeSpec({self._specs}, shape={list(self.shape)})"
