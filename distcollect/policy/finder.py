"""Finds the modules that a policy refers to, by walking it as a pickler would."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distcollect.process.devices import is_gpu_tensor
from distcollect.shipping.pickling import Walk


class ModuleFinder(Walk):
    """Finds the modules and parameters that would travel with an object."""

    def __init__(self, thing: Any) -> None:
        self.found: dict[int, nn.Module | nn.Parameter] = {}
        #: All other tensors.
        self.tensors: dict[int, torch.Tensor] = {}
        self.gpu_tensors: dict[int, torch.Tensor] = {}
        super().__init__(thing)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module | nn.Parameter):
            self.found.setdefault(id(obj), obj)
        elif isinstance(obj, torch.Tensor):
            self.tensors[id(obj)] = obj
        if is_gpu_tensor(obj):
            self.gpu_tensors[id(obj)] = obj
        return super().persistent_id(obj)


class Format2Finder(ModuleFinder):
    """Finds what checkpoints of formats 1 and 2 hold, in order: nothing behind a `TensorDictModule`'s function."""

    def reduce_wrapper(self, obj: Any) -> None:
        return None
