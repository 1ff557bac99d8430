"""The forms that a policy may take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule

from distcollect.arrays import Key, as_key, show

Policy = Callable[..., Any]


class RandomPolicy:
    """Draws each action from `action_spec`, whatever the observation."""

    def __init__(self, action_spec: Any, action_key: str | Key = "action") -> None:
        self.action_spec = bare_action_spec(action_spec, action_key)
        self.action_key = action_key

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        return td.set(self.action_key, self.action_spec.rand(missing_dimensions(self.action_spec, td.batch_size)))


def bare_action_spec(spec: Any, action_key: str | Key) -> Any:
    """`spec`, or its one entry if that is the action itself."""
    return spec[action_key] if hasattr(spec, "keys") and list(spec.keys()) == [action_key] else spec


def missing_dimensions(spec: Any, batch_size: Sequence[int], env_spec: Any = None) -> tuple[int, ...]:
    """The batch dimensions to draw in front of `spec`, which may or may not include them."""
    size = tuple(batch_size)
    one_env = env_spec is not None and tuple(spec.shape) == tuple(env_spec.shape[len(size) :])
    return size if one_env or tuple(spec.shape[: len(size)]) != size else ()


def asks_for(policy: Policy | None, key: Key) -> bool:
    return key in map(as_key, getattr(policy, "in_keys", ()))


def require_passed_on(key: Key, given: np.ndarray, returned: np.ndarray) -> None:
    """An env may give a first recurrent state and pass it on, but a policy must not displace what a step changes."""
    if given.dtype.kind == "O":  # objects need not define ==; one at a time, as a pickle records which are shared
        same = list(map(cloudpickle.dumps, given.flat)) == list(map(cloudpickle.dumps, returned.flat))
    else:
        same = np.array_equal(given, returned, equal_nan=given.dtype.kind == "f")
    if not same:
        raise ValueError(f"the policy wrote {show(('next', *key))}, which the env's step gives: use another key")


def as_tensordict_policy(policy: Policy, observation_keys: Sequence[Key], action_key: Key) -> Policy:
    """`policy` as a callable on TensorDicts: a plain module is given the observation tensor."""
    if not isinstance(policy, torch.nn.Module) or _takes_tensordict(policy):
        return policy
    usual = [key for key in (("observation",), ("pixels",)) if key in observation_keys]
    keys = usual[:1] or observation_keys
    if len(keys) != 1:
        raise TypeError(
            f"a plain nn.Module takes one observation tensor, but the env gives {list(keys)}: "
            "wrap it in a TensorDictModule with the in_keys that it needs"
        )
    return TensorDictModule(policy, in_keys=list(keys), out_keys=[action_key])


def _takes_tensordict(module: torch.nn.Module) -> bool:
    if hasattr(module, "in_keys"):
        return True
    if isinstance(module, torch.jit.ScriptModule):
        return False
    first = next(iter(inspect.signature(module.forward).parameters.values()), None)
    return first is not None and (first.name in ("td", "tensordict") or "TensorDict" in str(first.annotation))
