"""Reads the rewards and flags from the result of a TensorDict env's step, at the root and inside groups.

Such an env says what an entry is for only by naming it, so here a name gives a role.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, Key, Shape, conform, format_key, leaves
from distcollect.data.keys import DONE, FLAGS, REWARD, TERMINATED, TRUNCATED, under_next
from distcollect.data.schema import Role
from distcollect.data.spec_trees import leaf_specs
from distcollect.loop.tape import Tape, reward_shape

_ROLES = {REWARD: Role.REWARD, **dict.fromkeys(FLAGS, Role.FLAG)}


def outcome_role(key: Key) -> Role | None:
    """The role of a reward or a flag, at the root or in a group. None for any other key."""
    return _ROLES.get(key[-1:])


def root_flags(result: TensorDictBase, env: Any) -> Arrays:
    """All three root flags of a step of `env`, as rows, from those that it gave."""
    if "next" in result.keys():  # noqa: SIM118 - iterating a TensorDict yields rows
        raise ValueError("_step must return the next state itself, with no 'next' key around it")
    given = {flag: rows for flag in FLAGS if (rows := _read(result, flag, bool)) is not None}
    if not given and _every_agent_has_ended(result):
        _warn_once(env, "every agent of the env has ended, but it is not reset, since it gives no 'done' at the root")
    return complete_flags(given, (math.prod(result.batch_size), 1))


def _every_agent_has_ended(result: TensorDictBase) -> bool:
    """Whether there are flags in groups, and in some env of the batch they are true for all agents."""
    ended: dict[Key, torch.Tensor] = {}
    for key, value in leaves(result):
        if key[-1:] in FLAGS and getattr(value, "dtype", None) is torch.bool:
            ended[key[:-1]] = value.reshape(math.prod(result.batch_size), -1) | ended.get(key[:-1], False)
    return bool(ended) and bool(torch.cat(list(ended.values()), dim=1).all(dim=1).any())


def complete_flags(given: Arrays, shape: Shape) -> Arrays:
    """All three flags, from any of them."""
    never = np.zeros(shape, bool)
    done, truncated = given.get(DONE, never), given.get(TRUNCATED, never)
    # `done` alone means terminated. Beside `terminated=False` it means truncated.
    terminated = given[TERMINATED] if TERMINATED in given else done & ~truncated
    truncated = truncated | (done & ~terminated)
    return {DONE: terminated | truncated, TERMINATED: terminated, TRUNCATED: truncated}


def root_reward(result: TensorDictBase, env: Any) -> np.ndarray:
    """The root reward of a step of `env`, as rows. If the env gave none, it is the sum of those in its groups."""
    if (reward := _read(result, REWARD, np.float32)) is not None:
        return reward
    nested = {key: value for key, value in leaves(result) if key[-1:] == REWARD and isinstance(value, torch.Tensor)}
    if not nested:
        raise ValueError(f"the env's step gave no {format_key(REWARD)}")
    declared = {key for name in ("observation_spec", "state_spec") for key in leaf_specs(getattr(env, name, None))}
    paid = [key for key in nested if key not in declared] or list(nested)
    _warn_once(
        env,
        f"the env gives no reward at the root, so ('next', 'reward') is the sum of all in "
        f"{' and '.join(map(format_key, paid))}: train on those to give each agent its own",
    )
    rows = math.prod(result.batch_size)
    each = torch.cat([nested[key].reshape(rows, -1).float() for key in paid], dim=1)
    return each.sum(dim=1, keepdim=True).numpy(force=True)


def _warn_once(env: Any, message: str) -> None:
    issued = vars(env).setdefault("_issued_warnings", set())
    if message not in issued:
        issued.add(message)
        warnings.warn(message, stacklevel=1)


def _read(result: TensorDictBase, key: Key, dtype: type) -> np.ndarray | None:
    if (value := result.get(key, None)) is None:
        return None
    size = tuple(result.batch_size)
    shape = reward_shape(value.shape[len(size) :]) if key == REWARD else (1,)
    array = conform(key, value.numpy(force=True), (*size, *shape), np.dtype(dtype))
    return array.astype(dtype).reshape(math.prod(size), *shape)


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
