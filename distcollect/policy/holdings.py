"""What a policy holds: its tensors by name, its plain values and its modes.

Where those lie is settled once. What lies there is looked up whenever it is asked for, since a script may put a new
object in the place of an old one.
"""

from __future__ import annotations

import collections
import functools
import numbers
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from distcollect.compat.modules import class_of, unwrapped
from distcollect.data import plain
from distcollect.policy import networks as nets
from distcollect.policy.configs import Instance, config_values
from distcollect.policy.entries import MISSING, Path, Step, entries, follow, items_of
from distcollect.policy.networks import Format2Finder, ModuleFinder, Network, Networks, acting_hooks
from distcollect.policy.parts import NAMESPACES, Part, Parts, has_items, is_standard
from distcollect.shipping.generators import Generator

_ADVICE = (
    "and a push carries only weights and plain values: give the policy all its parts first, and choose among them by a "
    "value, such as an index"
)
#: Tensors are pushed or refused by their names, and each worker has devices and generators of its own.
_WITHOUT_KIND = (torch.Tensor, torch.device, Generator, np.random.Generator)
#: The standard library's values that are not plain.
_OTHER_VALUES = (range, slice, numbers.Number)


@dataclass(kw_only=True)
class Variable:
    """An entry of `owner`, with a value for it."""

    owner: Any
    step: Step
    value: Any


class Holdings:
    """The one description of a policy, which pushes, checkpoints and the workers' copies all go by."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.parts = Parts(policy)
        #: The variables of imported code that hold networks. A pickle of the policy leaves them behind.
        self.imported = list(self._imported_networks())
        found = ModuleFinder([policy, *(variable.value for variable in self.imported)]).found
        #: Where each network lies. One that no path leads to, as in a set, stands here itself.
        self._places = self._name_networks(found.values())
        self._kinds = {
            (part, step): kind
            for part in self.parts.all
            for step, value in self.parts.counted(part, part.thing).items()
            if (kind := _kind(value)) is not None
        }
        self._links = list(self._second_paths())
        self._hooks = acting_hooks(self.networks())
        #: The flags and caches of imported code, such as `_ready = False` and `_client = None`, that it sets itself.
        self._own_flags = {
            (part, step)
            for part in self.parts.all
            for step, value in (entries(part.thing).items() if part.is_imported else ())
            if not isinstance(value, numbers.Real) or isinstance(value, bool)
            if self.parts.assigns(part, step)
        }
        #: The attributes and items that have had a plain value, and that the script may delete.
        self._deletable: dict[Part, set[Step]] = collections.defaultdict(set)
        if any(map(nn.parameter.is_lazy, self.tensors().values())):
            raise ValueError("policy has uninitialised lazy parameters: call it once before making the collector")

    def _imported_networks(self) -> Iterator[Variable]:
        for part in self.parts.all:
            for step, value in entries(part.thing).items() if part.is_imported else ():
                is_reached = step in part.children or (id(value) in self.parts.paths and self.parts.names(step))
                if is_reached and ModuleFinder(value).found:
                    yield Variable(owner=part.thing, step=step, value=value)

    def _second_paths(self) -> Iterator[tuple[Part, Step, Part]]:
        """The entries that the code reads and that lead to an object which is pushed by another path."""
        for part in self.parts.all:
            for step, child in part.children.items():
                is_used = part.is_read and (self.parts.names(step) or step == "__self__" or has_items(part.thing))
                can_change = not isinstance(child.thing, tuple | type | FunctionType | ModuleType)
                if child.path != (*part.path, step) and is_used and can_change and not self.parts.assigns(part, step):
                    yield part, step, child

    def _name_networks(self, found: Iterable[Network]) -> dict[str, Path | Network]:
        paths = self.parts.paths
        others = [each for each in nets.outermost(found) if each is not self.policy]
        places: dict[str, Path | Network] = {"": ()} if isinstance(self.policy, nn.Module) else {}
        if not places and len(others) == 1 and isinstance(others[0], nn.Module):
            return {"": paths.get(id(others[0]), others[0])}
        for network in sorted(others, key=lambda each: str(paths.get(id(each), "~"))):
            path = paths.get(id(network))
            name = "unnamed" if path is None else format_path(path)
            while name in places:
                name += "_"
            places[name] = network if path is None else path
        return places

    # Tensors and modes.

    def networks(self) -> Networks:
        found = {
            name: functools.reduce(follow, place, self.policy) if isinstance(place, tuple) else place
            for name, place in self._places.items()
        }
        for name, network in found.items():
            if not isinstance(network, Network):
                raise _changed(self._places[name])  # type: ignore[arg-type]
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        return nets.tensors_of(self.networks())

    def in_eval_mode(self) -> set[str]:
        return {name for name, module in nets.modules_of(self.networks()).items() if not module.training}

    @functools.cached_property
    def _direct(self) -> list[Network]:
        """The networks that the policy refers to directly, rather than through imported code or a wrapped function."""
        return list(Format2Finder(self.policy).found.values())

    @functools.cached_property
    def main(self) -> str | None:
        """The network that a pushed module or state dict stands for: the policy, or its only direct one."""
        if "" in self._places:
            return ""
        direct = nets.outermost(self._direct)
        is_alone = len(direct) == 1 and isinstance(direct[0], nn.Module)
        return next((name for name, each in self.networks().items() if is_alone and each is direct[0]), None)

    def main_path(self) -> Path | None:
        place = None if self.main is None else self._places[self.main]
        return place if isinstance(place, tuple) else None

    @functools.cached_property
    def unregistered(self) -> set[str]:
        """The tensors that a whole state dict lacks, such as those of modules in a plain list or in imported code."""
        listed = self._direct if self.main is None else [self.networks()[self.main]]
        ids = {id(tensor) for network in listed for tensor in nets.tensors_of({"any": network}).values()}
        return {name for name, tensor in self.tensors().items() if id(tensor) not in ids}

    def numbered(self) -> Networks:
        """The networks beside the policy itself as checkpoints of formats 1 and 2 name them, by the pickle's order."""
        known = set(map(id, nets.parts_of(self.policy))) if isinstance(self.policy, nn.Module) else set()
        numbered: dict[str, Network] = {}
        for network in self._direct:
            if id(network) not in known:
                numbered[f"closure{len(numbered)}"] = network
                known.update(map(id, nets.parts_of(network)))
        return numbered

    # Plain values.

    def values(self) -> dict[Path, Any]:
        """Raises a `ValueError` if the script has changed something that acts and is no plain value.

        A config in a variable of imported code is there as an `Instance` with all its values, since a worker may not
        have made its own yet. An entry that the script has deleted is there as `MISSING`.

        Two things that the policy's own code assigns are each process's own, and so are left out: a flag of imported
        code, and an activation that a call for the loss has left behind.
        """
        found: dict[Path, Any] = {}
        networks = self.networks()
        weight_ids = set(map(id, nets.tensors_of(networks).values()))
        things = dict.fromkeys(self.parts.all[:1], self.policy)
        for part in self.parts.all:  # each comes after the one that holds it
            if (thing := things.get(part, MISSING)) is MISSING:
                continue
            held = self.parts.counted(part, thing)
            for step, child in part.children.items():
                if child.path == (*part.path, step):
                    value = held[step] if step in held else follow(thing, step)
                    if class_of(value) is class_of(child.thing):
                        things[child] = value
            for step, value in held.items():
                if not plain.is_plain(value, weight_ids=weight_ids):
                    self._require_same_kind(part, step, value)
                    config = config_values(value, weight_ids=weight_ids) if part.is_imported else {}
                    if not any(map(_has_gradient, config.values())):
                        found |= {(*part.path, step, *path): each for path, each in config.items()}
                elif (part, step) not in self._own_flags and not self._is_activation(part, step, value):
                    found[(*part.path, step)] = value
                    self._kinds.pop((part, step), None)  # an object that was here cannot be brought back
                    if not isinstance(thing, FunctionType | ModuleType):  # `del table` frees the learner's memory
                        self._deletable[part].add(step)
            for step in self._deletable[part] - held.keys():
                if step not in entries(thing):
                    found[(*part.path, step)] = MISSING
        self._require_same_links(things)
        self._require_same_hooks(acting_hooks(networks))
        return found

    def _is_activation(self, part: Part, step: Step, value: Any) -> bool:
        return (self.parts.assigns(part, step) or self.parts.fills(part, step)) and _has_gradient(value)

    def left_behind(self) -> set[Path]:
        """The objects in variables of imported code, such as a `config`. A worker's own lack the script's changes."""
        shipped = {id(variable.value) for variable in self.imported}
        found: set[Part] = set()
        for part in self.parts.all:
            if part.is_imported or part in found:
                children = (child for child in part.children.values() if child.path[:-1] == part.path)
                found.update(child for child in children if not child.is_imported and id(child.thing) not in shipped)
        configs = {path for path, value in self.values().items() if isinstance(value, Instance)}
        return configs | {part.path for part in found if not isinstance(part.thing, FunctionType)}

    def _require_same_kind(self, part: Part, step: Step, value: Any) -> None:
        before = self._kinds.get((part, step))
        is_used = part.is_read and (self.parts.names(step) or (isinstance(value, nn.Module) and str(step).isdigit()))
        is_its_own = self.parts.assigns(part, step) or self.parts.fills(part, step)
        if is_used and not is_its_own and _kind(value) != before:
            raise _changed((*part.path, step))

    def _require_same_links(self, things: dict[Part, Any]) -> None:
        for part, step, child in self._links:
            value = follow(things.get(part, MISSING), step)
            if value is not MISSING and value is not things.get(child, value) and not plain.is_plain(value):
                raise _changed((*part.path, step))

    def _require_same_hooks(self, hooks: collections.Counter[str]) -> None:
        for name in (hooks - self._hooks) + (self._hooks - hooks):
            raise ValueError(f"{name} has come or gone since the collector was made, {_ADVICE}")


def format_path(path: Path) -> str:
    """A path as the script would write it, more or less."""
    return ".".join(str(step) for step in path if step not in ("__self__", "__func__", "__class__", "__wrapped__"))


def _has_gradient(value: Any) -> bool:
    return getattr(value, "grad_fn", None) is not None or any(map(_has_gradient, plain.parts_of(value)))


def _changed(path: Path) -> ValueError:
    return ValueError(
        f"the policy's {format_path(path)!r} holds other objects than when the collector was made, {_ADVICE}"
    )


def _kind(value: Any, depth: int = 0) -> Hashable:
    """What tells the code that `value` runs. It is None for plain values, loggers, files and such."""
    value = unwrapped(value)
    if isinstance(value, dict | list | tuple | collections.deque):
        items: Collection[Any] = () if depth > 2 else items_of(value).values() if isinstance(value, dict) else value
        kinds = tuple(kind for item in items if (kind := _kind(item, depth + 1)) is not None)
        return (kinds or None) if plain.is_container(value) else (type(value).__qualname__, kinds)
    if isinstance(value, FunctionType | MethodType):
        return getattr(value, "__code__", None)
    cls = class_of(value)
    if isinstance(value, nn.Parameter) or callable(value):
        return getattr(value, "__qualname__", None) if isinstance(value, type | type(len)) else cls.__qualname__
    if isinstance(value, _WITHOUT_KIND) or plain.is_plain(value) or cls.__name__.endswith("Logger"):
        return None
    if isinstance(value, _OTHER_VALUES):
        return repr(value)
    if is_standard(cls) and not isinstance(value, (*NAMESPACES, collections.UserDict, collections.UserList)):
        return None
    is_hidden = cls.__eq__ is object.__eq__ and not hasattr(value, "__dict__") and not hasattr(cls, "__slots__")
    return value if is_hidden else cls.__qualname__  # no push reaches the state of an object that is written in C
