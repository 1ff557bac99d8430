"""Reads and loads the statistics of `NormalizeObservation`, `NormalizeReward` and wrappers that are built like them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from distcollect.data.running_statistics import Moments, RunningStatistics
from distcollect.envs.libs.gym.layers import inner_envs, layers, own_attribute, remote_envs_have

#: The attributes under which such wrappers keep a `RunningMeanStd`.
_KINDS = ("obs_rms", "return_rms")
_MOMENTS = ("mean", "var", "count")


class Normalisers:
    """The normalising wrappers around an env, and those inside a vector env."""

    def __init__(self, env: Any) -> None:
        around = layers(env)
        self._core = around[-1]
        every_layer = [*around, *(layer for inner in inner_envs(self._core) for layer in layers(inner))]
        self._wrappers = {
            kind: [layer for layer in every_layer if _has_moments(own_attribute(layer, kind))] for kind in _KINDS
        }

    @cached_property
    def _remote_kinds(self) -> list[str]:
        found = [kind for kind in _KINDS if remote_envs_have(self._core, kind)]
        return [kind for kind in found if all(map(_has_moments, self._core.get_attr(kind)))]

    def _holders(self, kind: str) -> tuple[list[Any], list[Any]]:
        """The `RunningMeanStd`s in this process, and copies of those in others."""
        remote = list(self._core.get_attr(kind)) if kind in self._remote_kinds else []
        return [getattr(wrapper, kind) for wrapper in self._wrappers[kind]], remote

    def read(self) -> RunningStatistics:
        statistics = {}
        for kind in _KINDS:
            local, remote = self._holders(kind)
            if holders := local + remote:
                statistics[kind] = [{name: np.array(getattr(each, name)) for name in _MOMENTS} for each in holders]
        return statistics

    def load(self, statistics: RunningStatistics) -> None:
        for kind, moments in statistics.items():
            local, remote = self._holders(kind)
            for holder, its_moments in zip(local + remote, moments, strict=True):
                _load(holder, its_moments)
            if remote:
                self._core.set_attr(kind, remote)


def _has_moments(holder: Any) -> bool:
    return all(isinstance(getattr(holder, name, None), int | float | np.ndarray | np.generic) for name in _MOMENTS)


def _load(holder: Any, moments: Moments) -> None:
    for name, value in moments.items():
        # Python's own number leaves float32 moments as they are, where numpy's would widen them.
        is_plain = type(getattr(holder, name)) in (int, float) and not value.ndim
        setattr(holder, name, value.item() if is_plain else value)
