"""A policy's networks, which are its modules and loose parameters: finds them, and names their tensors and hooks."""

from __future__ import annotations

import collections
import inspect
import itertools
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

from distcollect.compat.modules import forward_hooks
from distcollect.compat.parallel import is_replicated, reshard
from distcollect.policy.bytecode import returns_something
from distcollect.process.devices import is_gpu_tensor
from distcollect.shipping.pickling import Walk

T = TypeVar("T")
Network = nn.Module | nn.Parameter
#: By the name that the names of their tensors start with. It is empty for the policy itself, and for its only network.
Networks = Mapping[str, Network]


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def uncompiled(name: str) -> str:
    """A tensor's name without what `torch.compile`, or a wrapper for activation checkpointing, puts into it."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def without_ddp(module: nn.Module, named: Iterable[tuple[str, T]]) -> Iterable[tuple[str, T]]:
    """Things in `module`, by the names that they would have with no `DistributedDataParallel` around or in it."""
    return _without_wrappers(named, among=module.named_modules())


def _without_wrappers(named: Iterable[tuple[str, T]], *, among: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, T]]:
    for wrapper in reversed([name for name, each in among if is_replicated(each)]):  # the inner ones first
        inside = f"{joined(wrapper, 'module')}."
        named = [
            (joined(wrapper, name[len(inside) :]) if f"{name}.".startswith(inside) else name, thing)
            for name, thing in named
        ]
    return named


def outermost(found: Iterable[Network]) -> list[Network]:
    """Those that are not registered in another of them."""
    networks = list(found)
    modules = [each for each in networks if isinstance(each, nn.Module)]
    inner = {id(part) for module in modules for part in (*module.children(), *module.parameters(recurse=False))}
    inner |= {id(part) for module in modules if id(module) not in inner for part in list(parts_of(module))[1:]}
    return [each for each in networks if id(each) not in inner]


def parts_of(network: Network) -> Iterable[Network]:
    """The network itself, and then its modules and parameters."""
    return [network] if isinstance(network, nn.Parameter) else itertools.chain(network.modules(), network.parameters())


def every_name(networks: Networks) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter and buffer, under each of its names."""
    for prefix, network in networks.items():
        if isinstance(network, nn.Parameter):
            yield prefix, network
            continue
        for named in (nn.Module.named_parameters, nn.Module.named_buffers):
            found = list(named(network, remove_duplicate=False))
            yield from ((joined(prefix, name), tensor) for name, tensor in (*found, *without_ddp(network, found)))


def tensors_of(networks: Networks) -> dict[str, torch.Tensor]:
    """Each parameter and buffer, under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, network in networks.items():
        named = [(prefix, network)] if isinstance(network, nn.Parameter) else named_tensors(network).items()
        for name, tensor in named:
            first.setdefault(id(tensor), (name if tensor is network else joined(prefix, name), tensor))
    return dict(first.values())


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    for _, each in (modules := list(module.named_modules())):
        reshard(each)
    return dict(_without_wrappers(itertools.chain(module.named_parameters(), module.named_buffers()), among=modules))


def buffer_names(networks: Networks) -> set[str]:
    return {
        joined(prefix, name)
        for prefix, module in only_modules(networks).items()
        for name, _ in without_ddp(module, module.named_buffers())
    }


def only_modules(networks: Networks) -> dict[str, nn.Module]:
    return {prefix: network for prefix, network in networks.items() if isinstance(network, nn.Module)}


def modules_of(networks: Networks) -> dict[str, nn.Module]:
    """Every module and submodule, by a name that no wrapper changes."""
    found: dict[str, nn.Module] = {}
    for prefix, network in only_modules(networks).items():
        modules = list(network.named_modules(prefix=prefix))
        found |= {uncompiled(name): module for name, module in _without_wrappers(modules, among=modules)}
    return found


def hooks_of(networks: Networks) -> Iterator[tuple[str, Any]]:
    """Each hook, after the words that name it."""
    for name, module in modules_of(networks).items():
        for hook in forward_hooks(module):
            own_name = getattr(hook, "__qualname__", type(hook).__qualname__)
            yield f"the forward hook {own_name} of {repr(name) if name else 'the policy'}", hook


def hook_that_raised(error: BaseException, networks: Networks) -> str | None:
    running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    return next((name for name, hook in hooks_of(networks) if _code_of(hook) in running), None)


def acting_hooks(networks: Networks) -> collections.Counter[str]:
    """The hooks that may return another input or output for their module, by the words that name them."""
    codes = ((name, _code_of(hook)) for name, hook in hooks_of(networks))
    return collections.Counter(name for name, code in codes if code is None or returns_something(code))


def _code_of(hook: Any) -> CodeType | None:
    function = getattr(hook, "func", hook)  # that of a partial
    function = function if inspect.isroutine(function) else type(function).__call__
    return getattr(inspect.unwrap(function), "__code__", None)


class ModuleFinder(Walk):
    """Finds the modules and parameters that would travel with an object."""

    def __init__(self, thing: Any) -> None:
        self.found: dict[int, nn.Module | nn.Parameter] = {}
        #: All other tensors.
        self.tensors: dict[int, torch.Tensor] = {}
        self.gpu_tensors: dict[int, torch.Tensor] = {}
        super().__init__(thing)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module | nn.Parameter):
            self.found.setdefault(id(obj), obj)
        elif isinstance(obj, torch.Tensor):
            self.tensors[id(obj)] = obj
        if is_gpu_tensor(obj):
            self.gpu_tensors[id(obj)] = obj
        return super().persistent_id(obj)


class Format2Finder(ModuleFinder):
    """Finds what checkpoints of formats 1 and 2 hold, in order: nothing behind a `TensorDictModule`'s function."""

    def reduce_wrapper(self, obj: Any) -> None:
        return None
