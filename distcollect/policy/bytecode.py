"""What a function's bytecode tells without running it: the names that it reads, on what, and those that it changes."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import NamedTuple

from distcollect.policy.entries import entries, nested_code

#: Stands for an object of which nothing is known.
ANYTHING = ""
#: The user's code may read any attribute through these.
_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_ADDS_ITEMS = ("append", "appendleft", "extend")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


class _Instruction(NamedTuple):
    op: str
    arg: object = None


def _instructions(code: CodeType) -> list[_Instruction]:
    """In the same form under every Python. Those from 3.13 join two uses of local variables in one."""
    found: list[_Instruction] = []
    for each in dis.get_instructions(code):
        if "_FAST" in each.opname:
            ops = (f"{word}_FAST" for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE"))
            found += map(_Instruction, ops, each.argval if isinstance(each.argval, tuple) else [each.argval])
        elif each.opname == "RETURN_CONST":
            found += [_Instruction("LOAD_CONST", each.argval), _Instruction("RETURN_VALUE")]
        elif each.opname == "LOAD_ATTR" and found[-1].op in ("COPY", "DUP_TOP"):  # as in `self.steps += 1`
            found[-1] = _Instruction(each.opname, each.argval)
        elif each.opname != "EXTENDED_ARG":
            found.append(_Instruction(each.opname, each.argval))
    return found


@functools.lru_cache(maxsize=4096)
def loaded(code: CodeType) -> frozenset[str]:
    """The variables and attributes that `code` reads. A list that it only appends to, such as a log, is not read."""
    return frozenset(
        name
        for load, following in itertools.pairwise(_instructions(code))
        if load.op.startswith(("LOAD_", "IMPORT_FROM")) and load.op != "LOAD_CLOSURE" and following.arg != "append"
        for name in (load.arg if isinstance(load.arg, tuple) else [load.arg])
        if isinstance(name, str)
    )


@functools.lru_cache(maxsize=4096)
def reflects(code: CodeType) -> bool:
    """Whether `code` may read attributes that it does not name. `getattr(self, "name", None)` names one."""
    steps = [each for each in _instructions(code) if each.op not in ("LOAD_ATTR", "PUSH_NULL")]
    for place, each in enumerate(steps):
        if each == _Instruction("LOAD_GLOBAL", "getattr"):
            name, after = (step.op for step in (*steps, each, each)[place + 2 : place + 4])
            if name != "LOAD_CONST" or not ("CONST" in after or "CALL" in after):
                return True
    return not _REFLECTION.isdisjoint(loaded(code))


@functools.lru_cache(maxsize=4096)
def assigned(code: CodeType) -> frozenset[str]:
    """Such as "total" for a global variable or for `config.total`, and "self.total"."""
    return frozenset(
        _named(before, store)
        for before, store in itertools.pairwise(_instructions(code))
        if store.op in ("STORE_ATTR", "STORE_GLOBAL") or (store.op == "STORE_DEREF" and store.arg in code.co_freevars)
    )


@functools.lru_cache(maxsize=4096)
def filled(code: CodeType) -> frozenset[str]:
    """The containers that `code` appends to or sets an item of, named as by `assigned`."""
    steps = _instructions(code)
    return frozenset(
        _named(before, load)
        for before, load, following, last in zip(steps, steps[1:], steps[2:], steps[3:], strict=False)
        if load.op in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
        and ((following.op in _ATTRIBUTES and following.arg in _ADDS_ITEMS) or last.op == "STORE_SUBSCR")
    )


def _named(before: _Instruction, use: _Instruction) -> str:
    return f"self.{use.arg}" if use.op.endswith("_ATTR") and before.arg == "self" else str(use.arg)


@functools.lru_cache(maxsize=4096)
def returns_something(code: CodeType) -> bool:
    pairs = itertools.pairwise(_instructions(code))
    return any(each.op == "RETURN_VALUE" and before != ("LOAD_CONST", None) for before, each in pairs)


def uses(function: FunctionType, *, is_method: bool) -> Collection[tuple[str, str | None]]:
    """What the function does with the objects that it has names for.

    `self.norm.update(x)` gives `("norm", "update")`, and `("Agent", "norm")` in a method of that class. `f(self.norm)`
    gives `("norm", None)`: the object is handed on, and may be used under any name. Local variables give nothing.
    """
    code, scope = function.__code__, function.__qualname__.split(".")[-2:-1]
    names = {str(name): str(name) for name in entries(function)}
    for first in code.co_varnames[: min(1, code.co_argcount)]:
        if first in ("self", "cls"):
            names[first] = names["super"] = ANYTHING if scope in ([], ["<locals>"]) else scope[0]
        elif is_method:
            names[first] = names["super"] = ANYTHING
    found: set[tuple[str, str | None]] = set()
    for each in nested_code(code):
        for is_variable, name, attribute in _uses(each):
            if not is_variable or name in names:
                found.add((names[name] if is_variable else name, attribute))
    return found


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> frozenset[tuple[bool, str, str | None]]:
    """Each name that is loaded, after whether it is a variable, and before the attribute that is taken of it."""
    steps, found = _instructions(code), set[tuple[bool, str, str | None]]()
    for place, (load, then) in enumerate(itertools.pairwise(steps)):
        if load == _Instruction("LOAD_GLOBAL", "super"):
            then = next((each for each in steps[place:] if each.op in _ATTRIBUTES), then)
        if load.op in (*_VARIABLES, *_ATTRIBUTES, "IMPORT_FROM"):
            attribute = str(then.arg) if then.op in (*_ATTRIBUTES, "STORE_ATTR") else None
            found.add((load.op in _VARIABLES, str(load.arg), attribute))
    return frozenset(found)
