"""Calls networks that take tensors, without the TensorDict, which costs as much as a small network."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, TensorDictModule
from tensordict.nn.probabilistic import interaction_type
from torch.distributions import Distribution, Independent, TransformedDistribution

from distcollect.compat.modules import bound_forward, unwrapped
from distcollect.data.arrays import Arrays, Key, Shape, flatten, nest, to_rows, to_tensor
from distcollect.policy.actor import EnvKeys, Policy, Rows, SizedActor
from distcollect.policy.saved_state import SavedState

_ACTION_LOG_PROB: Key = ("action_log_prob",)
#: What torch's layers, and the checks that people write, raise for an input that lacks a batch dimension.
_SHAPE_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)


def is_plain(policy: Any) -> bool:
    """Whether `policy` takes the observation tensor, rather than a TensorDict."""
    policy = unwrapped(policy)
    if hasattr(policy, "in_keys"):
        return False
    if isinstance(policy, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return True
    if not isinstance(policy, torch.nn.Module):
        return False
    first = next(iter(inspect.signature(policy.forward).parameters.values()), None)
    return first is None or not (first.name in ("td", "tensordict") or "TensorDict" in str(first.annotation))


class PlainActor(SizedActor):
    """Calls a plain module on the observation, and names its outputs."""

    def __init__(
        self, module: Policy, *, keys: EnvKeys, device: torch.device, save_state: Callable[[], SavedState]
    ) -> None:
        action_key, observation_keys = keys.action, keys.observations
        _refuse_unscaled_actions(module)
        if not action_key:
            raise TypeError(
                "a plain nn.Module gives one action tensor, but the env takes several: "
                "wrap a module for each in a TensorDictModule, and those in a TensorDictSequential"
            )
        names = [(*group, name) for group in ((), action_key[:-1]) for name in ("observation", "pixels")]
        usual = [key for key in names if key in observation_keys]
        taken = usual[:1] or observation_keys
        if len(taken) != 1:
            raise TypeError(
                f"a plain nn.Module takes one observation tensor, but the env gives {list(taken)}: "
                "wrap it in a TensorDictModule with the in_keys that it needs"
            )
        self._policy = self._module = module
        self._observation_key, self._action_key = taken[0], action_key
        self._size, self._save_state = keys.batch_size, save_state
        self._device = None if device.type == "cpu" else device
        self._may_need_a_batch = not keys.batch_size

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        if not rows.step:  # the script acts only between tapes
            self._module = bound_forward(self._policy)
        observed = inputs[self._observation_key]
        output = self._find_batch_size(observed) if self._may_need_a_batch else self._forward(observed, self._size)
        if type(output) is torch.Tensor:
            return {self._action_key: to_rows(self._action_key, output, self._size)}
        action, *others = output if isinstance(output, tuple) else (output,)
        if isinstance(action, list) and any(isinstance(each, torch.Tensor | Distribution) for each in action):
            raise TypeError("the policy returned a list of tensors: return a tuple of outputs, or stack one action")
        outputs = {self._action_key: action}
        if isinstance(action, Distribution):
            outputs[self._action_key] = chosen = _choose(action, interaction_type() or InteractionType.RANDOM)
            outputs[self._action_key[:-1] + _ACTION_LOG_PROB] = action.log_prob(chosen)
        outputs |= {(f"output_{place}",): value for place, value in enumerate(others, 1) if value is not None}
        written: Arrays = {}
        for key, value in outputs.items():
            written |= output_rows(key, value, self._size)
        return written

    def _forward(self, rows: np.ndarray, size: Shape) -> Any:
        if len(size) != 1:
            rows = rows.reshape(size + rows.shape[1:])
        if rows.dtype.kind == "O":
            return self._module(rows.tolist())
        return self._module(to_tensor(rows) if self._device is None else to_tensor(rows).to(self._device))

    def _find_batch_size(self, rows: np.ndarray) -> Any:
        """The first call, for a single env. A module that refuses one observation gets a batch of one from now on."""
        self._may_need_a_batch, before = False, self._save_state()
        try:
            return self._forward(rows.copy(), ())
        except _SHAPE_ERRORS:
            before.restore()
            with contextlib.suppress(*_SHAPE_ERRORS):
                output = self._forward(rows, (1,))
                self._size = (1,)
                return output
            raise


def _refuse_unscaled_actions(module: Any) -> None:
    """Stable-Baselines3's SAC and TD3 act from -1 to 1, and only their `predict` scales that to the env's bounds."""
    is_squashed = getattr(module, "squash_output", False) and hasattr(module, "unscale_action")
    if is_squashed and ((module.action_space.low != -1).any() or (module.action_space.high != 1).any()):
        raise ValueError(
            f"the forward of {type(module).__name__} gives actions from -1 to 1, not within {module.action_space}: "
            "pass a module whose forward returns policy.predict(observation.numpy())[0]"
        )


class DirectActor(SizedActor):
    """Does what a bare `TensorDictModule` with one output would do."""

    def __init__(self, policy: Any, *, in_keys: Sequence[Key], out_key: Key, batch_size: Shape) -> None:
        self._policy, self._in_keys, self._out_key, self._size = policy, in_keys, out_key, batch_size
        self._module = policy.module

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        if not rows.step:  # the script acts only between tapes
            self._module = bound_forward(self._policy.module)
        key, size, tensors = self._out_key, self._size, []
        for each in self._in_keys:
            tensors.append(to_tensor(inputs[each] if size else inputs[each][0, ...]))
        output = self._module(*tensors)
        if not isinstance(output, torch.Tensor):
            return output_rows(key, output[0] if isinstance(output, tuple) else output, size)
        return {key: to_rows(key, output, size)}


def output_rows(key: Key, value: Any, batch_size: Shape) -> Arrays:
    """One output of a network as rows, under `key` or nested in it."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value))  # a copy, since torch refuses some views
    if isinstance(value, torch.Tensor):
        return {key: to_rows(key, value, batch_size)}
    # Dicts, lists and other objects mean what they mean to a TensorDictModule.
    return flatten(TensorDictModule(lambda: value, in_keys=[], out_keys=[key])(nest({}, batch_size)), batch_size)


def _choose(distribution: Any, exploration: InteractionType) -> Any:
    """The action that `exploration` takes from `distribution`."""
    if exploration is InteractionType.RANDOM:
        return distribution.sample()
    if exploration is InteractionType.DETERMINISTIC:
        return _deterministic_action(distribution)
    statistic, action = exploration.name.lower(), None
    with contextlib.suppress(AttributeError, NotImplementedError):
        action = getattr(distribution, statistic)
    if action is None or (isinstance(action, torch.Tensor) and action.isnan().all()):  # a Categorical's mean is NaN
        raise ValueError(
            f"the policy returned a {type(distribution).__name__}, which has no {statistic}: "
            "use exploration_type='deterministic' or 'random'"
        )
    return action


def _deterministic_action(distribution: Any) -> Any:
    """The mode of a discrete distribution and the mean of a continuous one, taken before any squashing."""
    if (own_choice := getattr(distribution, "deterministic_sample", None)) is not None:  # as TorchRL's have
        return own_choice
    if isinstance(distribution, Independent):
        return _deterministic_action(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution):
        action = _deterministic_action(distribution.base_dist)
        for transform in distribution.transforms:
            action = transform(action)
        return action
    is_discrete = False
    with contextlib.suppress(AttributeError, NotImplementedError):  # a distribution need not state its support
        is_discrete = distribution.support.is_discrete
    return _choose(distribution, InteractionType.MODE if is_discrete else InteractionType.MEAN)
