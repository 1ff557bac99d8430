"""Writes, copies and pickles a policy's tensors, whatever their layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from distcollect.compat.parallel import is_sharded
from distcollect.data.weights import Form

_PICKLING_METHODS = {"__setstate__", "__reduce__", "__reduce_ex__"}


def overwrite(tensor: torch.Tensor, value: torch.Tensor, device: torch.device) -> None:
    """Give `tensor` a copy of `value`. It stays the same object, since a closure may refer to it."""
    if _has_a_place_for_each_element(tensor) and tensor.shape == value.shape:
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(value)
        return
    with torch.inference_mode(False):
        new = value.to(device if tensor.is_meta else tensor.device, tensor.dtype, copy=True)
        torch.utils.swap_tensors(tensor, _dressed(new.to_mkldnn() if tensor.is_mkldnn else new, *_dress(tensor)))


def _has_a_place_for_each_element(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.is_contiguous():
        return True
    extent = 1  # an expanded tensor, or a sliding window, has several elements in one place
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True


def _dress(tensor: torch.Tensor) -> tuple[bool, bool, dict[str, Any]]:
    return isinstance(tensor, nn.Parameter), tensor.requires_grad, dict(vars(tensor))


def _dressed(data: torch.Tensor, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> torch.Tensor:
    tensor = nn.Parameter(data, requires_grad) if is_parameter else data.requires_grad_(requires_grad)
    vars(tensor).update(attributes | vars(tensor))
    return tensor


def copies_of_unusual(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By id, a copy of each tensor whose layout `deepcopy` may refuse, and room for the whole of each sharded one."""
    copies = {}
    for tensor in tensors:
        if is_sharded(tensor):
            copies[id(tensor)] = _uninitialised(*_room_for_whole(tensor))
        elif tensor.layout is not torch.strided or tensor.is_nested:
            dress = isinstance(tensor, nn.Parameter), tensor.requires_grad
            copies[id(tensor)] = _dressed(tensor.detach().clone(), *dress, {})
    return copies


def _room_for_whole(sharded: torch.Tensor) -> tuple[Any, ...]:
    """The arguments of `_uninitialised`."""
    shape, is_parameter = tuple(sharded.shape), isinstance(sharded, nn.Parameter)
    return shape, torch.empty(shape, device="meta").stride(), sharded.dtype, is_parameter, sharded.requires_grad, {}


def without_values(tensors: Mapping[str, torch.Tensor], modules: Iterable[nn.Module]) -> dict[int, tuple[Any, ...]]:
    """By id, how to pickle these weights so that they arrive uninitialised, for a first version to fill.

    A module that unpickles in a way of its own may compute something from its weights, so those keep their values.
    """
    needed = {
        id(tensor)
        for module in modules
        if _unpickles_itself(type(module))
        for tensor in (*module.parameters(), *module.buffers())
    }
    reductions: dict[int, tuple[Any, ...]] = {}
    for tensor in tensors.values():
        if is_sharded(tensor) and id(tensor) not in needed:
            reductions[id(tensor)] = _uninitialised, _room_for_whole(tensor)
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or Form.of(tensor).kind != "dense":
            continue
        if tensor.is_mkldnn:  # which torch cannot pickle
            reductions[id(tensor)] = _from_dense, (tensor.detach().to_dense(), *_dress(tensor))
        elif id(tensor) not in needed:
            reductions[id(tensor)] = (
                _uninitialised,
                (tuple(tensor.shape), tensor.stride(), tensor.dtype, *_dress(tensor)),
            )
    return reductions


def _unpickles_itself(cls: type) -> bool:
    return any(
        not _PICKLING_METHODS.isdisjoint(vars(base))
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "torch", "tensordict")
    )


def _uninitialised(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, *dress: Any) -> torch.Tensor:
    return _dressed(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), *dress)


def _from_dense(dense: torch.Tensor, *dress: Any) -> torch.Tensor:
    return _dressed(dense.to_mkldnn(), *dress)
