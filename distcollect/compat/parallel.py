"""Sees through what trains a module on several ranks: `DistributedDataParallel`, and FSDP2's `fully_shard`."""

from __future__ import annotations

import collections
import sys
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distcollect.compat import private_api

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_FSDP_MARK = "_is_fsdp_managed_module"
_FSDP_ATTRIBUTES = (_FSDP_MARK, "_fsdp_use_orig_params", "__composable_api_state_key")


class Replica(nn.Module):
    """Takes the place of a `DistributedDataParallel` in a worker, so that code which names its `module` still works."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.module, name)


def is_replicated(thing: Any) -> bool:
    """Whether `thing` only calls its `module`. A subclass with a `forward` of its own does more."""
    cls = type(thing)
    return cls is Replica or (
        issubclass(cls, DistributedDataParallel) and cls.forward is DistributedDataParallel.forward
    )


def replica_state(wrapper: nn.Module) -> dict[str, Any]:
    """Its module, mode and hooks."""
    return {name: value for name, value in vars(wrapper).items() if name in _OF_EVERY_MODULE}


def _is_subclass(cls: type, module: str, name: str) -> bool:
    """Nothing is sharded unless `module` has been imported, and that is slow."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def is_sharded(tensor: Any) -> bool:
    return _is_subclass(type(tensor), "torch.distributed.tensor", "DTensor")


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` itself, unless it is sharded. Then all its ranks must call this."""
    if not is_sharded(tensor):
        return tensor
    sharded: Any = tensor
    with torch.inference_mode(False), torch.no_grad():  # gloo's threads cannot write into inference tensors
        if sharded.device.type != sharded.device_mesh.device_type:  # it is offloaded to the CPU
            sharded = sharded.to(sharded.device_mesh.device_type)
        gathered: torch.Tensor = sharded.full_tensor()
        return gathered


def _is_fsdp_class(cls: type) -> bool:
    return _is_subclass(cls, "torch.distributed.fsdp", "FSDPModule")


def unsharded_class(cls: type) -> type:
    """The class that a module had before `fully_shard` gave it another."""
    return cls.__bases__[-1] if issubclass(cls, nn.Module) and _is_fsdp_class(cls) else cls


def reshard(module: nn.Module) -> None:
    """After a forward pass FSDP may leave copies in the place of its parameters, perhaps of less precision."""
    if _FSDP_MARK in vars(module) and _is_fsdp_class(type(module)):
        with private_api("torch", "a sharded policy"):
            module.reshard()  # type: ignore[operator]


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return _FSDP_MARK in vars(module)


def is_from(package: str, hook: Any) -> bool:
    """Whether the code of this hook or method is in `package`, whatever name `functools.wraps` has given it."""
    function = getattr(hook, "hook", hook)  # torch wraps some in an object
    function = function.__func__ if isinstance(function, MethodType) else function
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(package)


def without_fsdp(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, less the state, methods and hooks that FSDP has added."""
    if _FSDP_MARK not in state:
        return state
    tables = {name: state[name] for name in _OF_EVERY_MODULE & state.keys() if "hooks" in name}
    # All hooks are numbered by one counter, and further tables hold their options under those numbers.
    added = {key for table in tables.values() for key, hook in table.items() if is_from("torch.distributed.fsdp", hook)}
    return {
        name: collections.OrderedDict(item for item in value.items() if item[0] not in added)
        if name in tables
        else value
        for name, value in state.items()
        if not name.startswith(_FSDP_ATTRIBUTES)
        and not (isinstance(value, MethodType) and is_from("torch.distributed.fsdp", value))
    }
