"""Finds a policy's weights, copies or builds the policy for a worker, and loads versions into it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from distcollect.data.catalogue import BuiltPolicy, Catalogue, uncompiled
from distcollect.data.weights import Form, Snapshot, digest
from distcollect.util import compat
from distcollect.util.devices import LooseTensors
from distcollect.util.pickling import serialize
from distcollect.util.seeding import seed_globals
from distcollect.worker.copying import copy_policy
from distcollect.worker.modules import ModuleFinder
from distcollect.worker.policies import Policy
from distcollect.worker.tensors import overwrite, without_values


class PolicyWeights:
    """A policy together with every module that it refers to, be it through a closure or a bound method."""

    def __init__(self, policy: Policy | None) -> None:
        self.policy = policy
        finder = ModuleFinder(policy)
        #: Holds what the policy refers to without owning it, as "closure0", "closure1" and so on.
        self._others = nn.Module()
        known = _parts(policy) if isinstance(policy, nn.Module) else set()
        numbers = itertools.count()
        for thing in finder.found.values():
            if id(thing) not in known:
                setattr(self._others, f"closure{next(numbers)}", thing)
                known |= _parts(thing)
        tensors = self.tensors()
        weights = set(map(id, tensors.values()))
        self._loose = LooseTensors([tensor for key, tensor in finder.gpu_tensors.items() if key not in weights])
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise ValueError("policy has uninitialised lazy parameters: call it once before making the collector")

    def _roots(self) -> list[nn.Module]:
        return [self.policy, self._others] if isinstance(self.policy, nn.Module) else [self._others]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for root in self._roots() for name, tensor in named_tensors(root).items()}

    def private_copy(self) -> PolicyWeights:
        """A copy that edits of the original's weights do not reach. A version must be loaded before it acts."""
        if not self.tensors():
            return self
        return copy_policy(self, weights=self.tensors().values())

    def pickled(self) -> bytes:
        """The policy for another process, without the weights' values: those come with the first version."""
        tensors, modules = self.tensors(), [module for root in self._roots() for module in root.modules()]
        return serialize("policy", self, reductions=without_values(tensors, modules))

    def to(self, device: torch.device) -> None:
        has_meta_tensors = any(tensor.is_meta for tensor in self.tensors().values())
        for root in self._roots():
            if has_meta_tensors:  # `to` refuses them, since they have no values to move
                compat.convert_tensors(root, lambda tensor: tensor if tensor.is_meta else tensor.to(device))
            else:
                root.to(device)
        self._loose.to(device)

    def load(self, snapshot: Snapshot, device: torch.device) -> None:
        """Write every tensor of the snapshot, changed or not: the policy itself may have changed it since the last."""
        tensors = self.tensors()
        for name, stored in snapshot.items():
            overwrite(tensors[name], stored.read(), device)

    def buffers(self) -> set[str]:
        return {name for root in self._roots() for name, _ in root.named_buffers()}

    def copy_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers as they are now, for `restore_buffers`."""
        tensors = self.tensors()
        return {name: tensors[name].detach().clone() for name in self.buffers() if not tensors[name].is_meta}

    def restore_buffers(self, copies: Mapping[str, torch.Tensor], device: torch.device) -> None:
        tensors = self.tensors() if copies else {}
        for name, value in copies.items():
            overwrite(tensors[name], value, device)

    def unregistered(self) -> set[str]:
        """The weights that the policy's state dict lacks, if it is a module: those of modules in a plain list, say."""
        return set(named_tensors(self._others)) if isinstance(self.policy, nn.Module) else set()

    def tensors_of_twin(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """The tensors of a module that is pushed in the policy's place."""
        return PolicyWeights(module).tensors() if self.unregistered() else named_tensors(module)

    def catalogue(self, forms: Mapping[str, Form]) -> Catalogue:
        """The names by which a push may give the tensors, whose forms are `forms`."""
        tensors = self.tensors()
        first_names = {id(tensor): name for name, tensor in tensors.items()}
        aliases = {
            uncompiled(name): first_names[id(tensor)]
            for root in self._roots()
            for named in (nn.Module.named_parameters, nn.Module.named_buffers)
            for name, tensor in named(root, remove_duplicate=False)
            if id(tensor) in first_names
        }
        aliases |= {uncompiled(name): name for name in tensors}
        ignored = {uncompiled(name) for root in self._roots() for name in root.state_dict()} - aliases.keys()
        if all(name.startswith("closure0.") for name in tensors):  # one module, behind a function or method
            aliases |= {alias.removeprefix("closure0."): name for alias, name in aliases.items()}
            ignored |= {name.removeprefix("closure0.") for name in ignored}
        optional = self.buffers() | self.unregistered() | {name for name, tensor in tensors.items() if tensor.is_meta}
        return Catalogue(forms=forms, aliases=aliases, optional=frozenset(optional), ignored=frozenset(ignored))

    def describe(self) -> BuiltPolicy:
        tensors = self.tensors()
        return BuiltPolicy(
            catalogue=self.catalogue({name: Form.of(tensor) for name, tensor in tensors.items()}),
            digests={name: digest(tensor) for name, tensor in tensors.items()},
        )


@dataclass(frozen=True, kw_only=True)
class PolicyFactory:
    """The user's `policy_factory`, with the seed under which every worker calls it."""

    function: Callable[[], Policy]
    seed: int
    #: The learner's own tensors, if the worker is in its process.
    learners_tensors: tuple[torch.Tensor, ...] | None = None

    def build(self) -> PolicyWeights:
        users_own = self._users_own()
        seed_globals(self.seed)
        policy = self.function()
        if not callable(policy) or isinstance(policy, type):
            raise TypeError(f"policy_factory must return a policy, such as a module, not {policy!r}")
        weights = PolicyWeights(policy)
        if users_own.keys().isdisjoint(map(id, weights.tensors().values())):
            return weights
        # As with `lambda: model`. Pushes must not write into the user's model, nor its training act without a push.
        private = weights.private_copy()
        for tensor, original in zip(private.tensors().values(), weights.tensors().values(), strict=True):
            if not original.is_meta:
                overwrite(tensor, original.detach(), original.device)
        return private

    def _users_own(self) -> dict[int, torch.Tensor]:
        if self.learners_tensors is None:
            return {}
        tensors = [*self.learners_tensors]
        for thing in ModuleFinder(self.function).found.values():
            tensors += named_tensors(thing).values() if isinstance(thing, nn.Module) else [thing]
        return {id(tensor): tensor for tensor in tensors}


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _parts(thing: nn.Module | nn.Parameter) -> set[int]:
    if isinstance(thing, nn.Parameter):
        return {id(thing)}
    return set(map(id, itertools.chain(thing.modules(), thing.parameters())))
