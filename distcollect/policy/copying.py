"""Copies a policy within one process, so that the copy has weights of its own."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Collection
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from distcollect.compat.others import as_new_class
from distcollect.policy.networks import ModuleFinder
from distcollect.policy.tensors import copies_of_unusual
from distcollect.shipping.module_pickling import script_tensors, share_tensors
from distcollect.shipping.pickling import Pickler

T = TypeVar("T")


def copy_policy(policy: T, *, weights: Collection[torch.Tensor]) -> T:
    """A deep copy in which functions and classes that refer to `weights` refer to the copy's.

    `deepcopy` would share a stored lambda, and with it the layer that the lambda calls. So this walks the policy as
    the pickler for nodes does, but no tensor is turned into bytes, and what cannot be copied, like a lock, is shared.
    """
    file = io.BytesIO()
    # `deepcopy` refuses an activation that the policy has kept, unless it finds a copy in its memo.
    activations = [tensor for tensor in ModuleFinder(policy).tensors.values() if not tensor.is_leaf]
    memo = {id(tensor): tensor.detach().clone() for tensor in activations} | copies_of_unusual(weights)
    copier = _Copier(file, weight_ids=set(map(id, weights)), memo=memo)
    try:
        copier.dump(policy)
        file.seek(0)
        return cast(T, _Rebuilder(file, copier.ready).load())
    except Exception as error:
        raise TypeError(f"policy cannot be copied ({error}), and the collector needs its own weights") from error


class _Ready:
    """An object that goes into the copy as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrap(value: Any) -> Any:
    return value


class _Copier(Pickler):
    """Writes how to rebuild a policy from the objects in `ready`."""

    def __init__(self, file: io.BytesIO, *, weight_ids: set[int], memo: dict[int, Any]) -> None:
        super().__init__(file)
        self._weight_ids = weight_ids
        self._deep_copies = memo
        self.ready: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is not _Ready:
            return None
        self.ready.append(obj.value)
        return len(self.ready) - 1

    def reducer_override(self, obj: Any) -> Any:
        if obj is _unwrap:
            return NotImplemented
        if isinstance(obj, torch.Tensor):
            return _as_it_is(copy.deepcopy(obj, self._deep_copies))
        if isinstance(obj, torch.jit.ScriptModule):
            with torch.no_grad():  # or the copy's parameters would be results of the original's
                script = copy.deepcopy(obj)
            return share_tensors, (_Ready(script), script_tensors(obj))
        if isinstance(obj, ModuleType | CodeType | torch.jit.ScriptFunction):
            return _as_it_is(obj)
        if isinstance(obj, type | FunctionType | BuiltinFunctionType):
            if not self._refers_to_weights(obj):
                return _as_it_is(obj)
            reduced = super().reducer_override(obj)
            return as_new_class(reduced) if isinstance(obj, type) else reduced
        if (reduced := super().reducer_override(obj)) is not NotImplemented:
            return reduced
        if hasattr(type(obj), "__deepcopy__"):
            return _as_it_is(copy.deepcopy(obj, self._deep_copies))
        try:
            reduced = self._reduce(obj)
        except Exception:
            if isinstance(obj, nn.Module):
                raise
            return _as_it_is(obj)
        return _as_it_is(obj) if isinstance(reduced, str) else reduced

    def _reduce(self, obj: Any) -> Any:
        reducer = self.dispatch_table.get(type(obj))
        return obj.__reduce_ex__(4) if reducer is None else reducer(obj)

    def _refers_to_weights(self, code: Any) -> bool:
        finder = ModuleFinder(code)
        return bool(finder.found) or not self._weight_ids.isdisjoint(finder.tensors)


def _as_it_is(value: Any) -> tuple[Any, ...]:
    return _unwrap, (_Ready(value),)


class _Rebuilder(pickle.Unpickler):
    """Reads what a `_Copier` wrote."""

    def __init__(self, file: io.BytesIO, ready: list[Any]) -> None:
        super().__init__(file)
        self._ready = ready

    def persistent_load(self, pid: Any) -> Any:
        return self._ready[pid]
