"""Walks from a policy to everything that it holds, and finds out which of that its code reads."""

from __future__ import annotations

import argparse
import collections
import functools
import inspect
import io
import itertools
import socket
import sys
import threading
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from distcollect.compat.modules import FORWARD_HOOKS, class_of, unwrapped
from distcollect.compat.parallel import is_replicated
from distcollect.data import plain
from distcollect.policy import bytecode
from distcollect.policy.entries import (
    Path,
    Step,
    entries,
    global_variables,
    is_import,
    items_of,
    local_imports,
    nested_code,
)
from distcollect.shipping.pickling import is_sent_by_name, uses_global_module
from distcollect.shipping.script import is_users_own

#: What runs although no code names it.
_IMPLICIT = {"forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__len__", "__contains__"}
#: These do not act. Code that calls a module's `train` does not call the agent's, which reads its replay buffer.
_NEVER_READ = {"train", "__init__", "__new__", "__post_init__", "__setstate__"}
#: Names lead through most of a large library that is installed from its source. Only so many imported functions and
#: classes, the nearest, are entered. `LocalActor` refuses a network that lies behind the others.
_MOST_IMPORTED = 300
NAMESPACES = (SimpleNamespace, argparse.Namespace)
#: The standard library's classes that only hold things. Its others are loggers, queues, files and the like.
_HOLDERS = (
    *(dict, list, tuple, collections.deque, collections.UserDict, collections.UserList),
    *(*NAMESPACES, functools.partial, functools.cached_property),
    *(MethodType, staticmethod, classmethod, property),
)
#: A policy may hold the very env that is stepped, or what trains it. Their state is not the policy's, but for
#: the running statistics of a normalising wrapper, if the policy reads them.
_OTHERS_STATE = {"Env", "EnvBase", "VectorEnv", "VecEnv", "AECEnv", "ParallelEnv", "Environment", "Optimizer"}
RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_SMALL_BYTES, _SMALL_ITEMS = 4096, 64


@dataclass(kw_only=True, eq=False)
class Part:
    """An object, module, function or class that a policy holds. One that it holds twice has the first path to it."""

    thing: Any
    path: Path
    #: Whether the policy's code names every step of `path`, or else may reach it in some other way.
    is_read: bool
    #: Whether it is an env, or is reached through one.
    is_envs: bool
    children: dict[Step, Part] = field(default_factory=dict)
    #: Each part through which the policy's code reaches this one, with the step.
    holders: list[tuple[Part, Step]] = field(default_factory=list, repr=False)

    @functools.cached_property
    def is_imported(self) -> bool:
        """Whether another process imports its own, so that its entries do not travel in the policy's pickle."""
        is_code = isinstance(self.thing, type | FunctionType)
        return isinstance(self.thing, ModuleType) or (is_code and is_sent_by_name(self.thing))


class Parts:
    """The parts of a policy, as they are when this is made.

    Of a class or a Python module, only those entries count that the policy's code names. An object's other attributes
    count too, unless they are large: an agent's replay buffer is no part of what acts.
    """

    def __init__(self, policy: Any) -> None:
        self.all: list[Part] = []
        #: The first path to each network and parameter, by its id.
        self.paths: dict[int, Path] = {}
        self._names, self._reflects = set(_IMPLICIT), False
        self._code: dict[CodeType, None] = {}
        self._by_id: dict[int, Part] = {}
        self._classes: set[type] = set()
        #: The entries to visit, each with its owner.
        self._queue: collections.deque[tuple[Part | None, Step, Any]] = collections.deque()
        #: By name, the entries and the libraries' methods that wait until some code has that name.
        self._waiting: dict[Step, list[tuple[Part | None, Step, Any]]] = collections.defaultdict(list)
        #: See `bytecode.uses`.
        self._uses: set[tuple[str, str | None]] = {(bytecode.ANYTHING, name) for name in _IMPLICIT}
        #: The user's methods whose names the code has, but perhaps for other objects: `td.update` is not the agent's.
        self._methods: list[tuple[Part, Step, Any]] = []
        self._is_reading, self._imported = True, 0
        self._visit(policy, ())
        self._visit_queued()
        while self._visit_called_methods():
            self._visit_queued()
        self._is_reading = False
        for owner, step, value in itertools.chain.from_iterable(self._waiting.values()):
            if owner and not (owner.is_envs or isinstance(owner.thing, type | ModuleType)) and is_small(value):
                self._queue.append((owner, step, value))
        self._visit_queued()

    def counted(self, part: Part, thing: Any) -> dict[Step, Any]:
        """The entries that count of `thing`, which is `part.thing` or has taken its place."""
        return {step: value for step, value in _entries(thing).items() if self._counts(part, step, value)}

    def _counts(self, part: Part, step: Step, value: Any) -> bool:
        if isinstance(part.thing, type | ModuleType):
            return step in self._names and not str(step).startswith("__")
        if isinstance(part.thing, FunctionType) and not _has_own_variables(part):
            return False
        if part.is_read and (self._reflects or not self._needs_naming(part, step, value)):
            return True
        return not isinstance(part.thing, FunctionType) and is_small(value)

    def names(self, step: Step) -> bool:
        """Whether the policy's code has this name."""
        return step in self._names

    def assigns(self, part: Part, step: Step) -> bool:
        """Whether the policy's code assigns to this entry, as far as names tell."""
        return _is_among(self._assigned, part, step)

    def fills(self, part: Part, step: Step) -> bool:
        """Whether it puts items into the container that this entry holds."""
        return _is_among(self._filled, part, step)

    @functools.cached_property
    def _assigned(self) -> frozenset[str]:
        return frozenset().union(*map(bytecode.assigned, self._code))

    @functools.cached_property
    def _filled(self) -> frozenset[str]:
        return frozenset().union(*map(bytecode.filled, self._code))

    def _needs_naming(self, part: Part, step: Step, value: Any) -> bool:
        """Whether the entry is one that code can only reach by a name, and none that was found so far does."""
        if step in self._names or isinstance(value, nn.Module | nn.Parameter) or step in FORWARD_HOOKS:
            return False
        if is_import(step):
            return False
        if isinstance(part.thing, FunctionType):
            return not callable(value)
        return not isinstance(part.thing, _HOLDERS) or isinstance(part.thing, NAMESPACES)

    def _visit_queued(self) -> None:
        while self._queue:
            owner, step, value = self._queue.popleft()
            if owner is None:
                self._read_library_method(value)
            elif isinstance(owner.thing, type) and (inspect.isroutine(value) or isinstance(value, property)):
                self._methods.append((owner, step, value))
            else:
                self._visit_entry(owner, step, value)

    def _visit_entry(self, owner: Part, step: Step, value: Any) -> None:
        is_method = isinstance(owner.thing, type) or step == "__func__"
        if (child := self._visit(value, (*owner.path, step), is_method=is_method, is_envs=owner.is_envs)) is not None:
            owner.children[step] = child
            child.holders += [(owner, step)] if self._is_reading else []

    def _visit_called_methods(self) -> bool:
        """Visit those that the code may call on an object of their class. Returns whether there was one."""
        methods, self._methods = self._methods, []
        known_as = {owner: _known_as(owner) for owner in {owner for owner, _, _ in methods}}
        for owner, step, value in methods:
            names = known_as[owner]
            if self._reflects or None in names or any((n, use) in self._uses for n in names for use in (step, None)):
                self._visit_entry(owner, step, value)
            else:
                self._methods.append((owner, step, value))
        return len(self._methods) < len(methods)

    def _visit(self, thing: Any, path: Path, *, is_method: bool = False, is_envs: bool = False) -> Part | None:
        if id(thing) in self._by_id:
            return self._by_id[id(thing)]
        if isinstance(thing, nn.Module | nn.Parameter):
            self.paths.setdefault(id(thing), path)
        is_envs |= _is_others(thing)
        if not _is_entered(thing) or (is_envs and not self._is_reading):
            return None
        part = Part(thing=thing, path=path, is_read=self._is_reading, is_envs=is_envs)
        self._imported += part.is_imported
        if part.is_imported and self._imported > _MOST_IMPORTED:
            self._read_library_method(thing)
            return None
        self._by_id[id(thing)] = part
        self.all.append(part)
        original = unwrapped(thing)
        if isinstance(original, FunctionType):
            self._read(original, is_own=is_users_own(original), is_method=is_method)
        elif isinstance(original, type):
            self._queue.extend((part, base.__name__, base) for base in original.__bases__)
            self._note_library_methods(original)
        elif not isinstance(original, ModuleType):
            self._queue.append((part, "__class__", class_of(original)))
            self._note_library_methods(class_of(original))
        if isinstance(original, TensorDictModule) and isinstance(method := getattr(original, "method", None), str):
            self._uses.add(("module", method))
            self._note_names({method})
        is_namespace = isinstance(thing, type | ModuleType)
        for step, value in _entries(thing).items():
            if isinstance(thing, FunctionType) and not _has_own_variables(part) and not callable(value):
                continue
            waits = step not in self._names if is_namespace else self._needs_naming(part, step, value)
            if not waits if self._is_reading or is_namespace else is_small(value):
                self._queue.append((part, step, value))
            elif self._is_reading:
                self._waiting[step].append((part, step, value))
        return part

    def _note_library_methods(self, cls: type) -> None:
        for base in cls.__mro__ if self._is_reading else ():
            if base not in self._classes and base is not nn.Module and not is_standard(base):
                self._classes.add(base)
                for name, member in () if is_users_own(base) else vars(base).items():
                    (self._queue if name in self._names else self._waiting[name]).append((None, name, member))

    def _read_library_method(self, member: Any) -> None:
        if isinstance(member, staticmethod | classmethod | property):
            member = entries(member)["__func__"]
        if isinstance(member, FunctionType):
            for function in (member, inspect.unwrap(member)):
                if isinstance(function, FunctionType):
                    self._read(function, is_own=False, is_method=True)

    def _read(self, function: FunctionType, *, is_own: bool, is_method: bool) -> None:
        if not self._is_reading:
            return
        if not str(function.__module__).startswith("tensordict."):  # which only calls the module that it wraps
            self._uses.update(bytecode.uses(function, is_method=is_method))
        for each in nested_code(function.__code__):
            self._code[each] = None
            self._reflects |= is_own and bytecode.reflects(each)
            texts = {constant for constant in each.co_consts if isinstance(constant, str)}
            self._note_names(texts | (bytecode.loaded(each) if is_own else {*each.co_names, *each.co_freevars}))

    def _note_names(self, names: set[str]) -> None:
        for name in sorted(names - self._names - _NEVER_READ):
            self._names.add(name)
            self._queue.extend(self._waiting.pop(name, ()))


def _known_as(part: Part) -> set[Step | None]:
    """The names by which code may refer to this object, or to this class and its objects. None is for an item."""
    cls = part.thing if isinstance(part.thing, type) else class_of(part.thing)
    names: set[Step | None] = {bytecode.ANYTHING, *(base.__name__ for base in cls.__mro__)}
    names |= {"module"} if is_replicated(part.thing) else set()
    for owner, step in part.holders:
        is_base = isinstance(owner.thing, type) and any(base is part.thing for base in owner.thing.__bases__)
        names |= _known_as(owner) if is_base or step == "__class__" else set()
        names.add(None if has_items(owner.thing) else step)
    return names


def has_items(thing: Any) -> bool:
    """Whether code reaches what `thing` holds without naming it."""
    return isinstance(thing, functools.partial) or hasattr(type(thing), "__getitem__")


def _is_among(names: frozenset[str], part: Part, step: Step) -> bool:
    return step in names or (not part.is_imported and f"self.{step}" in names)


def _entries(thing: Any) -> dict[Step, Any]:
    """With what the user's function imports, and less the global variables of a library's and the state of an env."""
    found, function = entries(thing), unwrapped(thing)
    if _is_others(thing):
        return {
            step: value
            for step, value in found.items()
            if _is_statistics(value) or (step in ("env", "venv") and _is_others(value) and _entries(value))
        }
    if isinstance(function, FunctionType) and is_users_own(function):
        found |= local_imports(function)
    elif isinstance(function, FunctionType) and not uses_global_module(function):
        for name in global_variables(function):
            del found[name]
    return found


def _is_others(thing: Any) -> bool:
    return any(base.__name__ in _OTHERS_STATE for base in type(thing).__mro__)


def _is_statistics(value: Any) -> bool:
    """As gymnasium and Stable-Baselines3 keep them: one object, or one for each entry of an observation."""
    items = value.values() if type(value) is dict else [value]
    return any(type(item).__name__ == "RunningMeanStd" for item in items)


def _has_own_variables(function: Part) -> bool:
    """False for a library's function, such as a decorator's wrapper, whose variables all its callers share."""
    return is_users_own(unwrapped(function.thing)) or not function.is_imported


def _is_entered(thing: Any) -> bool:
    if isinstance(thing, type | ModuleType):
        return is_users_own(thing)
    if isinstance(thing, FunctionType):
        return True
    if isinstance(thing, torch.Tensor | np.ndarray) or plain.is_plain(thing):
        return False
    cls = type(thing)
    if isinstance(thing, _HOLDERS):
        return True
    if _is_others(thing):
        return bool(_entries(thing))
    if isinstance(thing, nn.Module) or is_users_own(cls):
        return True
    if is_standard(cls):
        return "__wrapped__" in entries(thing)  # as for `functools.cache`
    is_ours = cls.__module__.startswith("distcollect.")
    return not is_ours and not any(isinstance(value, RESOURCES) for value in entries(thing).values())


def is_standard(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in sys.stdlib_module_names


def is_small(value: Any, depth: int = 0) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() <= _SMALL_BYTES
    if isinstance(value, np.ndarray) or plain.is_jax_array(value):
        return bool(value.nbytes <= _SMALL_BYTES)
    value = items_of(value) if isinstance(value, dict) and type(value) is not dict else value
    if isinstance(value, dict | list | tuple | set | collections.deque) and (len(value) > _SMALL_ITEMS or depth > 2):
        return False
    return all(is_small(part, depth + 1) for part in plain.parts_of(value))
