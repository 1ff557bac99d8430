"""Refuses a policy that remembers earlier calls in its attributes, if its rows change from call to call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from distcollect.data import plain
from distcollect.data.arrays import Arrays, own_copy, same_values, to_tensor
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.actor import Actor, Rows
from distcollect.policy.entries import Path
from distcollect.policy.holdings import format_path
from distcollect.policy.parts import Parts
from distcollect.policy.saved_state import SavedState
from distcollect.policy.some_rows import bundled, unbundled
from distcollect.policy.supply import some_names
from distcollect.shipping.generators import rewinder
from distcollect.util.errors import final

#: A call of the policy that can be made again, with the same inputs and the same state of every generator.
Call = Callable[[], Arrays]
#: As a share of an output's largest value, where its last bits may differ.
_TOLERANCE = 0.02


def act_on_a_copy(actor: Actor, bundle: Arrays) -> Arrays:
    """Neither the bundle nor the outputs are changed by this call or a later one."""
    outputs = actor.act(*unbundled({key: own_copy(each) for key, each in bundle.items()}))
    return {key: own_copy(each) for key, each in outputs.items()}


def undoing_trials(policy: ActingPolicy) -> SavedState:
    return SavedState(Parts(policy.everything()), most_bytes=1 << 20)


class MemoryCheck:
    """Watches some calls, fewer and fewer. If they change what the policy holds, it repeats them after other calls.

    A single trial would not do: a policy may forget all when an episode starts, and two discrete actions are often
    equal by chance.

    Args:
        policy: The policy.
        device: Its device.
        setting: The arguments that make the rows change from call to call, for the error.
    """

    def __init__(self, policy: ActingPolicy, *, device: torch.device, setting: str) -> None:
        self._policy, self._setting = policy, setting
        self._is_exact = device.type == "cpu"  # a GPU's kernels need not repeat
        self._calls, self._next_watched = 0, 1
        #: The names of the attributes and buffers that a call has been seen to change.
        self._changed: set[str] = set()
        #: The first call, in which episodes start, and the last watched one.
        self._earlier: list[Call] = []

    def is_due(self) -> bool:
        """Count a call, and say whether to make it through `watch`."""
        self._calls += 1
        return self._calls >= self._next_watched

    def watch(self, call: Call) -> Arrays:
        """The outputs of `call`. Raises a `ValueError` if they depend on earlier calls."""
        before = self._state()
        outputs = call()
        after = self._state()
        changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        self._changed |= {format_path(path) for path in changed if path[:-1] not in changed}
        growth = 2.0 if self._calls < 4 else 4.0
        if self._changed:
            outputs = self._repeat(call)
            growth = 2 if any(each.dtype.kind in "fV" for each in outputs.values()) else 1.1
        self._earlier[1:] = [call]
        self._next_watched = math.ceil(self._calls * growth)
        return outputs

    def _repeat(self, call: Call) -> Arrays:
        """It has been made once, so whatever it caches is there."""
        with undoing_trials(self._policy):
            outputs = call()
            for other in self._earlier or [call]:
                other()
                again = call()
                if again.keys() != outputs.keys() or not all(
                    self._are_equal(outputs[key], again[key]) for key in again
                ):
                    problem = (
                        f"the policy remembers earlier calls in {some_names(self._changed)}: it gave other outputs for "
                        f"the same input. With {self._setting} each call has other rows, which that would mix up. Keep "
                        "state in the TensorDict, under 'next', and leave a queue of actions to action_chunk. Push a "
                        "schedule from the script, and call eval() on a layer that updates itself"
                    )
                    raise final(ValueError(problem))
        return outputs

    def _are_equal(self, one: np.ndarray, other: np.ndarray) -> bool:
        if self._is_exact or one.dtype.hasobject or one.shape != other.shape:
            return same_values(one, other)
        return not difference(one, other).any()

    def _state(self) -> dict[Path, Hashable]:
        parts = Parts(self._policy.policy)
        return {
            (*part.path, step): _mark(value)
            for part in parts.all
            if not part.is_envs
            for step, value in parts.counted(part, part.thing).items()
        }


class CheckedActor(Actor):
    """Has a worker's own calls of `actor` watched. They draw the same numbers as they would otherwise."""

    def __init__(self, actor: Actor, policy: ActingPolicy, *, device: torch.device) -> None:
        self._actor, self._policy, self._device, self.reads = actor, policy, device, actor.reads
        self._check = MemoryCheck(policy, device=device, setting="action_chunk and several envs in a worker")

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return self._actor.trial()

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        outputs = self._watch(bundled(inputs, rows)) if self._check.is_due() else self._actor.act(inputs, rows)
        self.reads = self._actor.reads
        return outputs

    def _watch(self, bundle: Arrays) -> Arrays:
        rewind = rewinder(self._policy.everything(), self._device)

        # The first call counts, even if it drew more numbers than its repeats, as for a cache.
        results: list[tuple[Arrays, Callable[[], None]]] = []

        def call() -> Arrays:
            rewind()
            outputs = act_on_a_copy(self._actor, bundle)
            if not results:
                results.append((outputs, rewinder(self._policy.everything(), self._device)))
            return outputs

        self._check.watch(call)
        [(outputs, go_on_from_there)] = results
        go_on_from_there()
        return outputs


def difference(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Between two arrays of numbers. It is 0 where their last bits could explain it."""
    ours, theirs = (to_tensor(each).double().nan_to_num(0, 0, 0).numpy() for each in (one, other))
    tolerance = _TOLERANCE * np.abs(ours).max(initial=0) + 1e-6 if one.dtype.kind in "fV" else 0
    return np.where(np.abs(ours - theirs) > tolerance, ours - theirs, 0)


class _Same:
    """Equal to another only if they hold one object."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _mark(value: Any) -> Hashable:
    if isinstance(value, Iterator):  # nothing shows how far it has come
        return object()
    return plain.fingerprint(value) if plain.is_plain(value) else _Same(value)
