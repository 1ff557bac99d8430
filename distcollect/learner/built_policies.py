"""Checks the learner's weights against the policies that `policy_factory` built, as the workers describe them."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace

from distcollect.data.catalogue import BuiltPolicy, some_names
from distcollect.data.weights import Form
from distcollect.transport.messages import Joined, Weights


class BuiltPolicies:
    """Without a factory no worker reports a policy, and this does nothing.

    The engine calls `admit` and `fit` under its lock. `check` needs no lock.
    """

    def __init__(self) -> None:
        self._first: BuiltPolicy | None = None
        self._first_worker = 0
        #: The arguments of the calls to `check` that came before any worker had joined.
        self._unchecked: collections.deque[tuple[Mapping[str, Form | None], bool]] = collections.deque()
        #: For each tensor that was built unlike the first worker's, a worker on which it was.
        self._unequal: dict[str, int] = {}
        #: The tensors that workers are sent, once there is a first version. Later ones can only add to them.
        self._supplied: set[str] | None = None

    def check(self, given: Mapping[str, Form | None], *, must_be_complete: bool) -> None:
        """Raise a `ValueError` if these entries do not fit. If no worker has joined yet, `admit` raises it."""
        if self._first is None:
            self._unchecked.append((given, must_be_complete))
            return
        catalogue = self._first.catalogue
        required = catalogue.forms.keys() - catalogue.optional if must_be_complete else ()
        catalogue.require_fit(catalogue.rename(given), required=required)

    def admit(self, joined: Joined) -> None:
        """Raise a `ValueError` if this worker would not act as the others do."""
        if (built := joined.built_policy) is None:
            return
        if self._first is None:
            self._first, self._first_worker = built, joined.worker
        ours, theirs = self._first.catalogue.forms, built.catalogue.forms
        if different := [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]:
            raise ValueError(
                f"policy_factory must build the same policy every time, but those of workers {self._first_worker} and "
                f"{joined.worker} differ in the presence, shape or dtype of {some_names(different)}"
            )
        self._unequal |= {name: joined.worker for name in ours if built.digests[name] != self._first.digests[name]}
        self._finish_checks()

    def fit(self, weights: Weights) -> Weights:
        """`weights` under the workers' own names. One of them must have joined."""
        if self._first is None:
            return weights
        tensors = self._first.catalogue.rename(weights.tensors)
        self._supplied = set(tensors)
        self._finish_checks()
        return replace(weights, tensors=tensors)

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
