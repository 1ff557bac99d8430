"""torch's modules, compiled and parametrized ones included."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from distcollect.compat import private_api
from distcollect.compat.parallel import is_replicated, unsharded_class, without_fsdp


def convert_tensors(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `module.to` does, with any function of a parameter or buffer."""
    with private_api("torch", "a policy with tensors on the meta device"):
        module._apply(convert)


def is_alone_in_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor or array is a view of this one's storage. False if torch cannot tell, as 2.6 cannot."""
    storage = tensor.untyped_storage()
    try:
        users: int = torch._C._storage_Use_Count(storage._cdata)
    except (AttributeError, TypeError):
        return False
    return users == 2  # the tensor, and the variable above


class ModuleWithFixedDtypes(torch.nn.Module):
    """A module whose tensors follow `to` between devices, but keep their dtypes. A parent's `to` calls `_apply`."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keeping_dtype, *args, **kwargs)


FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
#: The layers of small networks, each of which takes one tensor and changes no module.
_STACKABLE = {"Sequential", "Linear", "LayerNorm", "Flatten", "Identity", "Dropout", "Softmax", "LogSoftmax"}
_STACKABLE |= {"Tanh", "Sigmoid", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish", "Softplus"}
_TORCHS_ATTRIBUTES = frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"})


def module_entries(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes, submodules, buffers and forward hooks, less its parameters and torch's bookkeeping."""
    own = without_fsdp(vars(module))
    if isinstance(module, torch.jit.ScriptModule):
        with private_api("torch", "a scripted policy"):
            listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        kept = {name: value for name, value in listed if name not in _TORCHS_ATTRIBUTES}
        return {name: value for name, value in kept.items() if type(value) in (bool, int, float, str)} | dict(
            module.named_children()
        )
    found = {name: value for name, value in own.items() if name not in _TORCHS_ATTRIBUTES}
    hooks = {name: own[name] for name in FORWARD_HOOKS if own.get(name) and forward_hooks(module)}
    return found | own.get("_modules", {}) | own.get("_buffers", {}) | hooks


def bound_forward(module: Callable[..., Any]) -> Callable[..., Any]:
    """What gives the same as `module`, until it is next changed. A stack of torch's own layers is then called directly.

    Looking for each layer's hooks and parameters takes a third of a small network's time.
    """
    registry = torch.nn.modules.module
    has_global_hooks = any(getattr(registry, f"_global{name}", True) for name in FORWARD_HOOKS)
    if has_global_hooks or (calls := _calls_in(module)) is None:
        return module

    def forward(value: Any) -> Any:
        for call, arguments in calls:
            value = call(value, *arguments)
        return value

    return forward


def _calls_in(module: Any) -> list[tuple[Callable[..., Any], tuple[Any, ...]]] | None:
    """The functions that it applies, with their further arguments. None unless it is known to do nothing else."""
    cls = type(module)
    if not cls.__module__.startswith("torch.nn.modules.") or cls.__name__ not in _STACKABLE:
        return None
    own = vars(module)
    is_altered = (
        "forward" in own or own.get("_compiled_call_impl") or any(own.get(name, True) for name in FORWARD_HOOKS)
    )
    if is_altered or getattr(cls.forward, "__globals__", {}).get("__name__") != cls.__module__:
        return None
    if cls is torch.nn.Linear:
        return [(torch.nn.functional.linear, (module.weight, module.bias))]
    if cls is not torch.nn.Sequential:
        return [(module.forward, ())]
    layers = [_calls_in(layer) for layer in module]
    return None if None in layers else [call for layer in layers for call in layer or ()]


def registers(module: torch.nn.Module, name: str) -> bool:
    """Whether the module keeps its attribute of this name elsewhere than in its `__dict__`."""
    own = vars(module)
    return isinstance(module, torch.jit.ScriptModule) or name in own["_modules"] or name in own["_buffers"]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Those that run in workers."""
    own = without_fsdp(vars(module))
    return [hook for name in FORWARD_HOOKS for hook in own.get(name, {}).values() if not only_logs(hook)]


def only_logs(hook: Any) -> bool:
    """Whether `wandb.watch` made this hook, which needs the learner's connection to its run."""
    return type(hook) is FunctionType and str(hook.__module__).startswith("wandb.")


def _compile_context(thing: Any) -> Any:
    """What holds the settings of `thing` if `torch.compile` returned it, and otherwise None."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")  # nothing is compiled without it, and it is slow to import
    if dynamo is None or not isinstance(thing, (FunctionType, getattr(dynamo, "OptimizedModule", object))):
        return None
    candidates = []
    with private_api("torch", "a policy in a process that uses torch.compile"):
        if isinstance(thing, dynamo.OptimizedModule):
            candidates = [thing.dynamo_ctx]
        elif isinstance(thing, FunctionType) and thing.__globals__ is vars(dynamo):
            cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
            candidates = [cells["self"].cell_contents] if "self" in cells else []
        return next((each for each in candidates if isinstance(each, dynamo.OptimizeContext)), None)


def uncompiled(thing: Any) -> Any:
    """What was given to `torch.compile`, if that returned `thing`, and otherwise `thing`."""
    if _compile_context(thing) is None:
        return thing
    with private_api("torch", "a compiled policy"):
        return thing._orig_mod if isinstance(thing, torch.nn.Module) else thing._torchdynamo_orig_callable


def unwrapped(thing: Any) -> Any:
    """`thing` without `torch.compile` and `DistributedDataParallel` around it, which change no result."""
    thing = uncompiled(thing)
    return unwrapped(thing.module) if is_replicated(thing) else thing


def class_of(thing: Any) -> type:
    """The class whose code `thing` runs, however it is wrapped or sharded."""
    return unsharded_class(type(unwrapped(thing)))


def compile_options(thing: Any) -> dict[str, Any] | None:
    """The arguments with which `torch.compile` returned `thing`, less those that only check. None if it did not."""
    context = _compile_context(thing)
    if context is None:
        return None
    with private_api("torch", "a compiled policy"):
        backend = context.callback
        while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
            backend, "_torchdynamo_orig_callable", None
        ):
            backend = inner
            if hasattr(backend, "compiler_name") and hasattr(backend, "dynamic"):
                break
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            return {"options": backend.config, "dynamic": backend.dynamic}
        if not isinstance(backend, torch._TorchCompileWrapper):
            return {"backend": backend}
        is_named = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        compiler = backend.compiler_name if is_named else backend.compiler_fn
        return {"backend": compiler, "dynamic": backend.dynamic, **backend.kwargs}


def has_compiled_parts(policy: Any) -> bool:
    """Whether `policy`, one of its submodules or the `forward` of one is compiled."""
    parts = [policy.__func__ if inspect.ismethod(policy) else policy]
    for module in policy.modules() if isinstance(policy, torch.nn.Module) else ():
        parts += [module, vars(module).get("forward"), vars(module).get("_compiled_call_impl")]
        parts.append(inspect.getattr_static(type(module), "forward", None))
    return any(_compile_context(part) is not None for part in parts)


def empty_parametrized_module(cls: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """An instance of `cls` with no state yet, whose tensors of these names are computed by its parametrizations."""
    module = cls.__new__(cls)
    with private_api("torch", "a policy with parametrizations"):
        torch.nn.Module.__init__(module)
        torch.nn.utils.parametrize._inject_new_class(module)
        for name in names:
            torch.nn.utils.parametrize._inject_property(module, name)
    return module
