"""Decides which tensors a push supplies, from what the user gave."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from distcollect.data.arrays import leaves
from distcollect.data.catalogue import Catalogue, uncompiled
from distcollect.data.weights import Form, Supplied
from distcollect.learner.built_policies import BuiltPolicies
from distcollect.worker.weights import PolicyWeights, named_tensors


class WeightSupply:
    """The learner's own weights, and the check of any others against them and against the workers' policies.

    Args:
        source: The collector's `policy`. Beside a factory, it may be a mapping of tensors.
        built: None unless a factory builds the workers' policies, which may then have more tensors than `source`.
    """

    def __init__(self, *, source: PolicyWeights | Mapping[str, Any], built: BuiltPolicies | None) -> None:
        self._source, self._built = source, built
        #: The forms of the learner's own tensors, as they were at the start.
        self.forms = {name: Form.of(tensor) for name, tensor in self._own_tensors().items()}
        self._required = [name for name, tensor in self._own_tensors().items() if not tensor.is_meta]
        if built is not None:
            built.check(self.forms, must_be_complete=False)

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        if isinstance(self._source, PolicyWeights):
            return self._source.tensors()
        return {name: value for name, value in _by_name(self._source).items() if isinstance(value, torch.Tensor)}

    @functools.cached_property
    def _catalogue(self) -> Catalogue:
        if isinstance(self._source, PolicyWeights):
            return self._source.catalogue(self.forms)
        return Catalogue(forms=self.forms, aliases={uncompiled(name): name for name in self.forms})

    def own(self) -> Supplied:
        """The learner's own weights, as they are now."""
        tensors, forms = self._own_tensors(), self.forms
        if tensors.keys() == forms.keys() and all(forms[name].is_dense_like(each) for name, each in tensors.items()):
            return {name: (tensor, forms[name]) for name, tensor in tensors.items()}  # the usual case, kept quick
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

    def _named(self, weights: Any) -> dict[str, Any]:
        if isinstance(weights, nn.Module) and isinstance(self._source, PolicyWeights):
            return self._source.tensors_of_twin(weights)
        return _by_name(weights)

    def _left_out_by_state_dicts(self, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The policy's own buffers, and the weights of modules that it has not registered unless some are given."""
        if not isinstance(self._source, PolicyWeights):
            return {}
        unregistered = self._source.unregistered()
        names = self._source.buffers() | (unregistered if unregistered.isdisjoint(given) else set())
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
        return named_tensors(weights)
    if isinstance(weights, TensorDictBase):
        return {".".join(key): value for key, value in leaves(weights)}
    if isinstance(weights, Mapping):
        return dict(weights)
    raise TypeError(f"weights must be a module, a state dict or a TensorDict, not {type(weights).__name__}")
