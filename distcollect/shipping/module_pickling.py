"""Pickles the networks that torch refuses to: parametrized, scripted, compiled, replicated and sharded ones."""

from __future__ import annotations

import inspect
import io
import itertools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from distcollect.compat.modules import compile_options, empty_parametrized_module, uncompiled
from distcollect.compat.parallel import (
    Replica,
    is_managed_by_fsdp,
    is_replicated,
    replica_state,
    unsharded_class,
    without_fsdp,
)


def reduce_network(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle `obj`, or None if it is none of those."""
    if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        file = io.BytesIO()
        torch.jit.save(obj, file)
        return _load_script, (file.getvalue(), script_tensors(obj))
    if (options := compile_options(obj)) is not None and not _can_be_imported(obj):
        return _compile, (uncompiled(obj), options)
    if is_replicated(obj):
        return _empty, (Replica,), replica_state(obj)
    if not isinstance(obj, nn.Module):
        return None
    cls: Any = unsharded_class(type(obj))
    # `is_parametrized` would also say yes for a wrapper that passes attributes on to such a module.
    if "parametrizations" in dict(obj.named_children()):
        base = cls.__base__
        if parametrize.is_parametrized(obj) and cls.__name__ == f"Parametrized{base.__name__}":
            return empty_parametrized_module, (base, list(obj.parametrizations)), without_fsdp(base.__getstate__(obj))  # type: ignore[arg-type]
    return (_empty, (cls,), without_fsdp(cls.__getstate__(obj))) if is_managed_by_fsdp(obj) else None


def _empty(cls: type[nn.Module]) -> nn.Module:
    return cls.__new__(cls)


def _can_be_imported(compiled: Any) -> bool:
    """Whether a receiver gets the same by importing a compiled function: not so if it uses a global module."""
    if not isinstance(compiled, FunctionType) or compiled.__module__ in ("__main__", "__mp_main__"):
        return False
    found: Any = sys.modules.get(compiled.__module__)
    for name in compiled.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not compiled:
        return False
    used = inspect.unwrap(compiled)
    return not any(isinstance(used.__globals__.get(name), nn.Module) for name in used.__code__.co_names)


def _compile(original: Callable[..., Any], options: dict[str, Any]) -> Any:
    return torch.compile(original, **options)


def _load_script(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    return share_tensors(torch.jit.load(io.BytesIO(saved), map_location="cpu"), tensors)


def script_tensors(script: Any) -> dict[str, torch.Tensor]:
    """The parameters and buffers of a scripted module, under each of their names."""
    if not isinstance(script, nn.Module):
        return {}
    every = script.named_parameters(remove_duplicate=False), script.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(*every))


def share_tensors(script: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Make a copy of a scripted module use the memory of `tensors`, which other parts of the policy may hold too."""
    for name, own in script_tensors(script).items():
        own.data = tensors[name].data
    return script
