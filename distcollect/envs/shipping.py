"""Sends user code to another process, with what it needs to run there."""

from __future__ import annotations

import io
import os
import sys
from dataclasses import dataclass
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


class _CpuPickler(cloudpickle.Pickler):
    """The receiver may have no GPU."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.is_cuda:
            return obj.detach().cpu().__reduce_ex__(self.proto)
        return super().reducer_override(obj)


def ship(name: str, thing: Any) -> bytes:
    file = io.BytesIO()
    try:
        _CpuPickler(file).dump(thing)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to another process ({error}): make what cannot be pickled where it is used"
        ) from error
    return file.getvalue()
