"""Decides what a push supplies, from what the user gave, and checks it against the policies that are to take it."""

from __future__ import annotations

import collections
import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from distcollect.compat.parallel import is_sharded
from distcollect.data import plain
from distcollect.data.arrays import leaves
from distcollect.data.weights import Form, Snapshot, Supplied, digest
from distcollect.policy import networks as nets
from distcollect.policy import values
from distcollect.policy.entries import Path
from distcollect.policy.holdings import Holdings, format_path
from distcollect.policy.networks import uncompiled
from distcollect.policy.values import StoredValue

T = TypeVar("T")
_MOST_NAMES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """A policy's parameters and buffers. One that several modules share is listed once, under its first name."""

    forms: Mapping[str, Form]
    #: The tensor that each other name stands for. The keys are `uncompiled`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: The tensors that a strict push may leave out, since state dicts do.
    optional: frozenset[str] = frozenset()
    #: The entries of the policy's state dict that are not weights, such as a module's extra state. Also `uncompiled`.
    ignored: frozenset[str] = frozenset()

    @staticmethod
    def of(holdings: Holdings, forms: Mapping[str, Form]) -> Catalogue:
        networks, tensors, main = holdings.networks(), holdings.tensors(), holdings.main
        first_names = {id(tensor): name for name, tensor in tensors.items()}
        bare = {} if main is None else {"": networks[main]}
        namings = (holdings.numbered(), bare, networks)  # a later one wins
        aliases = {
            uncompiled(name): first_names[id(tensor)]
            for naming in namings
            for name, tensor in nets.every_name(naming)
            if id(tensor) in first_names
        }
        aliases |= {uncompiled(name): name for name in tensors}
        modules = [each for naming in (bare, networks) for each in nets.only_modules(naming).items()]
        in_state_dicts = {
            uncompiled(nets.joined(prefix, name)) for prefix, module in modules for name in _names_in_state_dict(module)
        }
        without_values = {name for name, tensor in tensors.items() if tensor.is_meta}
        return Catalogue(
            forms=forms,
            aliases=aliases,
            optional=frozenset(nets.buffer_names(networks) | holdings.unregistered | without_values),
            ignored=frozenset(in_state_dicts - aliases.keys()),
        )

    def find(self, name: str) -> str | None:
        """The policy's own name for the tensor, if it has it."""
        if name in self.forms:
            return name
        return next((self.aliases[each] for each in _spellings(name) if each in self.aliases), None)

    def rename(self, given: Mapping[str, T]) -> dict[str, T]:
        """`given` under the policy's own names, less what is ignored. Of two for one tensor, the later counts."""
        found = ((self.find(name), name, value) for name, value in given.items())
        return {own or name: value for own, name, value in found if own or self.ignored.isdisjoint(_spellings(name))}

    def require_fit(
        self, given: Mapping[str, Form | None], *, required: Collection[str] = (), allow_unknown: bool = False
    ) -> None:
        """Raise a `ValueError` unless these entries fit, once they are renamed. None stands for a non-tensor."""
        missing = [name for name in required if name not in given]
        unknown = [] if allow_unknown else [name for name in given if name not in self.forms]
        if missing or unknown:
            advice = "" if unknown else " (a push of only some tensors needs strict=False)"
            raise _misfit(f"missing {some_names(missing)}, unknown {some_names(unknown)}{advice}")
        for name, form in given.items():
            own = self.forms.get(name, form)
            if form is None or own is None:
                if own is not None:
                    raise _misfit(f"{name!r} is not a tensor")
            elif form.shape != own.shape:
                raise _misfit(f"{name!r} has shape {list(form.shape)}, not {list(own.shape)}")
            elif form.kind != own.kind:
                raise _misfit(f"{name!r} is {form.kind}, not {own.kind}")


def _names_in_state_dict(module: nn.Module) -> list[str]:
    state = module.state_dict()
    return [*state, *dict(nets.without_ddp(module, state.items()))]


def _spellings(name: Any) -> tuple[str, ...]:
    """What a pushed name may stand for. The state dict may be that of a `DistributedDataParallel` around the policy."""
    return (uncompiled(name), uncompiled(name).removeprefix("module.")) if isinstance(name, str) else ()


def some_names(names: Collection[str]) -> str:
    shown, rest = sorted(names, key=str)[:_MOST_NAMES_SHOWN], len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else str(shown)


def _misfit(reason: str) -> ValueError:
    return ValueError(f"the weights do not fit the policy: {reason}")


@dataclass(frozen=True, kw_only=True)
class BuiltPolicy:
    """What `policy_factory` made on one worker."""

    catalogue: Catalogue
    #: As from `digests_of`.
    digests: Mapping[str, bytes]

    @staticmethod
    def of(holdings: Holdings) -> BuiltPolicy:
        tensors = holdings.tensors()
        return BuiltPolicy(
            catalogue=Catalogue.of(holdings, {name: Form.of(tensor) for name, tensor in tensors.items()}),
            digests=digests_of(holdings),
        )


def digests_of(source: Holdings | Mapping[str, Any]) -> dict[str, bytes]:
    """A hash of each of a policy's tensors, and of each plain value that holds arrays, as numpy or JAX weights do."""
    if not isinstance(source, Holdings):
        return {name: digest(each) for name, each in _by_name(source).items() if isinstance(each, torch.Tensor)}
    bare = {format_path(path): b"".join(_array_digests(value)) for path, value in source.values().items()}
    hashed = {name: hashlib.sha256(digests).digest() for name, digests in bare.items() if digests}
    return hashed | {name: digest(tensor) for name, tensor in source.tensors().items()}


def _array_digests(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield digest(value)
    elif isinstance(value, np.ndarray) or plain.is_jax_array(value):
        yield hashlib.sha256(np.asarray(value).tobytes()).digest()
    elif plain.is_container(value) and not plain.are_scalars(parts := plain.parts_of(value)):
        yield from itertools.chain.from_iterable(map(_array_digests, parts))


class BuiltPolicies:
    """Without a factory no worker reports a policy, and this does nothing.

    The engine calls `admit` and `fit` under its lock. `check` needs no lock.
    """

    def __init__(self) -> None:
        self.first: BuiltPolicy | None = None
        self._first_worker = 0
        #: The arguments of the calls to `check` that came before any worker had joined.
        self._unchecked: collections.deque[tuple[Mapping[str, Form | None], bool]] = collections.deque()
        #: For each tensor that was built unlike the first worker's, a worker on which it was.
        self._unequal: dict[str, int] = {}
        #: The tensors that workers are sent, once there is a first version. Later ones can only add to them.
        self._supplied: set[str] | None = None

    def check(self, given: Mapping[str, Form | None], *, must_be_complete: bool) -> None:
        """Raise a `ValueError` if these entries do not fit. If no worker has joined yet, `admit` raises it."""
        if self.first is None:
            self._unchecked.append((given, must_be_complete))
            return
        catalogue = self.first.catalogue
        required = catalogue.forms.keys() - catalogue.optional if must_be_complete else ()
        catalogue.require_fit(catalogue.rename(given), required=required)

    def admit(self, built: BuiltPolicy | None, *, worker: int) -> None:
        """Raise a `ValueError` if this worker would not act as the others do."""
        if built is None:
            return
        if self.first is None:
            self.first, self._first_worker = built, worker
        ours, theirs = self.first.catalogue.forms, built.catalogue.forms
        if different := [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]:
            raise ValueError(
                f"policy_factory must build the same policy every time, but those of workers {self._first_worker} and "
                f"{worker} differ in the presence, shape or dtype of {some_names(different)}"
            )
        self._unequal |= {name: worker for name in ours if built.digests[name] != self.first.digests[name]}
        self._finish_checks()

    def fit(self, version: Snapshot) -> Snapshot:
        """`version` under the workers' own names. One of them must have joined."""
        if self.first is None:
            return version
        tensors = self.first.catalogue.rename(version)
        self._supplied = set(tensors)
        self._finish_checks()
        return tensors

    def _finish_checks(self) -> None:
        while self._unchecked:
            given, must_be_complete = self._unchecked.popleft()
            self.check(given, must_be_complete=must_be_complete)
        if self._supplied is not None and (names := self._unequal.keys() - self._supplied):
            raise ValueError(
                f"policy_factory built {some_names(names)} with other values on worker {self._unequal[min(names)]} "
                f"than at first on worker {self._first_worker}, and nothing supplies them: give them in policy, or "
                "have the factory load them from one file or draw them from the global generators"
            )


class WeightSupply:
    """The learner's own weights, and the check of any others against them and against the workers' policies.

    Args:
        source: The collector's `policy`. Beside a factory, it may be a mapping of tensors.
        built: None unless a factory builds the workers' policies, which may then have more tensors than `source`.
    """

    def __init__(self, *, source: Holdings | Mapping[str, Any], built: BuiltPolicies | None) -> None:
        self._source, self._built = source, built
        #: The forms of the learner's own tensors, as they were at the start.
        self.forms = {name: Form.of(tensor) for name, tensor in self._own_tensors().items()}
        self.is_sharded = any(map(is_sharded, self._own_tensors().values()))
        self._required = [name for name, tensor in self._own_tensors().items() if not tensor.is_meta]
        if built is not None:
            built.check(self.forms, must_be_complete=False)
        self._catalogue = (
            Catalogue.of(source, self.forms)
            if isinstance(source, Holdings)
            else Catalogue(forms=self.forms, aliases={uncompiled(name): name for name in self.forms})
        )
        left_behind = source.left_behind() if isinstance(source, Holdings) else set()
        #: The fingerprint of each plain value as the workers got it, in the policy's pickle.
        self._at_start = {
            path: values.fingerprint_of(value)
            for path, value in self._own_values().items()
            if left_behind.isdisjoint((path, path[:-1]))
        }
        self._passed_in_eval_mode = source.in_eval_mode() if isinstance(source, Holdings) else set()

    @property
    def is_empty(self) -> bool:
        """Whether the learner's own policy has nothing that a push could carry."""
        return not self.forms and not self._at_start

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        if isinstance(self._source, Holdings):
            return self._source.tensors()
        return {name: value for name, value in _by_name(self._source).items() if isinstance(value, torch.Tensor)}

    def own(self) -> Supplied:
        """The learner's own weights, as they are now."""
        tensors, forms = self._own_tensors(), self.forms
        if tensors.keys() == forms.keys() and all(forms[name].is_dense_like(each) for name, each in tensors.items()):
            return {name: (tensor, forms[name]) for name, tensor in tensors.items()}  # the usual case, kept quick
        self._own_values()  # which may name the attribute that has changed
        if self._built is None and (unknown := tensors.keys() - forms.keys()) | (forms.keys() - tensors.keys()):
            raise _misfit(
                f"missing {some_names(forms.keys() - tensors.keys())}, unknown {some_names(unknown)}, since it holds "
                "other networks than when the collector was made"
            )
        return self._checked(tensors, Catalogue(forms=forms), required=self._required)

    def given(self, weights: Any, *, strict: bool, must_be_complete: bool) -> Supplied:
        """The tensors of a module, a state dict or a TensorDict.

        Args:
            weights: What the user gave.
            strict: Whether they must stand for all of the learner's own tensors.
            must_be_complete: Whether they must stand for all of the workers', should the learner have none of its own.
        """
        named = self._named(weights)
        # A state dict lists a shared tensor under each of its names, and the first of them counts.
        given = self._catalogue.rename(named) | {name: value for name, value in named.items() if name in self.forms}
        if strict:
            given = self._left_out_by_state_dicts(given) | given
        required = self._required if strict else []
        return self._checked(given, self._catalogue, required, must_be_complete=must_be_complete and not self.forms)

    def changed_values(self, weights: Any, *, with_own: bool, since: Snapshot) -> Snapshot:
        """The plain values that differ from those pushed before: those of `weights`, and `with_own` the policy's."""
        changed = {}
        for path, value in {**(self._own_values() if with_own else {}), **self._values_of(weights)}.items():
            name, fingerprint = values.name_of(path), values.fingerprint_of(value)
            earlier = since.get(name)
            if fingerprint != (earlier.fingerprint if isinstance(earlier, StoredValue) else self._at_start.get(path)):
                changed[name] = values.store(path, values.encode(value), fingerprint=fingerprint)
        return changed

    def _own_values(self) -> Mapping[Path, Any]:
        return self._source.values() if isinstance(self._source, Holdings) else {}

    def _values_of(self, weights: Any) -> Mapping[Path, Any]:
        if not isinstance(weights, nn.Module) or isinstance(weights, TensorDictBase):
            return {}
        source = self._source if isinstance(self._source, Holdings) else Holdings(None)
        if weights is source.policy:
            return source.values()
        place = source.main_path() or ()
        return {(*place, *path): value for path, value in Holdings(weights).values().items()}

    def saved_values(self, encoded: Mapping[Path, Any]) -> Snapshot:
        """A checkpoint's values. Each stays until the script changes its own."""
        now = {path: values.fingerprint_of(value) for path, value in self._own_values().items()}
        return {
            values.name_of(path): values.store(path, each, fingerprint=now.get(path)) for path, each in encoded.items()
        }

    def in_eval_mode(self) -> set[str]:
        """The modules that were in eval mode when they were passed, or are now."""
        now = self._source.in_eval_mode() if isinstance(self._source, Holdings) else set()
        return self._passed_in_eval_mode | now

    def _named(self, weights: Any) -> dict[str, Any]:
        source = self._source
        if isinstance(weights, nn.Module) and isinstance(source, Holdings) and isinstance(source.policy, nn.Module):
            return Holdings(weights).tensors() if source.unregistered else nets.named_tensors(weights)
        return _by_name(weights)

    def _left_out_by_state_dicts(self, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The policy's own buffers, and the weights of modules that it has not registered unless some are given."""
        if not isinstance(self._source, Holdings):
            return {}
        unregistered = self._source.unregistered
        names = nets.buffer_names(self._source.networks()) | (unregistered if unregistered.isdisjoint(given) else set())
        return {name: tensor for name, tensor in self._own_tensors().items() if name in names and name not in given}

    def _checked(
        self, given: Mapping[str, Any], catalogue: Catalogue, required: list[str], *, must_be_complete: bool = False
    ) -> Supplied:
        # A tensor on the meta device has no values to supply.
        given = {
            name: value for name, value in given.items() if not (isinstance(value, torch.Tensor) and value.is_meta)
        }
        forms = {name: Form.of(value) if isinstance(value, torch.Tensor) else None for name, value in given.items()}
        catalogue.require_fit(forms, required=required, allow_unknown=self._built is not None)
        if self._built is not None and (must_be_complete or not forms.keys() <= self.forms.keys()):
            self._built.check(forms, must_be_complete=must_be_complete)
        return {name: (given[name], self.forms.get(name, form)) for name, form in forms.items() if form is not None}


def _by_name(weights: Any) -> dict[str, Any]:
    if isinstance(weights, nn.Module):
        return nets.named_tensors(weights)
    if isinstance(weights, TensorDictBase):
        return {".".join(key): value for key, value in leaves(weights)}
    if isinstance(weights, Mapping):
        return dict(weights)
    raise TypeError(f"weights must be a module, a state dict or a TensorDict, not {type(weights).__name__}")
