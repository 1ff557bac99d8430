"""Plays the several actions that a policy gives in one call, one on each step."""

from __future__ import annotations

import contextlib

import numpy as np

from distcollect.data.arrays import Arrays, Key, format_key, own_copy
from distcollect.data.keys import CHUNK_STEP
from distcollect.policy.actor import Actor, EnvKeys, Rows, other_form, other_keys
from distcollect.policy.some_rows import acting_rows, bundled, pick, unbundled


class ChunkedActor(Actor):
    """Calls `actor` on the rows that need a chunk, and repeats its other outputs on each step of that chunk.

    Recurrent state is such an output, and so advances once for each call.
    """

    collectors_keys = (CHUNK_STEP,)

    def __init__(self, actor: Actor, *, keys: EnvKeys, length: int) -> None:
        self._actor, self._keys, self._length = actor, keys, length
        self.reads = actor.reads
        #: What each row's last call gave: [rows, length, ...] for an action, and otherwise [rows, ...].
        self._outputs: Arrays = {}
        #: How many actions of each row's chunk have been played.
        self._played = np.empty(0, np.int64)
        self._version: int | None = None
        #: The shape of each action for one env, as the policy wrote it.
        self._shapes: dict[Key, list[int]] = {}

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return self._actor.trial()

    def explain_misfit(self) -> str:
        written = " and ".join(f"{format_key(key)} with shape {shape}" for key, shape in self._shapes.items())
        advice = (
            f". That is one step of a chunk: with action_chunk each env needs [horizon, *action], and got {written}"
        )
        return advice if written else ""

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        for key in (self._outputs.keys() & inputs.keys()).difference(self._keys.state):
            del self._outputs[key]  # a first recurrent state, which has been an input since
        count, acts = len(rows), acting_rows(self._keys, rows)
        if rows.version != self._version:
            self._version, self._played = rows.version, np.full(count, self._length, np.int64)
        is_over = rows.afresh() | (self._played == self._length)
        called = (is_over & acts if acts.any() else np.arange(count) == 0).nonzero()[0]
        if len(called):
            written = self._actor.act(*unbundled(pick(bundled(inputs, rows), called)))
            self.reads = self._actor.reads
            self._keep(written, called=called, idle=~acts)
        steps = np.where(is_over, 0, self._played)
        self._played, outputs = steps + 1, {CHUNK_STEP: steps}
        for key, values in self._outputs.items():
            outputs[key] = values[np.arange(count), steps] if key in self._keys.actions else values
            if (
                key in self._keys.state and key in inputs
            ):  # the policy sets it once, and the env's steps go on from there
                values[steps > 0] = inputs[key][steps > 0]
        return outputs

    def _keep(self, written: Arrays, *, called: np.ndarray, idle: np.ndarray) -> None:
        written = {key: self._chunk(key, each) if key in self._keys.actions else each for key, each in written.items()}
        if not self._outputs:
            self._outputs = {key: np.empty((len(idle), *each.shape[1:]), each.dtype) for key, each in written.items()}
        if written.keys() != self._outputs.keys():
            raise other_keys(written.keys() ^ self._outputs.keys())
        for key, kept in self._outputs.items():
            values = own_copy(written[key]) if kept.dtype.hasobject else written[key]
            if values.shape[1:] != kept.shape[1:] or values.dtype != kept.dtype:
                raise other_form(key, shape=kept.shape, dtype=kept.dtype, later=values)
            kept[idle] = values[:1]
            kept[called] = values

    def _chunk(self, key: Key, actions: np.ndarray) -> np.ndarray:
        """[rows, length, ...]. The policy writes the horizon after all batch dimensions, those of agents too."""
        axis, self._shapes[key] = 1 + self._keys.actions[key], list(actions.shape[1:])
        horizon = actions.shape[axis] if actions.ndim > axis else 0
        if horizon < self._length:
            raise ValueError(
                f"action_chunk={self._length}, but the policy's {format_key(key)} has "
                f"{f'a horizon of {horizon}' if actions.ndim > axis else 'no horizon'}: its shape for one env is "
                f"{list(actions.shape[1:])}, and needs a dimension of at least {self._length} in front of each action"
            )
        return np.moveaxis(actions, axis, 1)[:, : self._length]
