"""The TensorDict face of every env, and the base class of the user's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from distcollect.data.arrays import Arrays, Key, Shape, blank, flatten, from_rows, group_shapes, leaves, nest, own_copy
from distcollect.data.keys import FLAGS, RESET, REWARD
from distcollect.data.spec_trees import spec_groups
from distcollect.data.specs import (
    CompositeSpec,
    Device,
    DiscreteTensorSpec,
    ShapeLike,
    TensorSpec,
    UnboundedContinuousTensorSpec,
    to_size,
)
from distcollect.envs.array_env import ArrayEnv, invoke
from distcollect.envs.outcome import root_flags, root_reward
from distcollect.envs.tensordict_adapter import TensorDictAdapter
from distcollect.loop.errors import ENV_CODE, OUR_CODE, again_if_specs_change
from distcollect.loop.rollout import roll_out
from distcollect.util import checks


class EnvBase:
    """An env, or a batch of envs, that takes and returns TensorDicts.

    A subclass assigns `observation_spec` and `action_spec`, and writes `_reset`, `_step` and `_set_seed`. It may also
    assign `state_spec`, `reward_spec` and `done_spec`. The shape of every spec starts with the env's batch size.
    `action_key` says where the action lies. With `()`, each entry of a composite `action_spec` lies under its own key.

    For several agents, give each group's `CompositeSpec` a shape that ends in its number of agents. Such an env, or one
    of TorchRL's, is reset when its root `done` says so, whatever the groups' flags are. Its root reward is the episode
    log's `return`. If it gives only nested rewards, the root reward is their sum, with one warning.

    Args:
        device: Where the env's TensorDicts lie. None is the CPU.
        batch_size: The dimensions of a batch of envs, such as `(4,)`. None is a single env.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from distcollect import BoundedTensorSpec, CompositeSpec, EnvBase, UnboundedContinuousTensorSpec
        >>> class Countdown(EnvBase):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.observation_spec = CompositeSpec(left=UnboundedContinuousTensorSpec(1))
        ...         self.action_spec = BoundedTensorSpec(-1, 1, shape=(1,))
        ...     def _reset(self, td):
        ...         return TensorDict(left=torch.tensor([3.0]))
        ...     def _step(self, td):
        ...         left = td["left"] - 1
        ...         return TensorDict(left=left, reward=td["action"], done=left == 0)
        ...     def _set_seed(self, seed):
        ...         pass
        >>> Countdown().rollout(10)["next", "left"].flatten().tolist()
        [2.0, 1.0, 0.0]
    """

    observation_spec: TensorSpec
    action_spec: TensorSpec
    action_key: str | Key = "action"
    #: Whether the env was reset or stepped through this face since a collector last looked.
    _disturbed = False

    def __init__(self, *, device: Device = None, batch_size: ShapeLike | None = None) -> None:
        self.device = torch.device("cpu" if device is None else device)
        self.batch_size = to_size(batch_size or ())

    # Defaults that a subclass may assign over. A __getattr__ would slow every attribute in the stepping loop.
    @cached_property
    def reward_spec(self) -> TensorSpec:
        """By default, one float for each env."""
        return UnboundedContinuousTensorSpec((*self.batch_size, 1))

    @cached_property
    def done_spec(self) -> TensorSpec:
        """By default, one bool for each env."""
        return DiscreteTensorSpec(2, (*self.batch_size, 1), dtype=torch.bool)

    @cached_property
    def state_spec(self) -> TensorSpec:
        """The entries that the env passes from one step to the next, other than observations. By default, none."""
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
        """Seed the episodes that start from the next `reset` on, and return the seed.

        Args:
            seed: A non-negative integer. A batch of envs draws a seed for each env from it.
        """
        self._set_seed(seed)
        return seed

    def reset(self, td: TensorDictBase | None = None, **keywords: Any) -> TensorDictBase:
        """Start new episodes, and return their first observations.

        Args:
            td: With a bool entry `"_reset"`, only the envs where it is true restart. The others keep their entries
                of `td`.
            **keywords: Go to a subclass's `_reset`, as the `options` of a task do.
        """
        self._disturbed = True
        size = tuple(self.batch_size)
        with OUR_CODE:
            given = {} if td is None else self._rows(td)
            mask = given.pop(RESET, None)
            with ENV_CODE:
                result = self._reset(td if td is None else td.clone(False), **keywords)
            result = self._as_tensordict(result)
            state = {key: own_copy(rows) for key, rows in flatten(result, size).items()}
            state.pop(RESET, None)
            state.update({flag: np.zeros((math.prod(size), 1), bool) for flag in FLAGS})
            if mask is not None:
                keep = ~mask.reshape(-1)
                for key, old in given.items():
                    state.setdefault(key, blank(old.shape, old.dtype))[keep] = old[keep]
            return self._on_device(from_rows(state, size, self._declared_groups | group_shapes(result)))

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Take one step, and return `td` with the observation, reward and flags that follow under `"next"`.

        Args:
            td: The current observation and state, with the action.
        """
        with OUR_CODE:
            self._check_batch(td, "step")
            self._disturbed = True
            # Without the flags: an env that returns an edited copy of its input would seem to have set them.
            given = td.exclude("next", "terminated", "truncated")
            with ENV_CODE:
                result = self._step(given)
            result = self._on_device(self._as_tensordict(result))
            if self._declared_groups and not self._declared_groups.items() <= group_shapes(result).items():
                result = self._on_device(self._regrouped(result))
            result.update(self._on_device(from_rows(self._outcome(result), tuple(self.batch_size))))
            if "next" in td.keys():  # noqa: SIM118 - iterating a TensorDict yields rows
                result = td.get("next").clone(False).update(result)
            return td.set("next", result)

    def rollout(
        self, max_steps: int, policy: Callable[..., Any] | None = None, break_when_any_done: bool = True
    ) -> TensorDictBase:
        """Reset, then step as a collector does. The result's last dimension is `"time"`.

        It has no `"collector"` entries. Unlike a collector, this uses the exploration type that is set around the call,
        lets a policy write a key on some steps only, and shows an `EnvBase` every output of the policy.

        Args:
            max_steps: The most steps to take.
            policy: Any policy that a collector takes. None takes random actions.
            break_when_any_done: Whether to stop at the first end of an episode. If False, envs that end are reset.
        """
        steps, stop_at_done = checks.integer("max_steps", max_steps, 1), bool(break_when_any_done)

        def attempt() -> TensorDictBase:
            # With a policy it works before the env's author has written its specs.
            env = self._as_array_env(specs_are_optional=policy is not None)
            env.start()
            return roll_out(
                env, steps=steps, policy=policy, device=torch.device(self.device), stop_at_done=stop_at_done
            )

        try:
            return self._on_device(again_if_specs_change(attempt))
        finally:
            self._disturbed = True  # a collector that shares this env must start new trajectories

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of each env object behind this one, and list the results.

        Args:
            name: The name of the method or attribute.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        return [invoke(self, name, args, kwargs)]

    def close(self) -> None:
        """Free whatever the env holds."""

    def _as_array_env(self, *, specs_are_optional: bool = False) -> ArrayEnv:
        return TensorDictAdapter(self, specs_are_optional=specs_are_optional)

    def _outcome(self, result: TensorDictBase) -> Arrays:
        """The root flags and the root reward of a step."""
        return root_flags(result, self) | {REWARD: root_reward(result, self)}

    @cached_property
    def _declared_groups(self) -> dict[Key, Shape]:
        specs = (getattr(self, "observation_spec", None), self.state_spec)
        return {key: shape for spec in specs for key, shape in spec_groups(spec, len(self.batch_size)).items()}

    def _regrouped(self, result: TensorDictBase) -> TensorDictBase:
        """`result` with the batch dimensions that the specs give its groups, which a plain dict cannot state."""
        size = tuple(self.batch_size)
        return nest(dict(leaves(result)), size, groups=self._declared_groups | group_shapes(result))

    def _check_batch(self, td: TensorDictBase, method: str) -> None:
        if tuple(td.batch_size) != tuple(self.batch_size):
            raise ValueError(
                f"{method} was given a TensorDict of batch size {list(td.batch_size)}, "
                f"but the env's batch size is {list(self.batch_size)}"
            )

    def _rows(self, td: TensorDictBase) -> Arrays:
        self._check_batch(td, "reset")
        return {key: own_copy(value) for key, value in flatten(td, tuple(self.batch_size)).items()}

    def _as_tensordict(self, result: Any) -> TensorDictBase:
        if not isinstance(result, dict | TensorDictBase):
            raise TypeError(f"{type(self).__name__} must return a TensorDict from _reset and _step, not {result!r}")
        return TensorDict(dict(result.items()), self.batch_size)

    def _on_device(self, td: TensorDictBase) -> TensorDictBase:
        return td if torch.device(self.device).type == "cpu" else td.to(self.device)
