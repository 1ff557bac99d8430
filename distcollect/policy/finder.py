"""Finds the modules that a policy refers to, by walking it as a pickler would."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from torch import nn

from distcollect.process.devices import is_gpu_tensor
from distcollect.shipping.pickling import Pickler


class ModuleFinder(Pickler):
    """Finds the modules and parameters that would travel with an object."""

    def __init__(self, thing: Any) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, nn.Module | nn.Parameter] = {}
        #: All other tensors.
        self.tensors: dict[int, torch.Tensor] = {}
        self.gpu_tensors: dict[int, torch.Tensor] = {}
        self.dump(thing)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module | nn.Parameter):
            self.found.setdefault(id(obj), obj)
        elif isinstance(obj, torch.Tensor):
            self.tensors[id(obj)] = obj
        if is_gpu_tensor(obj):
            self.gpu_tensors[id(obj)] = obj
        is_numbers = isinstance(obj, torch.Tensor) or (isinstance(obj, np.ndarray) and not obj.dtype.hasobject)
        return "skipped" if is_numbers or isinstance(obj, torch.jit.ScriptModule) else None

    def reducer_override(self, obj: Any) -> Any:
        return self.reduce_or_skip(obj)


class Format2Finder(ModuleFinder):
    """Finds what checkpoints of formats 1 and 2 hold, in order: nothing behind a `TensorDictModule`'s function."""

    def reduce_wrapper(self, obj: Any) -> None:
        return None
