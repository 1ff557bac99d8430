"""Refuses a policy that cannot be shared, since what it gives for one row would depend on other rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from distcollect.compat.others import is_a
from distcollect.data import plain
from distcollect.data.arrays import Arrays, own_copy, same_values, to_tensor
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.entries import Path
from distcollect.policy.holdings import format_path
from distcollect.policy.networks import modules_of
from distcollect.policy.parts import Parts
from distcollect.policy.saved_state import SavedState
from distcollect.policy.supply import some_names

#: A call of the policy that can be made again, with the same inputs and the same state of every generator.
Call = Callable[[], Arrays]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: A GPU's kernels need not repeat bit for bit.
_GPU_TOLERANCE = 1e-2


def refuse_batch_statistics(policy: ActingPolicy) -> None:
    for name, module in modules_of(policy.networks).items():
        is_scripted = isinstance(module, torch.jit.ScriptModule) and module.original_name.startswith("BatchNorm")
        if not (isinstance(module, _BATCH_NORMS) or is_scripted or is_a(module, "BatchRenorm1d")):
            continue
        if module.training or not getattr(module, "track_running_stats", True):
            state = "is in train mode" if module.training else "has track_running_stats=False"
            remedy = "call its eval()" if module.training else "use another norm, such as LayerNorm"
            raise ValueError(
                f"the policy's batch norm {name!r} {state}, so under inference='node' one worker's rows would be "
                f"normalised by those of others: {remedy}"
            )


class MemoryCheck:
    """Watches some calls, fewer and fewer, for changes in what the policy holds.

    Once it has seen one, it makes each watched call twice, with another input in between. A single trial would not do:
    a policy may forget all when an episode starts, and two discrete actions are often equal by chance.
    """

    def __init__(self, policy: ActingPolicy, *, device: torch.device) -> None:
        self._policy, self._tolerance = policy, 0.0 if device.type == "cpu" else _GPU_TOLERANCE
        self._calls, self._next_watched = 0, 1
        self._changed: set[str] = set()
        #: The first call, in which episodes start, and the last watched one. They take turns as the other input.
        self._others: list[Call] = []
        self._trials = 0

    def is_due(self) -> bool:
        """Count a call, and say whether to make it through `watch`."""
        self._calls += 1
        return self._calls >= self._next_watched

    def watch(self, call: Call) -> Arrays:
        """The call's outputs. Raises a `ValueError` if they depend on earlier calls."""
        before = self._state()
        outputs = call()
        after = self._state()
        changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        self._changed |= {format_path(path) for path in changed if path[:-1] not in changed}
        self._others = self._others or [call, call]
        if self._changed:
            outputs = self._repeat(call, other=self._others[self._trials % 2])
        self._others[1] = call
        self._next_watched = self._calls * (2 if self._changed or self._calls < 4 else 4)
        return outputs

    def _repeat(self, call: Call, *, other: Call) -> Arrays:
        """The call has been made once, so whatever it caches is there."""
        self._trials += 1
        with SavedState(Parts(self._policy.everything()), most_bytes=1 << 20):
            first = {key: own_copy(each) for key, each in call().items()}
            other()
            again = call()
            if first.keys() == again.keys() and all(self._are_equal(first[key], again[key]) for key in first):
                return first
        raise ValueError(
            f"the policy remembers earlier calls in {some_names(self._changed)}: it gave other outputs for the same "
            "input. Under inference='node' its calls have the rows of any workers, which that would mix up. Keep state "
            "in the TensorDict, under 'next', and pass action_chunk in the place of a queue of actions"
        )

    def _are_equal(self, one: np.ndarray, other: np.ndarray) -> bool:
        if not self._tolerance or one.dtype.kind not in "fV" or one.shape != other.shape:
            return same_values(one, other)
        return torch.allclose(to_tensor(one), to_tensor(other), self._tolerance, self._tolerance, equal_nan=True)

    def _state(self) -> dict[Path, Hashable]:
        parts = Parts(self._policy.policy)
        return {
            (*part.path, step): _mark(value)
            for part in parts.all
            if not part.is_envs
            for step, value in parts.counted(part, part.thing).items()
        }


class _Same:
    """Equal to another only if they hold one object."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _mark(value: Any) -> Hashable:
    if isinstance(value, Iterator):  # nothing shows how far it has come
        return object()
    return plain.fingerprint(value) if plain.is_plain(value) else _Same(value)
