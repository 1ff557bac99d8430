"""Reads and loads the statistics of TorchRL's `VecNorm` transforms, without importing it."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch

from distcollect.compat.others import is_a
from distcollect.data.running_statistics import RunningStatistics

_KINDS = ("VecNorm", "VecNormV2")


class VecNorms:
    """Those among the transforms of one env."""

    def __init__(self, env: Any) -> None:
        modules = list(env.modules()) if isinstance(env, torch.nn.Module) else []
        found = {kind: [module for module in modules if is_a(module, kind, library="torchrl.")] for kind in _KINDS}
        self._transforms = {kind: transforms for kind, transforms in found.items() if transforms}
        self._may_be_empty = bool(self._transforms)

    def _quietly(self) -> contextlib.ExitStack:
        """A transform warns if it is asked or loaded before its first value."""
        stack = contextlib.ExitStack()
        if self._may_be_empty:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        return stack

    def read(self) -> RunningStatistics:
        with self._quietly():
            states = {kind: [each.get_extra_state() or {} for each in own] for kind, own in self._transforms.items()}
        self._may_be_empty = not all(map(all, states.values()))
        return {
            kind: [{name: tensor.numpy(force=True).copy() for name, tensor in state.items()} for state in own]
            for kind, own in states.items()
        }

    def load(self, statistics: RunningStatistics) -> None:
        for kind, moments in statistics.items():
            for transform, own in zip(self._transforms[kind], moments, strict=True):
                device = getattr(transform.parent, "device", None)
                with self._quietly():
                    transform.set_extra_state({name: torch.tensor(own[name], device=device) for name in own} or None)
