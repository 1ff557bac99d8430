"""Calls a policy on a TensorDict, which has what it wrote at the root on its last step, and `is_init`, if it looks.

Policies do not declare these inputs: TorchRL's Ornstein-Uhlenbeck module does not, and a function cannot. So the
policy's TensorDict makes them when they are first asked for, and those that nobody reads are never made.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.compat.modules import has_compiled_parts
from distcollect.compat.others import is_a
from distcollect.compat.tensordicts import call_with_lazy_entries, only_calls_its_module
from distcollect.data.arrays import (
    Arrays,
    Key,
    Shape,
    as_key,
    blank,
    format_key,
    leaves,
    nest,
    own_copy,
    to_array,
    to_rows,
    to_tensor,
)
from distcollect.data.keys import FLAGS, IS_INIT
from distcollect.policy.actor import EnvKeys, Policy, Rows, SizedActor, asks_for
from distcollect.policy.parts import Parts
from distcollect.policy.plain_actor import DirectActor
from distcollect.policy.saved_state import SavedState

(_IS_INIT,) = IS_INIT


class TensorDictActor(SizedActor):
    """Returns the entries that the policy added, and those of the env's state.

    An input that is made on demand goes by the first part of its key, its name, so that a nested group comes whole.
    """

    def __init__(
        self, policy: Policy, *, keys: EnvKeys, device: torch.device, save_state: Callable[[], SavedState]
    ) -> None:
        self._policy, self._keys, self._size, self._device = policy, keys, keys.batch_size, device
        self._save_state = save_state
        self._flags = _false_flags(self._size)
        self._rows = Rows()
        self._previous_rewards = {key: shape for key, shape in keys.previous_rewards.items() if asks_for(policy, key)}
        #: What `rows.carried` was when the names below were last brought up to date.
        self._carried: Arrays = {}
        self._carried_keys: dict[str, list[Key]] = {}
        #: The names that the policy gets on every call, and those that wait until it asks.
        self._given: set[str] = set()
        self._waiting: set[str] = {_IS_INIT}
        #: The compiler would trace the lookups, so a compiled policy gets everything from the start.
        self._is_compiled = has_compiled_parts(policy)
        self._calls = 0

    def resize(self, rows: int) -> None:
        super().resize(rows)
        self._flags = _false_flags(self._size)

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        self._rows = rows
        for key, shape in self._previous_rewards.items():
            if key not in inputs:  # a worker learns from its first call, which begins its episodes, that it is needed
                inputs = inputs | {key: np.zeros((len(rows), *shape), np.float32)}
        if (self._calls or rows.carried) and rows.carried is not self._carried:
            self._carry(rows.carried, other_inputs=inputs)
        if self._is_compiled and self._waiting:
            self._given |= self._waiting
            self._waiting = set()
        given = self._as_tensors(inputs) | self._flags
        if self._given:  # in one order everywhere, since some are drawn at random
            for key, value in self._entries(sorted(self._given)).items():
                given.setdefault(key, value)
        td = nest(given, self._size, groups=self._keys.groups)
        if self._device.type != "cpu":
            td = td.to(self._device)
            given = dict(leaves(td))
        result = self._call(td)
        if result is None:  # it wrote in place
            result = td
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"the policy returned a {type(result).__name__}: it must return a TensorDict, "
                "or be a plain nn.Module from observation to action"
            )
        outputs, outcomes = {}, self._keys.outcomes
        for key, value in leaves(result):
            if key in outcomes or (key == IS_INIT and self._gives_is_init):
                continue
            if key not in inputs or key in self._keys.state:
                outputs[key] = to_rows(key, value, self._size)
            elif self._calls == 1 and isinstance(value, torch.Tensor) and not value.equal(given[key]):
                warnings.warn(f"the policy overwrote {format_key(key)}, but batches keep the env's value", stacklevel=1)
        return outputs

    def shortcut(self, inputs: Arrays, outputs: Arrays) -> SizedActor | None:
        """A quicker actor, if the first call shows that the policy only passes tensors through a network."""
        policy: Any = self._policy
        if self._device.type != "cpu" or len(self._size) > 1 or not only_calls_its_module(policy):
            return None
        in_keys, out_keys = (list(map(as_key, keys)) for keys in (policy.in_keys, policy.out_keys_source))
        takes_tensors = all(key in inputs and inputs[key].dtype.kind != "O" for key in in_keys)
        if takes_tensors and len(out_keys) == 1 and out_keys == [key for key in outputs if key not in inputs]:
            return DirectActor(policy, in_keys=in_keys, out_key=out_keys[0], batch_size=self._size)
        return None

    @property
    def _gives_is_init(self) -> bool:
        return _IS_INIT in self._given and IS_INIT not in self._carried

    def _carry(self, carried: Arrays, *, other_inputs: Arrays) -> None:
        self._carried = carried
        names = {key[0] for key in carried}
        self._carried_keys = {name: [key for key in carried if key[0] == name] for name in names}
        present = {key[0] for key in other_inputs}
        self._given |= names & present  # a lookup inside a group that is there anyway would go unnoticed
        self._waiting = (self._waiting | names) - self._given
        if _IS_INIT in present:
            self._waiting.discard(_IS_INIT)

    def _call(self, td: TensorDictBase) -> Any:
        asked: set[str] = set()
        self._calls += 1
        if not self._waiting:
            result = self._policy(td)
        elif self._calls > 2:  # `is_init` is new on the first call, and the policy's own entries on the second
            result = call_with_lazy_entries(self._policy, td, self._waiting, self._make, asked)
        else:
            result = self._try_new_inputs(td, asked)
        if self._calls == 1 and self._gives_is_init:
            # A recurrent module reads from a reshaped copy, where nothing sees what it asks for.
            reads_it = _IS_INIT in asked or any(asks_for(module, IS_INIT) for module in self._modules)
            self.reads = (IS_INIT,) if reads_it else ()
        return result

    def _try_new_inputs(self, td: TensorDictBase, asked: set[str]) -> Any:
        """Call the policy. If it takes every entry for an observation, and so fails on the new ones, withhold them."""
        spare, waiting, before = td.clone(), set(self._waiting), self._save_state()
        try:
            return call_with_lazy_entries(self._policy, td, self._waiting, self._make, asked)
        except Exception as error:
            unasked = (waiting & self._given) - asked
            if not unasked:
                raise
            before.restore()
            self._given -= waiting
            self._waiting = waiting - unasked
            try:
                result = call_with_lazy_entries(self._policy, spare, self._waiting, self._make, asked)
            except Exception:
                raise error from error.__cause__
            message = f"the policy raised {error!r} with {sorted(unasked)} among its inputs, so it will not get them"
            warnings.warn(message, stacklevel=1)
            return result

    def _make(self, name: str) -> Any:
        """The entry or group that the policy has just asked for."""
        self._waiting.discard(name)
        self._given.add(name)
        return nest(self._entries([name]), self._size).get(name).to(self._device)

    def _as_tensors(self, arrays: Arrays) -> dict[Key, Any]:
        if len(size := self._size) == 1:
            return {key: to_tensor(values) for key, values in arrays.items()}
        return {key: to_tensor(values.reshape(size + values.shape[1:])) for key, values in arrays.items()}

    def _entries(self, names: list[str]) -> dict[Key, Any]:
        """What the policy wrote under these names on its last step, where the episode goes on, and `is_init`."""
        cleared, entries = self._rows.afresh().nonzero()[0], {}
        for name in names:
            if name not in self._carried_keys:
                entries[IS_INIT] = self._rows.starts()[:, None]
            for key in self._carried_keys.get(name, ()):
                values = entries[key] = own_copy(self._rows.last_output(key))
                if len(cleared):
                    values[cleared] = blank((), values.dtype)
                    if key in self._noise:
                        values[cleared] = to_array(self._noise[key](to_tensor(values[cleared])))
        return self._as_tensors(entries)

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        return [part.thing for part in Parts(self._policy).all if isinstance(part.thing, torch.nn.Module)]

    @cached_property
    def _noise(self) -> dict[Key, Callable[[torch.Tensor], torch.Tensor]]:
        """How to draw the entries that TorchRL's modules hold for a whole episode, given zeros of the right shape.

        These modules draw only when the entry is absent. Zeros would drop every feature, or end all exploration.
        """
        draws: dict[Key, Callable[[torch.Tensor], torch.Tensor]] = {}
        for module in self._modules:
            if is_a(module, "ConsistentDropoutModule"):
                draws[_in_key(module, 1)] = _dropout_mask(module.consistent_dropout)
            elif is_a(module, "TensorDictModule") and is_a(module.module, "gSDEModule"):
                draws[_in_key(module, 2)] = torch.randn_like
        return draws


def _false_flags(batch_size: Shape) -> dict[Key, torch.Tensor]:
    return {flag: torch.zeros((*batch_size, 1), dtype=torch.bool) for flag in FLAGS}


def _in_key(module: Any, place: int) -> Key:
    return as_key(module.in_keys[place])


def _dropout_mask(dropout: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda zeros: dropout.make_mask(input=zeros)
