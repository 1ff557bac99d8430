"""Gets GPU tensors from one process to another, where the same GPU may not exist."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import nn


def is_gpu_tensor(thing: Any) -> bool:
    """Whether `thing` is a tensor on a GPU. A parameter is not counted, since it is pickled as its data, which is."""
    return isinstance(thing, torch.Tensor) and not isinstance(thing, nn.Parameter) and thing.is_cuda


class _ResultPickler(cloudpickle.Pickler):
    """Sends what is on a GPU by way of the CPU."""

    def reducer_override(self, obj: Any) -> Any:
        if is_gpu_tensor(obj) or (isinstance(obj, TensorDictBase) and obj.device and obj.device.type == "cuda"):
            return _to_device_if_present, (obj.detach().cpu(), obj.device)
        return super().reducer_override(obj)


def _to_device_if_present(value: Any, device: torch.device) -> Any:
    return value.to(device) if (device.index or 0) < torch.cuda.device_count() else value


def dump_result(result: Any) -> bytes:
    """Pickle what an env returned. A GPU tensor arrives on the same device if there is one, or else on the CPU."""
    file = io.BytesIO()
    _ResultPickler(file).dump(result)
    return file.getvalue()


class LooseTensors:
    """A policy's GPU tensors that are neither parameters nor buffers, and that `nn.Module.to` therefore leaves behind.

    Pickle or copy this together with the policy, after it. The new one then holds the new policy's tensors, wherever
    they are kept: in an attribute, a list or a closure.
    """

    def __init__(self, tensors: list[torch.Tensor], are_copies: bool = False) -> None:
        self._tensors, self._are_copies = tensors, are_copies

    def __reduce__(self) -> tuple[Any, ...]:
        return LooseTensors, (self._tensors, True)

    def __deepcopy__(self, memo: dict[int, Any]) -> LooseTensors:
        # A deep copy shares functions with the original, and so the tensors in their closures.
        return LooseTensors([memo[id(tensor)] for tensor in self._tensors if id(tensor) in memo], are_copies=True)

    def to(self, device: torch.device) -> None:
        """Move the tensors in place, unless they are the user's own."""
        for tensor in self._tensors if self._are_copies else ():
            if tensor.device != device:
                moved = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
                torch.utils.swap_tensors(tensor, moved)
