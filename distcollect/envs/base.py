"""The TensorDict face of every env, and the base class of the user's own."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from distcollect.arrays import (
    OBJECT,
    Arrays,
    Key,
    as_key,
    conform,
    flatten,
    from_rows,
    leaves,
    nest,
    own_copy,
    show,
    to_tensor,
)
from distcollect.policies import (
    Policy,
    RandomPolicy,
    as_tensordict_policy,
    asks_for,
    missing_dimensions,
    require_passed_on,
)
from distcollect.specs import (
    CompositeSpec,
    Device,
    DiscreteTensorSpec,
    ShapeLike,
    UnboundedContinuousTensorSpec,
    leaf_specs,
    to_size,
)

FLAGS = DONE, TERMINATED, TRUNCATED = ("done",), ("terminated",), ("truncated",)
REWARD = ("reward",)
RESET = ("_reset",)
IS_INIT = ("is_init",)


class EnvBase:
    """An env, or a batch of envs, that takes and returns TensorDicts.

    A subclass assigns `observation_spec` and `action_spec`, and writes `_reset`, `_step` and `_set_seed`.
    """

    observation_spec: Any
    action_spec: Any
    action_key: str | Key = "action"
    _disturbed = False  # reset or stepped through this face, since a collector last looked

    def __init__(self, *, device: Device = None, batch_size: ShapeLike | None = None) -> None:
        self.device = torch.device("cpu" if device is None else device)
        self.batch_size = to_size(batch_size or ())

    # Defaults that a subclass may assign over. A __getattr__ would slow every attribute in the stepping loop.
    @cached_property
    def reward_spec(self) -> Any:
        return UnboundedContinuousTensorSpec((*self.batch_size, 1))

    @cached_property
    def done_spec(self) -> Any:
        return DiscreteTensorSpec(2, (*self.batch_size, 1), dtype=torch.bool)

    @cached_property
    def state_spec(self) -> Any:
        return CompositeSpec(shape=self.batch_size)

    def _reset(self, td: TensorDictBase | None) -> Any:
        """Start new episodes: in every env, or where the mask `td["_reset"]` is true."""
        raise NotImplementedError(f"{type(self).__name__} must define _reset(td)")

    def _step(self, td: TensorDictBase) -> Any:
        """The next observation with `reward`, and `done` or `terminated` and `truncated`."""
        raise NotImplementedError(f"{type(self).__name__} must define _step(td)")

    def _set_seed(self, seed: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _set_seed(seed)")

    def set_seed(self, seed: int) -> int:
        """Seed the episodes that start from the next `reset` on."""
        self._set_seed(seed)
        return seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """The first observations. With a `"_reset"` mask in `td`, the other envs keep their entries of `td`."""
        size, self._disturbed = tuple(self.batch_size), True
        given = {} if td is None else self._rows(td, "reset")
        mask = given.pop(RESET, None)
        state = flatten(self._as_tensordict(self._reset(td if td is None else td.clone(False))), size)
        state.pop(RESET, None)
        state = {key: own_copy(value) for key, value in state.items()}
        state.update({flag: np.zeros((math.prod(size), 1), bool) for flag in FLAGS})
        if mask is not None:
            keep = ~mask.reshape(-1)
            for key, old in given.items():
                state.setdefault(key, blank_like(old))[keep] = old[keep]
        return self._on_device(from_rows(state, size))

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Apply the action in `td`, and return `td` with `"next"` filled in."""
        self._check_batch(td, "step")
        self._disturbed = True
        # Without the flags: an env that returns an edited copy of its input would seem to have set them.
        given = td.exclude("next", "terminated", "truncated")
        result = self._on_device(self._as_tensordict(self._step(given)))
        result.update(self._on_device(from_rows(outcome(result), tuple(self.batch_size))))
        if "next" in td.keys():  # noqa: SIM118 - iterating a TensorDict yields rows
            result = td.get("next").clone(False).update(result)
        return td.set("next", result)

    def rollout(self, max_steps: int, policy: Policy | None = None, break_when_any_done: bool = True) -> TensorDictBase:
        """Reset, then take up to `max_steps` steps; the result's last dimension is `"time"`."""
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}")
        size, action_key = tuple(self.batch_size), as_key(self.action_key)
        td = self.reset()
        observed = [key for key, _ in leaves(td) if key not in FLAGS]
        policy = RandomPolicy(self.action_spec, self.action_key) if policy is None else policy
        if type(policy) is RandomPolicy:
            spec = policy.action_spec
            policy = RandomPolicy(
                spec.expand((*missing_dimensions(spec, size, self.action_spec), *spec.shape)), action_key
            )
        act = as_tensordict_policy(policy, observed, action_key)
        steps, done = [], torch.ones_like(td.get("done"))
        for _ in range(max_steps):
            if asks_for(policy, IS_INIT) and IS_INIT not in observed:
                td.set(IS_INIT, done)
            with torch.no_grad():
                td = self._step_with_state(act(td))
            steps.append({key: own_copy(value) for key, value in flatten(td, size).items()})
            done = td.get(("next", "done"))
            if len(steps) == max_steps or (break_when_any_done and done.any()):
                break
            td = td.select(*observed, strict=False).update(td.get("next").exclude("reward").clone())
            if done.any():
                td = self.reset(td.set("_reset", done))
        example = {key: value for step in steps for key, value in step.items()}
        columns = {}
        for key, value in example.items():
            column = np.stack([step[key] if key in step else blank_like(value) for step in steps], 1)
            columns[key] = to_tensor(column.reshape(size + column.shape[1:]))
        return self._on_device(nest(columns, (*size, len(steps)), [*(None for _ in size), "time"]))

    def _step_with_state(self, td: TensorDictBase) -> TensorDictBase:
        """`step`, keeping the recurrent state that a policy wrote under `"next"`."""
        if (state := td.pop("next", None)) is None:
            return self.step(td)
        size, state = tuple(self.batch_size), state.exclude(*FLAGS, REWARD)
        given = self._rows(td, "step")
        td = self.step(td)
        returned = flatten(td.get("next"), size)
        for key in returned.keys() & dict(leaves(state)).keys():
            require_passed_on(key, given.get(key, blank_like(returned[key])), returned[key])
        td.get("next").update(state)
        return td

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of each env object behind this one."""
        return [invoke(getattr(self, name), args, kwargs)]

    def close(self) -> None:
        """Free whatever the env holds."""

    def _check_batch(self, td: TensorDictBase, method: str) -> None:
        if tuple(td.batch_size) != tuple(self.batch_size):
            raise ValueError(
                f"{method} was given a TensorDict of batch size {list(td.batch_size)}, "
                f"but the env's batch size is {list(self.batch_size)}"
            )

    def _rows(self, td: TensorDictBase, method: str) -> Arrays:
        self._check_batch(td, method)
        return {key: own_copy(value) for key, value in flatten(td, tuple(self.batch_size)).items()}

    def _as_tensordict(self, result: Any) -> TensorDictBase:
        if not isinstance(result, dict | TensorDictBase):
            raise TypeError(f"{type(self).__name__} must return a TensorDict from _reset and _step, not {result!r}")
        return TensorDict(dict(result.items()), self.batch_size)

    def _on_device(self, td: TensorDictBase) -> TensorDictBase:
        return td if torch.device(self.device).type == "cpu" else td.to(self.device)


def outcome(result: TensorDictBase) -> Arrays:
    """The reward and the three flags of a step, as rows of shape [1], from those that the env gave."""
    if "next" in result.keys():  # noqa: SIM118
        raise ValueError("_step must return the next state itself, with no 'next' key around it")
    size = tuple(result.batch_size)

    def read(key: Key, dtype: type) -> np.ndarray | None:
        if (value := result.get(key, None)) is None:
            return None
        shape = size if value.shape == size else (*size, 1)
        return conform(key, value.numpy(force=True), shape, np.dtype(dtype)).astype(dtype).reshape(-1, 1)

    reward, (done, terminated, truncated) = read(REWARD, np.float32), (read(flag, bool) for flag in FLAGS)
    if reward is None and not any(key[-1] == "reward" for key, _ in leaves(result)):
        raise ValueError(f"the env's step gave no {show(REWARD)}")
    never = np.zeros((math.prod(size), 1), bool)
    done, truncated = (never if flag is None else flag for flag in (done, truncated))
    terminated = done & ~truncated if terminated is None else terminated
    return {
        REWARD: never.astype(np.float32) if reward is None else reward,
        DONE: done | terminated | truncated,
        TERMINATED: terminated,
        TRUNCATED: truncated | (done & ~terminated),
    }


def observation_specs(env: Any) -> dict[Key, Any]:
    """The leaves of an env's `observation_spec`, which may be a single spec."""
    spec = env.observation_spec
    return leaf_specs(spec, () if isinstance(spec, CompositeSpec) else ("observation",))


def blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, or None for objects."""
    return np.empty(shape, OBJECT) if dtype == OBJECT else np.zeros(shape, dtype)


def blank_like(array: np.ndarray) -> np.ndarray:
    return blank(array.shape, array.dtype)


def invoke(member: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return member(*args, **kwargs) if args or kwargs or inspect.isroutine(member) else member
