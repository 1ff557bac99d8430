"""Sends user code to another process, with what it needs to run there."""

from __future__ import annotations

import io
import marshal
import os
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import torch

from distcollect.envs.gym_backend import Registrations, export_registrations, import_registrations


@dataclass(frozen=True)
class Context:
    """The parts of a process's state that its factories and policies may rely on."""

    path: list[str]
    registrations: Registrations
    default_dtype: torch.dtype

    @staticmethod
    def capture() -> Context:
        return Context(
            [os.path.abspath(entry) for entry in sys.path], export_registrations(), torch.get_default_dtype()
        )

    def apply(self) -> None:
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        import_registrations(self.registrations)
        torch.set_default_dtype(self.default_dtype)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.is_cuda:  # the receiver may have no GPU
            return obj.detach().cpu().__reduce_ex__(self.proto)
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType) and _uses_global_module(obj):
            return self._dynamic_function_reduce(obj)  # by name, it would use a fresh import's weights
        return super().reducer_override(obj)


def _uses_global_module(function: FunctionType) -> bool:
    return any(isinstance(function.__globals__.get(name), torch.nn.Module) for name in function.__code__.co_names)


def ship(name: str, thing: Any) -> bytes:
    file = io.BytesIO()
    try:
        Pickler(file).dump(thing)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to another process ({error}): make what cannot be pickled where it is used"
        ) from error
    return file.getvalue()
