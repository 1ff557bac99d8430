"""Calls a policy on some of a worker's rows, or on those of several workers.

All that an actor needs to know of a row then travels beside its inputs, as further arrays. So rows can be picked,
joined and sent like any other arrays, and whoever acts on them keeps nothing about them.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from distcollect.data.arrays import Arrays, Key
from distcollect.policy.actor import Actor, EnvKeys, Policy, Rows
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.networks import Networks

#: Where each row stands, and the prefix of what the policy wrote last. No env or task has an entry under "collector".
_STANDING, _LAST = ("collector", "standing"), ("collector", "last")
_GOES_ON, _STARTS, _AFRESH = range(3)


def bundled(inputs: Arrays, rows: Rows) -> Arrays:
    """The inputs, and beside them where each row stands."""
    if isinstance(rows, _BundledRows):
        standing = rows.standing
    elif rows.previous_step is None:
        standing = np.where(rows.starts(), _STARTS, _AFRESH).astype(np.uint8)
    else:
        standing = rows.starts().view(np.uint8)
    arrays = {**inputs, _STANDING: standing}
    for key in rows.carried:
        arrays[_LAST + key] = rows.last_output(key)
    return arrays


def unbundled(arrays: Arrays, *, step: int = 0) -> tuple[Arrays, Rows]:
    """The reverse of `bundled`. None of the rows is idle. An actor looks at its policy anew on `step` 0."""
    inputs, last = {}, {}
    for key, values in arrays.items():
        if key[0] != "collector":
            inputs[key] = values
        elif key != _STANDING:
            last[key[len(_LAST) :]] = values
    return inputs, _BundledRows(arrays[_STANDING], last, step)


def count_rows(bundle: Arrays) -> int:
    return len(bundle[_STANDING])


def pick(arrays: Arrays, rows: np.ndarray | Sequence[int] | slice) -> Arrays:
    return {key: values[rows] for key, values in arrays.items()}


def acting_rows(keys: EnvKeys, rows: Rows) -> np.ndarray:
    """Whether each row needs an action of its own. Any valid action will do for the others."""
    acts = np.ones(len(rows), bool)
    if not keys.checks_idle_actions:
        acts[list(rows.idle)] = False
    return acts


class _BundledRows(Rows):
    """`carried` has just the last step, and no dimension for steps."""

    def __init__(self, standing: np.ndarray, last: Arrays, step: int) -> None:
        self.standing, self.carried, self.step = standing, last, step

    def __len__(self) -> int:
        return len(self.standing)

    def starts(self) -> np.ndarray:
        starts: np.ndarray = self.standing == _STARTS
        return starts

    def afresh(self) -> np.ndarray:
        afresh: np.ndarray = self.standing != _GOES_ON
        return afresh

    def last_output(self, key: Key) -> np.ndarray:
        return self.carried[key]


class AnyRowsActor(Actor):
    """Calls a policy with a batch size of [rows], for any number of rows.

    A compiled policy gets the last row again until their number is a power of two, or `most_rows`. It is then compiled
    for a few sizes only, whatever its settings. The other arguments are those of `LocalActor`.
    """

    def __init__(
        self, policy: Policy, *, keys: EnvKeys, device: torch.device, pushed: Networks, most_rows: int | None
    ) -> None:
        self._actor = LocalActor(policy, keys=dataclasses.replace(keys, batch_size=(1,)), device=device, pushed=pushed)
        self.reads = self._actor.reads
        self._size, self._most_rows = 1, most_rows

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return self._actor.trial()

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        size = count = len(rows)
        if self._actor.is_compiled:
            size = 1 << (count - 1).bit_length()
            size = max(count, min(size, self._most_rows or size))
        if size > count:
            inputs, rows = unbundled(
                pick(bundled(inputs, rows), np.minimum(np.arange(size), count - 1)), step=rows.step
            )
        if size != self._size:
            self._size = size
            self._actor.resize(size)
        outputs = self._actor.act(inputs, rows)
        self.reads = self._actor.reads
        return pick(outputs, slice(count)) if size > count else outputs
