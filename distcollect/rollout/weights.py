"""A policy's parameters and buffers as one flat buffer."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from collections.abc import Mapping
from types import FunctionType
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from distcollect.arrays import leaves
from distcollect.envs.shipping import Pickler, ship
from distcollect.memory import Recycler, aligned
from distcollect.policies import Policy


class _Finder(Pickler):
    """Finds the modules and parameters that would travel with an object."""

    def __init__(self, thing: Any) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, nn.Module | nn.Parameter] = {}
        self.activations: list[torch.Tensor] = []
        self.dump(thing)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module | nn.Parameter):
            self.found.setdefault(id(obj), obj)
        elif isinstance(obj, torch.Tensor) and not obj.is_leaf:
            self.activations.append(obj)
        return "skipped" if isinstance(obj, torch.Tensor | torch.jit.ScriptModule) else None

    def reducer_override(self, obj: Any) -> Any:
        try:
            reduced = super().reducer_override(obj)
            if (
                reduced is not NotImplemented
                or isinstance(obj, type | FunctionType)
                or type(obj) in self.dispatch_table
            ):
                return reduced
            reduced = obj.__reduce_ex__(self.proto)
        except Exception:  # it need not pickle to run in this process
            reduced = ""
        return (tuple, ()) if isinstance(reduced, str) else reduced


class Weighted:
    """A policy together with every module that it refers to, be it through a closure or a bound method."""

    def __init__(self, policy: Policy | None) -> None:
        self.policy = policy
        found = _Finder(policy).found.values()
        self._others = nn.Module()
        known = _parts(policy) if isinstance(policy, nn.Module) else set()
        for thing in found:
            if id(thing) not in known:
                setattr(self._others, f"closure{len(self._others._modules) + len(self._others._parameters)}", thing)
                known |= _parts(thing)
        tensors = self.tensors()
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise ValueError("policy has uninitialised lazy parameters: call it once before making the collector")
        self._forms = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        sizes = [aligned(tensor.numel() * tensor.element_size()) for tensor in tensors.values()]
        *self._offsets, self.size = itertools.accumulate(sizes, initial=0)

    def _roots(self) -> list[nn.Module]:
        return [self.policy, self._others] if isinstance(self.policy, nn.Module) else [self._others]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for root in self._roots() for name, tensor in _named(root).items()}

    def private_copy(self) -> Weighted:
        """A copy that edits of the original's weights do not reach."""
        if not self._forms:
            return self
        if _named(self._others):  # deepcopy would share functions, and the modules that they refer to
            return cast(Weighted, pickle.loads(ship("policy", self)))
        try:
            return copy.deepcopy(self, {id(each): each.detach().clone() for each in _Finder(self).activations})
        except TypeError as error:
            raise TypeError(f"policy cannot be copied ({error}), and the collector needs its own weights") from error

    def to(self, device: torch.device) -> None:
        for root in self._roots():
            root.to(device)

    def views(self, data: np.ndarray) -> dict[str, torch.Tensor]:
        """The tensors inside a snapshot."""
        flat = torch.from_numpy(data)
        return {
            name: flat[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for (name, (shape, dtype)), start in zip(self._forms.items(), self._offsets, strict=True)
        }

    def snapshot(self, memory: Recycler, weights: Any = None) -> np.ndarray:
        """A copy of the policy's weights, or of `weights`: a module, a state dict or a TensorDict."""
        source = self.tensors() if weights is None else self._completed(weights)
        if source.keys() != self._forms.keys():
            missing, unknown = sorted(self._forms.keys() - source.keys()), sorted(source.keys() - self._forms.keys())
            raise ValueError(f"the weights do not fit the policy: missing {missing}, unknown {unknown}")
        data = memory.take(self.size)
        for name, view in self.views(data).items():
            if not isinstance(source[name], torch.Tensor) or source[name].shape != view.shape:
                given = list(getattr(source[name], "shape", ()))
                raise ValueError(
                    f"the weights do not fit the policy: {name!r} has shape {given}, not {list(view.shape)}"
                )
            view.copy_(source[name].detach())
        return data

    def _completed(self, weights: Any) -> dict[str, torch.Tensor]:
        if isinstance(weights, nn.Module):
            given = _named(weights)
        elif isinstance(weights, TensorDictBase):
            given = {".".join(key): value for key, value in leaves(weights)}
        elif isinstance(weights, Mapping):
            given = dict(weights)
        else:
            raise TypeError(f"weights must be a module, a state dict or a TensorDict, not {type(weights).__name__}")
        if all(name.startswith("closure0.") for name in self._forms):  # one module, behind a function or method
            given = {f"closure0.{name.removeprefix('closure0.')}": tensor for name, tensor in given.items()}
        # A state dict leaves some buffers out, and lists a shared tensor under each of its names.
        buffers = {name: tensor for root in self._roots() for name, tensor in root.named_buffers()}
        repeats = {name for root in self._roots() for name in root.state_dict()} - self._forms.keys()
        return buffers | {name: tensor for name, tensor in given.items() if name not in repeats}

    def load(self, data: np.ndarray) -> None:
        tensors = self.tensors()
        with torch.no_grad():
            for name, view in self.views(data).items():
                tensors[name].copy_(view)


def _named(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _parts(thing: nn.Module | nn.Parameter) -> set[int]:
    if isinstance(thing, nn.Parameter):
        return {id(thing)}
    return set(map(id, itertools.chain(thing.modules(), thing.parameters())))
