"""Hands a policy what it wrote at the root on its last step, and `is_init`, once it looks for them.

Policies do not declare these inputs: TorchRL's Ornstein-Uhlenbeck module does not, and a function cannot. So the
policy's TensorDict makes them when they are first asked for, and those that nobody reads are never made.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, Key, Shape, as_key, blank, nest, own_copy, to_array, to_tensor
from distcollect.data.keys import IS_INIT
from distcollect.util import compat
from distcollect.worker.modules import modules_of
from distcollect.worker.policies import Policy, asks_for

(_IS_INIT,) = IS_INIT


class CarriedInputs:
    """Calls a policy on a TensorDict, to which it adds the inputs that the policy turns out to read.

    An input goes by the first part of its key, its name, so that a nested group comes as a whole.
    """

    def __init__(self, policy: Policy, *, batch_size: Shape, device: torch.device) -> None:
        self._policy, self._size, self._device = policy, batch_size, device
        #: The actor's columns of the entries to carry: [rows, steps, ...].
        self._columns: Arrays = {}
        #: The step of those columns that was written last, or None if they hold nothing to go on from.
        self.previous_step: int | None = None
        #: The names that the policy gets on every call, and those that wait until it asks.
        self._given: set[str] = set()
        self._waiting: set[str] = {_IS_INIT}
        #: The compiler would trace the lookups, so a compiled policy gets everything from the start.
        self._is_compiled = compat.has_compiled_parts(policy)
        self._calls = 0
        #: Whether the policy's first call showed that it uses `is_init`.
        self.reads_is_init = False
        #: The step that is being taken, and the step on which each row's episode began.
        self._now: tuple[int, np.ndarray] = (0, np.empty(0))

    @property
    def gives_is_init(self) -> bool:
        return _IS_INIT in self._given and IS_INIT not in self._columns

    def carry(self, columns: Arrays, *, other_inputs: Iterable[Key]) -> None:
        """Carry the entries of `columns` from now on."""
        self._columns = columns
        names = {key[0] for key in columns}
        present = {key[0] for key in other_inputs}
        self._given |= names & present  # a lookup inside a group that is there anyway would go unnoticed
        self._waiting = (self._waiting | names) - self._given
        if _IS_INIT in present:
            self._waiting.discard(_IS_INIT)

    def call(self, td: TensorDictBase, t: int, episode_start: np.ndarray) -> Any:
        """What the policy returns for step `t`."""
        self._now = t, episode_start
        if self._is_compiled and self._waiting:
            self._given |= self._waiting
            self._waiting = set()
        for name in sorted(self._given):  # in one order everywhere, since some are drawn at random
            for key, value in self._entries(name).items():
                if key not in td:
                    td.set(key, value)
        asked: set[str] = set()
        self._calls += 1
        if not self._waiting:
            result = self._policy(td)
        elif self._calls > 2:  # `is_init` is new on the first call, and the policy's own entries on the second
            result = compat.call_with_lazy_entries(self._policy, td, self._waiting, self._make, asked)
        else:
            result = self._try_new_inputs(td, asked)
        if self._calls == 1 and self.gives_is_init:
            # A recurrent module reads from a reshaped copy, where nothing sees what it asks for.
            self.reads_is_init = _IS_INIT in asked or any(asks_for(module, IS_INIT) for module in self._modules)
        return result

    def _try_new_inputs(self, td: TensorDictBase, asked: set[str]) -> Any:
        """Call the policy. If it takes every entry for an observation, and so fails on the new ones, withhold them."""
        spare, waiting = td.clone(), set(self._waiting)
        try:
            return compat.call_with_lazy_entries(self._policy, td, self._waiting, self._make, asked)
        except Exception as error:
            unasked = (waiting & self._given) - asked
            if not unasked:
                raise
            self._given -= waiting
            self._waiting = waiting - unasked
            try:
                result = compat.call_with_lazy_entries(self._policy, spare, self._waiting, self._make, asked)
            except Exception:
                raise error from error.__cause__
            message = f"the policy raised {error!r} with {sorted(unasked)} among its inputs, so it will not get them"
            warnings.warn(message, stacklevel=1)
            return result

    def _make(self, name: str) -> Any:
        """The entry or group that the policy has just asked for."""
        self._waiting.discard(name)
        self._given.add(name)
        return nest(self._entries(name), self._size).get(name).to(self._device)

    def _entries(self, name: str) -> dict[Key, Any]:
        t, episode_start = self._now
        starts = episode_start == t
        rows = {key: self._last_written(key, starts) for key in self._columns if key[0] == name}
        rows = rows or {IS_INIT: starts[:, None]}
        return {key: to_tensor(values.reshape(self._size + values.shape[1:])) for key, values in rows.items()}

    def _last_written(self, key: Key, starts: np.ndarray) -> np.ndarray:
        values = own_copy(self._columns[key][:, self.previous_step or 0])
        if self.previous_step is None:
            starts = np.ones_like(starts)
        if starts.any():
            values[starts] = blank((), values.dtype)
            if key in self._noise:
                values[starts] = to_array(self._noise[key](to_tensor(values[starts])))
        return values

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        return modules_of(self._policy)

    @cached_property
    def _noise(self) -> dict[Key, Callable[[torch.Tensor], torch.Tensor]]:
        """How to draw the entries that TorchRL's modules hold for a whole episode, given zeros of the right shape.

        These modules draw only when the entry is absent. Zeros would drop every feature, or end all exploration.
        """
        draws: dict[Key, Callable[[torch.Tensor], torch.Tensor]] = {}
        for module in self._modules:
            if _is_a(module, "ConsistentDropoutModule"):
                draws[_in_key(module, 1)] = _dropout_mask(module.consistent_dropout)
            elif _is_a(module, "TensorDictModule") and _is_a(module.module, "gSDEModule"):
                draws[_in_key(module, 2)] = torch.randn_like
        return draws


def _is_a(thing: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(thing).__mro__)


def _in_key(module: Any, place: int) -> Key:
    return as_key(module.in_keys[place])


def _dropout_mask(dropout: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda zeros: dropout.make_mask(input=zeros)
