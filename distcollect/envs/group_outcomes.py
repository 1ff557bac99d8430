"""Records the rewards and flags that a TensorDict env gives inside its groups."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from distcollect.data.arrays import Arrays, Key, Shape, conform
from distcollect.data.keys import under_next
from distcollect.data.schema import Role
from distcollect.envs.outcome import complete_flags, outcome_role
from distcollect.loop.tape import Tape


class GroupOutcomes:
    """Tells them from the env's other entries. One that is `declared` as an observation or as state is neither.

    A reward belongs to its step, and lies only under "next". A flag lies between two steps, as in TorchRL's rollouts.
    """

    def __init__(self, *, rows: int, declared: Collection[Key]) -> None:
        self._rows, self._declared = rows, declared
        #: The latest rewards. Like all that the env returns, they are its next input.
        self._rewards: Arrays = {}
        self._own_flags: set[Key] = set()

    def role(self, key: Key, values: np.ndarray) -> Role:
        role = outcome_role(key) if len(key) > 1 and key not in self._declared else None
        if role is None or values.dtype.kind not in ("b" if role is Role.FLAG else "biuf"):
            return Role.INFO
        return role

    def restore(self, tape: Tape, state: Arrays) -> None:
        """Turn entries of the tape into what the env itself returned: with its rewards, and without our flags."""
        for key in tape.schema.group_flags:
            if key not in self._own_flags:
                state.pop(key, None)
        for key, values in self._rewards.items():
            state[key] = values.copy()

    def after_reset(self, result: Arrays, rows: np.ndarray) -> None:
        """Take the rewards out of what a reset gave for the env's own `rows`."""
        self._own_flags.update(self._with_role(result, Role.FLAG))
        for values in self._rewards.values():
            values[rows] = 0
        for key in self._with_role(result, Role.REWARD):
            first = result.pop(key)
            self._rewards.setdefault(key, np.zeros((self._rows, *first.shape[1:]), first.dtype))
            self._rewards[key][rows] = first.reshape(len(rows), *self._rewards[key].shape[1:])

    def after_step(self, result: Arrays, tape: Tape, rows: slice, t: int, groups: Mapping[Key, Shape]) -> None:
        """Move the rewards of step `t` from `result` to the tape, and give each group with a flag all three."""
        paid = {key: result.pop(key).copy() for key in self._with_role(result, Role.REWARD)}
        for key in self._rewards.keys() - paid.keys():
            if under_next(key) in tape.outcomes:
                tape.outcomes[under_next(key)][rows, t] = 0
        for key, values in paid.items():
            tape.put_group_reward(under_next(key), rows, t, values, batch_dims=len(groups.get(key[:-1], ())))
        self._rewards.update(paid)

        flags = self._with_role(result, Role.FLAG)
        self._own_flags.update(flags)
        for group, example in {key[:-1]: result[key] for key in flags}.items():
            given = {
                key[-1:]: conform(key, result[key], example.shape, example.dtype) for key in flags if key[:-1] == group
            }
            for flag, values in (complete_flags(given, example.shape) | given).items():
                if group + flag not in self._declared:
                    result[group + flag] = values

    def _with_role(self, result: Arrays, role: Role) -> list[Key]:
        return [key for key, values in result.items() if len(key) > 1 and self.role(key, values) is role]
