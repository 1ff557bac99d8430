"""tensordict's containers and modules."""

from __future__ import annotations

import copyreg
import inspect
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from distcollect.compat import private_api


def unchecked_tensordict(
    entries: dict[str, Any], batch_size: tuple[int, ...], device: torch.device | None, names: list[str | None] | None
) -> TensorDict:
    """A TensorDict of entries whose shapes are known to be right."""
    size, own_names = torch.Size(batch_size), names and list(names)
    try:
        # The public constructor checks every leaf again, which would double the learner's cost per batch.
        return TensorDict._new_unsafe(entries, size, device, names=own_names, nested=False)
    except (AttributeError, TypeError):
        return TensorDict(entries, batch_size=size, device=device, names=own_names)


# The arguments of TensorDictModule that `only_calls_its_module` looks at, or that make no difference to its answer.
_KNOWN_MODULE_ARGUMENTS = {"self", "module", "in_keys", "out_keys", "out_to_in_map", "inplace", "strict"}
_KNOWN_MODULE_ARGUMENTS |= {"method", "method_kwargs", "get_kwargs"}


def only_calls_its_module(policy: Any) -> bool:
    """Whether `policy` is a `TensorDictModule` that does nothing but pass its inputs to its module, in order.

    The answer is False whenever that is not certain. The caller then calls the policy itself, which is only slower.
    """
    if type(policy) is not TensorDictModule or "forward" in vars(policy):
        return False
    if not inspect.signature(TensorDictModule.__init__).parameters.keys() <= _KNOWN_MODULE_ARGUMENTS:
        return False
    extras = ("_forward_hooks", "_forward_pre_hooks", "_kwargs", "_get_kwargs", "method", "method_kwargs")
    return all(name in vars(policy) and not vars(policy)[name] for name in extras)


def reduce_tensordict_module(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle a `TensorDictModule` around a function. By itself it hides that, and its networks, in bytes."""
    is_stock = isinstance(obj, TensorDictModule) and type(obj).__getstate__ is TensorDictModule.__getstate__
    if not (is_stock and type(obj).__setstate__ is TensorDictModule.__setstate__ and "module" in vars(obj)):
        return None
    return copyreg.__newobj__, (type(obj),), dict(vars(obj)), None, None, _set_attributes  # type: ignore[attr-defined]


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


class _LazyEntries(dict[str, Any]):
    """Takes the place of the dict inside a TensorDict. See `call_with_lazy_entries`."""

    __slots__ = ("asked", "make", "waiting")
    asked: set[str]
    make: Callable[[str], Any]
    waiting: set[str]

    def _add(self, name: str) -> None:
        if not dict.__contains__(self, name):
            self[name] = self.make(name)

    def _with_all(self) -> Any:
        for name in sorted(self.waiting):
            self._add(name)
        return super()

    def _ask(self, name: Any) -> None:
        if name in self.waiting:
            self.asked.add(name)
            self._add(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._ask(name)
        return dict.get(self, name, default)

    def pop(self, name: str, /, *default: Any) -> Any:
        self._ask(name)
        return dict.pop(self, name, *default)

    def __getitem__(self, name: str) -> Any:
        self._ask(name)
        return dict.__getitem__(self, name)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __contains__(self, name: object) -> bool:
        self._ask(name)
        return dict.__contains__(self, name)

    def __iter__(self) -> Any:
        return self._with_all().__iter__()

    def keys(self) -> Any:
        return self._with_all().keys()

    def values(self) -> Any:
        return self._with_all().values()

    def items(self) -> Any:
        return self._with_all().items()

    def copy(self) -> Any:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def call_with_lazy_entries(
    function: Callable[[Any], Any], td: Any, waiting: set[str], make: Callable[[str], Any], asked: set[str]
) -> Any:
    """`function(td)`, during which `td` gets an entry of `waiting` from `make` as soon as it is looked for.

    To list or to copy the entries is to look for all of them. One that is first sought by name is added to `asked`.
    `make` must take the name out of `waiting`.
    """
    with private_api("tensordict", "calling a policy"):
        entries = td._tensordict = _LazyEntries(td._tensordict)
    entries.waiting, entries.make, entries.asked = waiting, make, asked
    try:
        return function(td)
    finally:
        entries.waiting = set()
        if td._tensordict is entries:
            td._tensordict = dict(dict.items(entries))
