"""Saves the state that a policy keeps in its attributes, variables and buffers, and puts it back in place."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from distcollect.data import plain
from distcollect.policy.entries import MISSING, Step, entries, items_of, put
from distcollect.policy.parts import RESOURCES, Part, Parts
from distcollect.policy.tensors import overwrite
from distcollect.shipping.generators import Generator

#: A policy may keep these once it has made them: a generator is seeded for each group, and a file stays open.
_KEPT = (Generator, np.random.Generator, *RESOURCES)


class SavedState:
    """As a context, it restores the state on the way out.

    It copies no parameter, no array over `most_bytes`, and no container over `most_items`.
    """

    def __init__(self, parts: Parts, *, most_bytes: float = math.inf, most_items: float = math.inf) -> None:
        self._most_bytes, self._most_items = most_bytes, most_items
        self._restorers: list[Callable[[], None]] = []
        self._seen: set[int] = set()
        for part in (part for part in parts.all if not part.is_envs):
            held = parts.counted(part, part.thing)
            if isinstance(part.thing, dict | list | collections.deque):
                self._save_value(part.thing)
            elif not isinstance(part.thing, tuple):
                iterators = {step: each for step, value in held.items() if (each := _copy_of_iterator(value))}
                self._restorers.append(functools.partial(_restore_entries, parts, part, entries(part.thing), iterators))
            for value in held.values():
                self._save_value(value)
            for buffer in part.thing.buffers(recurse=False) if isinstance(part.thing, nn.Module) else ():
                self._save_value(buffer)

    def _save_value(self, value: Any) -> None:
        if id(value) in self._seen or plain.are_scalars([value]):
            return
        self._seen.add(id(value))
        if isinstance(value, dict | list | tuple | set | frozenset) and len(value) > self._most_items:
            return
        if isinstance(value, torch.Tensor):
            is_too_large = value.numel() * value.element_size() > self._most_bytes
            if not (isinstance(value, nn.Parameter) or value.is_meta or is_too_large):
                self._restorers.append(functools.partial(_restore_tensor, value, value.detach().clone()))
        elif type(value) is np.ndarray:
            if value.flags.writeable and value.nbytes <= self._most_bytes:
                self._restorers.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, dict | list | set | collections.deque):
            self._restorers.append(functools.partial(_refill, value, _contents(value)))
        if not plain.are_scalars(parts := plain.parts_of(value)):
            for part in parts:
                self._save_value(part)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


def _restore_entries(parts: Parts, part: Part, saved: dict[Step, Any], iterators: dict[Step, Any]) -> None:
    now = entries(part.thing)
    changed = [
        step for step in (*saved, *now.keys() - saved.keys()) if saved.get(step, MISSING) is not now.get(step, MISSING)
    ]
    counted = parts.counted(part, part.thing) if changed else {}
    for step in changed:
        old, new = saved.get(step, MISSING), now.get(step, MISSING)
        was_just_made = isinstance(new, _KEPT) and (old is None or old is MISSING)
        if not was_just_made and (step in counted or (new is MISSING and parts.names(step))):
            put(part.thing, step, old)
    for step, iterator in iterators.items():
        put(part.thing, step, copy.deepcopy(iterator))


def _copy_of_iterator(value: Any) -> Any:
    """An iterator such as `itertools.cycle` cannot be wound back, so a copy takes its place."""
    if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
        with contextlib.suppress(TypeError):  # a generator
            return copy.deepcopy(value)
    return None


def _restore_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    can_compare = tensor.layout is torch.strided and not tensor.is_nested
    if not (can_compare and torch.equal(tensor, saved)):  # a needless write would spoil a backward pass of the script's
        overwrite(tensor, saved, saved.device)


def _refill(container: Any, saved: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(saved) and all(map(operator.is_, now, saved)):
        return
    container.clear()
    if isinstance(container, dict):
        count = len(saved) // 2
        for key, value in zip(saved[:count], saved[count:], strict=True):  # a `Counter`'s own `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)


def _contents(container: Any) -> list[Any]:
    """Those of a dict are its keys, and then its values."""
    if not isinstance(container, dict):
        return list(container)
    items = container if type(container) is dict else items_of(container)
    return [*items, *items.values()]
