"""Random actions: the public policy, and the loop's way to draw them for a whole fragment at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, Key, as_key, format_key, is_leaf, leaves, to_rows
from distcollect.data.schema import Role, Schema
from distcollect.data.spec_trees import bare_action_spec
from distcollect.data.specs import TensorSpec
from distcollect.loop.actions import select
from distcollect.loop.env import SteppedEnv
from distcollect.loop.masks import ActionMask, find_masks, set_random_actions, warn_of_misfit
from distcollect.loop.tape import Tape
from distcollect.util.seeding import PrivateGenerators

_TRIAL_STEPS = 64


class RandomPolicy:
    """Draws each action from `action_spec`, among those that the env's `"action_mask"` allows if it has one.

    Args:
        action_spec: The spec to draw from: that of one env, or of the whole batch of envs. If the env would refuse
            its values, a collector and `rollout` draw from the env's own spec, and say so once.
        action_key: Where the action goes when you call the policy yourself: pass the env's `action_key`. A collector
            and `rollout` put it where the env reads it, and warn if you name another key.

    Example:
        >>> from distcollect import GymEnv, RandomPolicy
        >>> env = GymEnv("Pendulum-v1")
        >>> policy = RandomPolicy(env.action_spec)
        >>> policy(env.reset())["action"].shape
        torch.Size([1])
    """

    def __init__(self, action_spec: TensorSpec, action_key: str | Key = "action") -> None:
        self.action_spec: TensorSpec = bare_action_spec(action_spec, action_key)
        self.action_key = action_key

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        """Add a random action to `td`, and return it.

        Args:
            td: A TensorDict with the env's batch size.
        """
        missing = missing_dimensions(self.action_spec, td.batch_size)
        # Only the env knows whether an empty mask is a dead end at which any action will do.
        return set_random_actions(td, self.action_spec, as_key(self.action_key), missing=missing, strict=False)


def missing_dimensions(
    spec: TensorSpec, batch_size: Sequence[int], env_spec: TensorSpec | None = None
) -> tuple[int, ...]:
    """The batch dimensions to draw in front of `spec`, which may or may not include them.

    The env's own action spec settles it if the shape of one action happens to start like the batch size.
    """
    size, shape = tuple(batch_size), tuple(spec.shape)
    for_one_env = env_spec is not None and shape == tuple(env_spec.shape[len(size) :])
    return size if for_one_env or shape[: len(size)] != size else ()


class RandomActions:
    """Draws from the spec of a `RandomPolicy`, if there is one, and otherwise from the env's."""

    def __init__(self, env: SteppedEnv, policy: RandomPolicy | None) -> None:
        self._size, self._rows = tuple(env.batch_size), env.rows
        self._key = env.decode.key
        env_spec = bare_action_spec(env.action_spec, self._key) if not env.action_key else env.action_spec
        self._spec = env_spec if policy is None else policy.action_spec
        if self._key != ("action",):  # the policy has not been told where the action lies
            self._spec = bare_action_spec(self._spec, self._key)
        self._missing = missing_dimensions(self._spec, self._size, env_spec)
        if policy is not None and as_key(policy.action_key) not in (self._key, as_key(env.action_key), ("action",)):
            warnings.warn(
                f"the RandomPolicy has action_key={policy.action_key!r}, but its actions are recorded as "
                f"{format_key(self._key)}, which is where the env reads them",
                stacklevel=1,
            )
        if policy is not None and (misfit := self._misfit(env)):
            self._spec, self._missing = env_spec, missing_dimensions(env_spec, self._size, env_spec)
            if self._key != ("action",):
                self._spec = bare_action_spec(self._spec, self._key)
            warnings.warn(
                f"the RandomPolicy's spec does not fit the env ({misfit}), so it draws from the env's", stacklevel=1
            )

    def _misfit(self, env: SteppedEnv) -> str | None:
        """Why the env would refuse what the spec draws. Another library's spec can only be judged by its draws."""
        try:
            with PrivateGenerators(torch.device("cpu")):
                env.decode(self.draw(_TRIAL_STEPS), leading_dims=2)
        except ValueError as error:
            return str(error).partition(", but is ")[0]  # the numbers would make each worker's warning another
        return None

    def draw(self, steps: int) -> Arrays:
        """The actions under each key, as a policy would write them: [rows, steps, ...]."""
        drawn = self._spec.rand((steps, *self._missing))
        leading = (steps, *self._size)
        actions = {}
        for key, leaf in [(self._key, drawn)] if is_leaf(drawn) else leaves(drawn, self._key):
            by_step = to_rows(key, leaf, leading).reshape(steps, self._rows, *leaf.shape[len(leading) :])
            actions[key] = by_step.swapaxes(0, 1)
        return actions


class LegalActions:
    """Knows the masks on an env's tape. `idle_rows` gives the rows whose next step is not recorded."""

    def __init__(self, env: SteppedEnv, *, idle_rows: Callable[[], Sequence[int]]) -> None:
        self._env, self._idle_rows = env, idle_rows
        self._masks: list[ActionMask] = []
        #: The schema in which `_masks` were found.
        self._schema: Schema | None = None
        self._tape: Tape | None = None
        self._warned: set[Key] = set()

    def among(
        self, drawn: Any, *, tape: Tape, columns: Arrays, episode_start: np.ndarray, as_lists: bool
    ) -> Callable[[int], Any]:
        """What gives step `t` of `drawn`, made legal for observation `t` if there is a mask.

        `drawn` are decoded actions with time first, and `columns` record them.
        """
        is_new, self._tape = tape is not self._tape, tape  # a mask in `info` may come only with the first step
        if self._masks_on(tape) or is_new:

            def legal(t: int) -> Any:
                actions = self._take(select(drawn, t), tape, t, columns, episode_start)
                return actions.tolist() if as_lists else actions

            return legal
        return drawn.tolist().__getitem__ if as_lists else partial(select, drawn)

    def _take(self, actions: Any, tape: Tape, t: int, columns: Arrays, episode_start: np.ndarray) -> Any:
        for mask in self._masks_on(tape):
            field = tape.schema.fields[mask.key]
            strict = np.full(tape.rows, not field.may_be_empty)
            if len(idle_rows := self._idle_rows()):  # they get legal actions too, since some envs step them anyway
                strict[list(idle_rows)] = False
            if field.role is Role.INFO:  # it is recorded as zeros if a reset does not give it
                strict &= episode_start != t
            own = actions[mask.action_key] if isinstance(actions, dict) else actions
            if mask.make_legal(own, lambda key: tape.obs[key][:, t], strict=strict):
                self._env.decode.write(mask.action_key, own, columns[mask.action_key][:, t])
        return actions

    def _masks_on(self, tape: Tape) -> list[ActionMask]:
        if tape.schema is not self._schema:
            self._schema = tape.schema
            forms = {key: (field.shape, field.dtype) for key, field in tape.schema.stored_once.items()}
            self._masks, misfits = find_masks(self._env.decode.specs, len(self._env.batch_size), forms)
            for key in misfits:
                if key not in self._warned:
                    self._warned.add(key)
                    warn_of_misfit(key, forms[key])
        return self._masks
