"""The learner's side of weight pushes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from distcollect.arguments.options import PushOptions
from distcollect.data.weights import Snapshot, Supplied, TensorStore
from distcollect.policy import values
from distcollect.policy.supply import WeightSupply
from distcollect.transport.messages import Weights


@dataclass(frozen=True, kw_only=True)
class PushRule:
    """When the weights are pushed without being asked for."""

    #: Before each batch whose number is a multiple of this.
    every: int | None = None
    #: Once this many batches have been delivered under one version.
    max_age: int | None = None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> PushRule:
        options = PushOptions.take(arguments)
        return PushRule(
            every=1 if options.update_after_each_batch else None, max_age=options.max_weight_update_interval
        )

    def is_due(self, *, batches: int, age: int) -> bool:
        return (self.every is not None and batches % self.every == 0) or (
            self.max_age is not None and age >= self.max_age
        )


@dataclass(frozen=True, kw_only=True)
class _Choice:
    """The version that was chosen for a batch."""

    weights: Weights
    #: The number of that batch, which is how many had been delivered before it.
    batch: int
    #: The number of the first batch under this version.
    first_batch: int
    #: Whether the version's number rose for that batch.
    is_new: bool


@dataclass(frozen=True, kw_only=True)
class _Push:
    """A snapshot that waits for the next batch to be asked for."""

    #: None keeps the present version, as after a resume.
    tensors: Snapshot | None
    #: Whether the user gave these very weights, in which case no automatic push displaces them.
    is_explicit: bool
    #: Whether the modes are those of the moment of the push, and not of the moment at which it becomes a version.
    has_modes: bool = False


class Versions:
    """Turns pushes into numbered versions, at most one for each batch.

    Each change of state is one assignment, so that `state` is right even in a signal handler.
    """

    def __init__(self, *, supply: WeightSupply, rule: PushRule) -> None:
        self._supply, self._rule = supply, rule
        #: Whether a version has nothing in it.
        self.are_empty = supply.is_empty
        #: Whether an automatic push is a collective call.
        self.are_sharded = supply.is_sharded
        #: Those of the learner's own tensors.
        self.forms = supply.forms
        self._store = TensorStore()
        self._choice: _Choice | None = None
        self._push: _Push | None = None
        self._values_set_aside: Snapshot = {}

    @property
    def number(self) -> int:
        """The version of the latest batch that was asked for."""
        return 0 if self._choice is None else self._choice.weights.version

    def push(self, weights: Any, *, strict: bool) -> None:
        if weights is None:
            self._push = _Push(tensors=self._snapshot(self._supply.own()), is_explicit=False)
            return
        supplied = self._supply.given(weights, strict=strict, must_be_complete=strict)
        is_first = self._choice is None and self._push is None  # nothing has a last pushed value yet
        if is_first and not strict:
            supplied = {name: each for name, each in self._supply.own().items() if name not in supplied} | supplied
        self._push = _Push(
            tensors=self._snapshot(supplied, module=weights, with_own=strict or is_first), is_explicit=True
        )

    def set_aside(self, weights: Any) -> Snapshot:
        """A checked copy of `weights`, or of the learner's own, for `push_snapshot`, which must get each in turn.

        It may be called from another thread than the other methods.
        """
        supplied = (
            self._supply.own() if weights is None else self._supply.given(weights, strict=True, must_be_complete=True)
        )
        tensors = self._store.store(supplied, earlier=[] if self._choice is None else [self._choice.weights.tensors])
        changed = self._supply.changed_values(weights, with_own=True, since=self._values_set_aside)
        self._values_set_aside = values.with_modes({**self._values_set_aside, **changed}, self._supply.in_eval_mode())
        return tensors | dict(self._values_set_aside)

    def push_snapshot(self, tensors: Snapshot) -> None:
        self._push = _Push(tensors=tensors, is_explicit=True, has_modes=True)

    def _snapshot(self, supplied: Supplied, *, module: Any = None, with_own: bool = True) -> Snapshot:
        """These tensors on top of all that were pushed before. One that has not changed is shared, and so not sent."""
        choice, push = self._choice, self._push
        current = {} if choice is None else choice.weights.tensors
        latest = current if push is None or push.tensors is None else push.tensors
        # The newest entries come last. They win if a factory's policy turns out to have one tensor under two names.
        kept = {name: stored for name, stored in latest.items() if name not in supplied}
        changed = self._supply.changed_values(module, with_own=with_own, since=latest)
        return kept | self._store.store(supplied, earlier=[current, latest]) | dict(changed)

    def choose(self, batch: int) -> Weights:
        """The weights for the batch with this number. Asking again for the same batch gives the same answer."""
        if self._choice is None or self._choice.batch != batch:
            self._choice, self._push = self._next_choice(batch), None
        return self._choice.weights

    def _next_choice(self, batch: int) -> _Choice:
        before, push = self._choice, self._push
        tensors = None if push is None else push.tensors
        if before is None:  # version 0 is the policy as it is now, unless something was pushed
            is_due = tensors is None
        else:
            is_explicit = push is not None and push.is_explicit
            is_due = not is_explicit and self._rule.is_due(batches=batch, age=batch - before.first_batch)
        if is_due:
            tensors = self._snapshot(self._supply.own())
        if tensors is None:
            assert before is not None
            return replace(before, batch=batch, is_new=False)
        if push is None or not push.has_modes:
            tensors = values.with_modes(tensors, self._supply.in_eval_mode())
        weights = Weights(version=0 if before is None else before.weights.version + 1, tensors=tensors)
        return _Choice(weights=weights, batch=batch, first_batch=batch, is_new=before is not None)

    def state(self, batches: int) -> dict[str, Any]:
        """For a checkpoint after `batches` batches: the weights of the next one, which may have been asked for."""
        choice = self._choice
        if choice is None or choice.batch != batches:
            choice = self._next_choice(batches)
        snapshot = choice.weights.tensors
        return {
            "policy_version": choice.weights.version - choice.is_new,
            "policy_weights": {name: stored.read().clone() for name, stored in values.tensors_in(snapshot).items()},
            "policy_values": dict(map(values.read, values.values_in(snapshot).values())),
            "modules_in_eval_mode": values.modules_in_eval_mode(snapshot),
            "weights_are_new": choice.is_new,
            "version_age": batches - choice.first_batch,
        }

    def load(self, state: dict[str, Any]) -> None:
        supplied = self._supply.given(state["policy_weights"], strict=True, must_be_complete=False)
        saved = {**self._store.store(supplied), **self._supply.saved_values(state["policy_values"])}
        tensors, batches = values.with_modes(saved, state["modules_in_eval_mode"]), state["batches"]
        self._choice = _Choice(
            weights=Weights(version=state["policy_version"], tensors=tensors),
            batch=batches - 1,
            first_batch=batches - state["version_age"],
            is_new=False,
        )
        self._push = _Push(tensors=tensors if state["weights_are_new"] else None, is_explicit=True)
