"""Refuses a policy that cannot be shared, since what it gives for one row would depend on other rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from distcollect.compat.others import is_a
from distcollect.data import plain
from distcollect.data.arrays import Arrays, Key, format_key, own_copy, same_values, to_tensor
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.entries import Path
from distcollect.policy.holdings import format_path
from distcollect.policy.networks import modules_of
from distcollect.policy.parts import Parts
from distcollect.policy.saved_state import SavedState
from distcollect.policy.some_rows import count_rows, pick
from distcollect.policy.supply import some_names
from distcollect.util.seeding import generator_states

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: As a share of an output's largest value, where its last bits may differ.
_TOLERANCE = 0.02
#: How often a difference between two calls must repeat, since noise that no seed reaches may have made it.
_CONFIRMATIONS = 10


@dataclass(frozen=True, kw_only=True)
class Call:
    """A call of the policy that can be made again, with the same state of every generator."""

    #: It leaves its argument as it is.
    act: Callable[[Arrays], Arrays]
    bundle: Arrays
    #: The keys of the actions among its outputs.
    actions: Collection[Key]

    def make(self, bundle: Arrays | None = None) -> Arrays:
        return {key: own_copy(each) for key, each in self.act(bundle or self.bundle).items()}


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


class SharingCheck:
    """Watches some calls, fewer and fewer, and raises a `ValueError` if their outputs depend on other rows.

    A single trial would not do: a policy may forget all when an episode starts, and two discrete actions are often
    equal by chance.
    """

    def __init__(self, policy: ActingPolicy, *, device: torch.device) -> None:
        self._policy, self._device = policy, device
        self._calls, self._next_watched, self._has_seen_several_rows = 0, 1, False
        #: The names of the attributes and buffers that a call has been seen to change.
        self._changed: set[str] = set()
        #: The first call, in which episodes start, and the last watched one.
        self._earlier: list[Call] = []

    def is_due(self, rows: int) -> bool:
        """Count a call, and say whether to make it through `watch`."""
        self._calls += 1
        return self._calls >= self._next_watched or (rows > 1 and not self._has_seen_several_rows)

    def watch(self, call: Call) -> Arrays:
        """The call's outputs."""
        before = self._state()
        outputs = call.make()
        after = self._state()
        changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        self._changed |= {format_path(path) for path in changed if path[:-1] not in changed}
        has_several_rows = count_rows(call.bundle) > 1
        if self._changed or has_several_rows:
            with SavedState(Parts(self._policy.everything()), most_bytes=1 << 20):
                if self._changed:
                    outputs = self._refuse_memory(call)
                if has_several_rows:
                    self._refuse_mixed_rows(call, outputs)
        self._has_seen_several_rows |= has_several_rows
        self._earlier[1:] = [call]
        self._next_watched = self._calls * (2 if self._changed or self._calls < 4 else 4)
        return outputs

    def _refuse_memory(self, call: Call) -> Arrays:
        """Make the call again after other calls. It has been made once, so whatever it caches is there."""
        outputs, is_exact = call.make(), self._device.type == "cpu"  # a GPU's kernels need not repeat
        for other in self._earlier or [call]:
            other.make()
            again = call.make()
            if again.keys() != outputs.keys() or _different(outputs, again, is_exact=is_exact):
                raise ValueError(
                    f"the policy remembers earlier calls in {some_names(self._changed)}: it gave other outputs for the "
                    "same input. Under inference='node' a call has the rows of any workers, which that would mix up. "
                    "Keep state in the TensorDict, under 'next', and pass action_chunk instead of queueing actions"
                )
        return outputs

    def _refuse_mixed_rows(self, call: Call, outputs: Arrays) -> None:
        """Put the first row in the place of all others. Its action and its state must stay as they are."""
        if any(each.dtype.hasobject for each in call.bundle.values()):  # text is padded to the longest
            return
        drawn, alone = generator_states(self._device), pick(call.bundle, [0] * count_rows(call.bundle))
        own = {key: each[:1] for key, each in outputs.items() if key in call.actions or key[0] == "next"}

        def changed_by(bundle: Arrays) -> set[Key]:
            return _different(own, pick(call.make(bundle), slice(1)), is_exact=False)

        mixed = changed_by(alone)
        if generator_states(self._device) != drawn:  # how much it draws depends on the rows, and so do its draws
            return
        for _ in range(_CONFIRMATIONS):
            mixed = mixed and (mixed - changed_by(call.bundle)) & changed_by(alone)
        if mixed:
            raise ValueError(
                f"the policy's {format_key(min(mixed))} for one row depends on the other rows of its call, which under "
                "inference='node' are other workers'. It gets a batch size of [rows] even from single envs: give each "
                "softmax, mean, max or norm a dimension other than the first"
            )

    def _state(self) -> dict[Path, Hashable]:
        parts = Parts(self._policy.policy)
        return {
            (*part.path, step): _mark(value)
            for part in parts.all
            if not part.is_envs
            for step, value in parts.counted(part, part.thing).items()
        }


def _different(outputs: Arrays, others: Arrays, *, is_exact: bool) -> set[Key]:
    """The keys of `outputs` under which `others` has other values."""

    def are_equal(one: np.ndarray, other: np.ndarray) -> bool:
        if is_exact or one.dtype.kind not in "fV" or one.shape != other.shape or not one.size:
            return same_values(one, other)
        ours, theirs = to_tensor(one), to_tensor(other)
        largest = ours.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * largest + 1e-6, equal_nan=True)

    return {key for key, each in outputs.items() if key in others and not are_equal(each, others[key])}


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
