"""Reads and writes what any object holds, by name: attributes, items, or a function's variables."""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn

from distcollect.compat.modules import class_of, module_entries, registers, unwrapped

#: The name of one entry of an object.
Step = str | int
#: The way from the policy to something that it holds, such as `("layers", 0, "rate")`.
Path = tuple[Step, ...]
#: Stands for the value of an entry that does not exist.
MISSING: Any = object()
#: With a module's name, the step from a function to a module that it imports in its body.
_IMPORT = "import "


def entries(thing: Any) -> dict[Step, Any]:
    """What `thing` holds. For a compiled or wrapped one, that is what the original holds."""
    thing = unwrapped(thing)
    if isinstance(thing, nn.Module):
        return dict(module_entries(thing).items())
    if isinstance(thing, FunctionType):
        return dict(_variables(thing))
    if isinstance(thing, MethodType):
        return {"__self__": thing.__self__, "__func__": thing.__func__}
    if isinstance(thing, staticmethod | classmethod | property):
        return {"__func__": thing.fget if isinstance(thing, property) else thing.__func__}
    if isinstance(thing, functools.partial):
        return dict([("func", thing.func), *enumerate(thing.args), *thing.keywords.items()])
    found: dict[Step, Any] = {}
    if isinstance(thing, dict):
        found = {_label(key, place): value for place, (key, value) in enumerate(items_of(thing).items())}
    elif isinstance(thing, list | tuple | collections.deque):
        found = dict(enumerate(thing))
    for name in () if isinstance(thing, type) else _slots(type(thing)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(thing, name)
    return {**found, **_attributes(thing)}


def follow(thing: Any, step: Step) -> Any:
    """One entry of `thing`. The step "__class__" leads to its class, and the name of a base from a class to that."""
    if step == "__class__":
        return class_of(thing)
    if is_import(step) and isinstance(unwrapped(thing), FunctionType):
        return importlib.import_module(str(step).removeprefix(_IMPORT))
    bases = {base.__name__: base for base in thing.__bases__} if isinstance(thing, type) else {}
    return MISSING if thing is MISSING else (bases | entries(thing)).get(step, MISSING)


def put(thing: Any, step: Step, value: Any) -> None:
    """Set an entry of anything but a tuple. `MISSING` removes it."""
    thing = unwrapped(thing)
    if value is MISSING and step not in entries(thing):
        return
    if isinstance(thing, FunctionType):
        _put_variable(thing, str(step), value)
    elif isinstance(thing, functools.partial):
        args, keywords = list(thing.args), dict(thing.keywords)
        _put_item(args if isinstance(step, int) else keywords, step, value)
        thing.__setstate__((thing.func, tuple(args), keywords, vars(thing)))  # type: ignore[attr-defined]
    elif isinstance(thing, list | collections.deque) and isinstance(step, int):
        _put_item(thing, step, value)
    elif isinstance(thing, dict):
        keys = {_label(key, place): key for place, key in enumerate(items_of(thing))}
        if step in keys or step not in _attributes(thing):
            _put_item(thing, keys.get(step, step), value)
        if step in _attributes(thing):  # a dict whose items are attributes too
            _put_item(vars(thing), step, value)
    elif isinstance(thing, type) or (isinstance(thing, nn.Module) and registers(thing, str(step))):
        delattr(thing, str(step)) if value is MISSING else setattr(thing, str(step), value)
    elif step in _slots(type(thing)):
        object.__delattr__(thing, step) if value is MISSING else object.__setattr__(thing, step, value)
    elif hasattr(thing, "__dict__"):  # past `__setattr__`, which has had its say where the value comes from
        _put_item(vars(thing), step, value)


def items_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """What a dict really holds. A subclass's own methods may compute its items, or import them."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    return dict(base.items(mapping))


def _put_item(container: Any, key: Any, value: Any) -> None:
    if value is MISSING and isinstance(container, dict):
        container.pop(key, None)
    elif value is MISSING:  # and so are all later items
        while len(container) > key:
            container.pop()
    elif not isinstance(container, dict) and key >= len(container):
        container.extend([None] * (key - len(container)) + [value])  # the items between may be put later
    else:
        container[key] = value


def _label(key: Any, place: int) -> Step:
    """A dict's key as a step that is the same in every process."""
    if type(key) in (str, int):
        return key
    return str(key) if isinstance(key, enum.Enum | tuple | float | int | str) else f"item{place}"


def _attributes(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, type | ModuleType):
        return dict(vars(thing))
    try:
        return dict(object.__getattribute__(thing, "__dict__"))  # a proxy's own `__getattr__` would look elsewhere
    except AttributeError:
        return {}


def _slots(cls: type) -> tuple[str, ...]:
    declaring = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for base in declaring for name, each in vars(base).items() if type(each) is MemberDescriptorType)


@functools.lru_cache(maxsize=16384)
def nested_code(code: CodeType) -> tuple[CodeType, ...]:
    """`code`, and that of the lambdas, comprehensions and functions inside it."""
    return code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in nested_code(each))


def _variables(function: FunctionType) -> Iterator[tuple[Step, Any]]:
    """In the order of their names, which does not depend on that of the function's lines."""
    found = global_variables(function) | vars(function) | _defaults(function) | (function.__kwdefaults__ or {})
    for name, cell in _cells(function).items():
        with contextlib.suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return ((name, found[name]) for name in sorted(found))


def global_variables(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _global_names(function.__code__) & function.__globals__.keys()}


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    uses = (each for part in nested_code(code) for each in dis.get_instructions(part))
    return frozenset(each.argval for each in uses if each.opname.endswith("_GLOBAL"))


def is_import(step: Step) -> bool:
    return isinstance(step, str) and step.startswith(_IMPORT)


def local_imports(function: FunctionType) -> dict[Step, Any]:
    """The modules that the function imports in its body, as far as this process has imported them."""
    found: dict[Step, Any] = {}
    for name in _import_names(function.__code__):
        with contextlib.suppress(ImportError, KeyError):
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            found[_IMPORT + name] = sys.modules[name]
    return found


@functools.lru_cache(maxsize=4096)
def _import_names(code: CodeType) -> tuple[str, ...]:
    """Each has a leading dot for each level of a relative import."""
    names = []
    for part in nested_code(code):
        steps = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for level, each in zip(steps, steps[2:], strict=False):
            names += ["." * level.argval + each.argval] if each.opname == "IMPORT_NAME" else []
    return tuple(names)


def _cells(function: FunctionType) -> dict[str, CellType]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells.pop("__class__", None)
    return cells


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(reversed(list(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))))


def _put_variable(function: FunctionType, name: str, value: Any) -> None:
    if (cell := _cells(function).get(name)) is not None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value
    elif name in (defaults := _defaults(function)):
        function.__defaults__ = tuple((defaults | {name: value}).values())
    elif name in (function.__kwdefaults__ or ()):
        _put_item(function.__kwdefaults__, name, value)
    else:
        is_global = name in _global_names(function.__code__) and name not in vars(function)
        _put_item(function.__globals__ if is_global else vars(function), name, value)
