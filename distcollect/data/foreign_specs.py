"""Reads TorchRL's specs, without importing it."""

from __future__ import annotations

from typing import Any

import torch

from distcollect.data.specs import (
    CompositeSpec,
    DiscreteTensorSpec,
    NonTensorSpec,
    OneHotDiscreteTensorSpec,
    TensorSpec,
)


def our_spec(spec: Any) -> Any:
    """A TorchRL spec as ours, by class name."""
    if isinstance(spec, TensorSpec):
        return spec
    classes = {cls.__name__ for cls in type(spec).__mro__}
    if "Composite" in classes:
        return CompositeSpec(
            {name: our_spec(child) for name, child in spec.items() if child is not None}, shape=spec.shape
        )
    if "NonTensor" in classes:
        return NonTensorSpec(spec.shape, example_data=spec.example_data)
    if -1 in spec.shape:
        raise ValueError(
            f"a spec has the shape {list(spec.shape)}, but a batch needs one size for each dimension: if agents differ "
            "in their shapes, give them groups of their own with the env's group_map"
        )
    if "OneHot" in classes and "MultiOneHot" not in classes:
        return OneHotDiscreteTensorSpec(spec.shape[-1], spec.shape, dtype=spec.dtype)
    if "Categorical" in classes and not classes & {"MultiCategorical", "Binary"}:
        return DiscreteTensorSpec(spec.space.n, spec.shape, dtype=spec.dtype)
    return _ForeignSpec(spec, nvec=spec.nvec.cpu() if "MultiCategorical" in classes else None)


class _ForeignSpec(TensorSpec):
    """Any other spec of TorchRL's, which goes on drawing and checking its own values."""

    def __init__(self, spec: Any, *, nvec: torch.Tensor | None) -> None:
        super().__init__(spec.shape, None, spec.dtype)
        self._spec = spec
        #: The number of choices for each index, if the spec is for several indices.
        self.nvec = nvec

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        value: torch.Tensor = self._spec.rand(shape[: len(shape) - len(self._spec.shape)])
        return value

    def _allows(self, value: torch.Tensor) -> Any:
        return self._spec.is_in(value.to(self._spec.device))

    def _as_torchrl(self, specs: Any) -> Any:
        return self._spec.expand(self.shape).clone()
