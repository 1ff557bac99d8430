"""Lets one copy of a policy act with several versions in turn, as a server's must."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from distcollect.compat.modules import is_alone_in_its_memory
from distcollect.data.weights import Snapshot, StoredTensor
from distcollect.policy import values
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.tensors import overwrite


@dataclass(frozen=True, kw_only=True, eq=False)
class Version:
    """A version in the node's memory. Its tensors' stamps tell which of them it shares with others."""

    number: int
    stored: Snapshot
    #: The same in another copy-on-write mapping, where a write through the policy cannot spoil `stored`.
    lent: Snapshot
    #: The tensors that an earlier version may lack, and so leaves as the factory built them.
    late: Collection[str]


class VersionSwitch:
    """Changes only what differs between two versions.

    On the CPU a parameter is pointed at the node's copy, which takes neither time nor memory. On a GPU it keeps its
    address, which a CUDA graph may hold, and the values of the other versions in use wait there beside it.
    """

    def __init__(self, policy: ActingPolicy, *, device: torch.device, in_eval_mode: bool) -> None:
        self._policy, self._device, self._in_eval_mode = policy, device, in_eval_mode
        self._keeps_spares = device.type != "cpu"
        self.version: Version | None = None
        #: By name, the stamp of the value that each tensor has. One that is as it was built has none.
        self._held: dict[str, int] = {}
        self._spares: dict[int, torch.Tensor] = {}  # by stamp
        self._as_built: dict[str, torch.Tensor] = {}
        self._overwritten: set[str] = set()
        #: The changes of plain values that are in force, oldest first: each one's number, and how to take it back.
        self._changes: list[tuple[int, Callable[[], None]]] = []

    def use(self, version: Version, *, others: Iterable[Version]) -> None:
        """`others` are the versions that may be asked for again."""
        self.version = version
        self._policy.leave_eval_mode()
        self._switch_tensors(version, needed={each.stamp for other in others for each in other.stored.values()})
        self._switch_values(version.stored)
        self._policy.set_modes(version.stored)
        if self._in_eval_mode:
            self._policy.evaluate()

    def _switch_tensors(self, version: Version, *, needed: set[int]) -> None:
        tensors, wanted = self._policy.tensors(), values.tensors_in(version.stored)
        needed = needed | {stored.stamp for stored in wanted.values()}
        self._spares = {stamp: spare for stamp, spare in self._spares.items() if stamp in needed}
        for name in self._held.keys() - wanted.keys():
            del self._held[name]
            self._overwrite(name, tensors[name], self._as_built[name])
        for name, stored in wanted.items():
            tensor, held = tensors[name], self._held.get(name)
            if held == stored.stamp and not self._in_eval_mode:  # `eval` may change the weights
                continue
            if name in version.late and name not in self._as_built:
                self._as_built[name] = tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=True)
            if self._keeps_spares and held is not None and held != stored.stamp and held in needed:
                self._spares[held] = tensor.detach().clone()
            self._held[name] = stored.stamp
            if name not in self._overwritten and not self._keeps_spares and _can_point_at(tensor, stored):
                tensor.data = version.lent[name].read()
            else:
                spare = self._spares.pop(stored.stamp, None)
                self._overwrite(name, tensor, stored.read() if spare is None else spare)

    def _overwrite(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._overwritten.add(name)  # it may lie in a version's `lent` memory, which is then of no more use for it
        if not value.is_meta:
            overwrite(tensor, value, self._device)

    def _switch_values(self, version: Snapshot) -> None:
        wanted = values.changes_in(version)
        numbers = [values.change_number(stored) for _, stored in wanted]
        while [number for number, _ in self._changes] != numbers[: len(self._changes)]:
            self._changes.pop()[1]()
        for _, stored in wanted[len(self._changes) :]:
            self._changes.append((values.change_number(stored), self._policy.change(stored)))


def _can_point_at(tensor: torch.Tensor, stored: StoredTensor) -> bool:
    """A view of a parameter would go on showing the old memory."""
    is_plain = type(tensor) is nn.Parameter and stored.form.is_dense_like(tensor) and not tensor.is_inference()
    is_alike = is_plain and tensor.is_cpu and tensor.dtype is stored.form.dtype and tensor.is_contiguous()
    return is_alike and is_alone_in_its_memory(tensor)
