"""A worker's own GPU, and how GPU tensors get from one process to another, where the same GPU may not exist."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import nn

from distcollect.compat.others import when_cuda_starts

_RENDER_DEVICE = "MUJOCO_EGL_DEVICE_ID"
_own_gpu: torch.device | None = None


def own_gpu() -> torch.device | None:
    """The GPU of the worker whose code is running, if it has one."""
    return _own_gpu


def _is_one_gpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda" and device.index is not None


def _render_device(index: int) -> str:
    """EGL counts all the GPUs that a process may open, and CUDA only those in CUDA_VISIBLE_DEVICES."""
    listed = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")][index : index + 1]
    return listed[0] if listed and listed[0].isdecimal() else str(index)


def use_device(device: torch.device | None) -> None:
    """Make it what "cuda" means in this process, and where MuJoCo renders. This does not start CUDA."""
    global _own_gpu
    if device is not None and _is_one_gpu(device):
        _own_gpu = device
        os.environ.setdefault(_RENDER_DEVICE, _render_device(device.index))
        when_cuda_starts(lambda: torch.cuda.set_device(device))


@contextlib.contextmanager
def using_device(device: torch.device) -> Iterator[None]:
    """`use_device` for a while, in the script's process."""
    global _own_gpu
    if not _is_one_gpu(device):
        yield
        return
    before, was_set = _own_gpu, _RENDER_DEVICE in os.environ
    try:
        with torch.cuda.device(device):
            use_device(device)
            yield
    finally:
        _own_gpu = before
        if not was_set:
            os.environ.pop(_RENDER_DEVICE, None)


def is_gpu_tensor(thing: Any) -> bool:
    """Whether `thing` is a tensor on a GPU. A parameter is not counted, since it is pickled as its data, which is."""
    return isinstance(thing, torch.Tensor) and not isinstance(thing, nn.Parameter) and thing.is_cuda


class _ResultPickler(cloudpickle.Pickler):
    """Sends what is on a GPU by way of the CPU."""

    def reducer_override(self, obj: Any) -> Any:
        if is_on_gpu(obj):
            return _to_device_if_present, (obj.detach().cpu(), obj.device)
        return super().reducer_override(obj)


def is_on_gpu(thing: Any) -> bool:
    is_tensordict = isinstance(thing, TensorDictBase)
    return is_gpu_tensor(thing) or (is_tensordict and thing.device is not None and thing.device.type == "cuda")


def to_nearest_gpu(value: Any, device: torch.device) -> Any:
    """What was on `device`, on the worker's own GPU, or else on that one, on any, or with none on the CPU."""
    if _own_gpu is not None:
        return value.to(_own_gpu)
    count = torch.cuda.device_count()
    return value.to(device if (device.index or 0) < count else torch.device("cuda", 0)) if count else value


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
