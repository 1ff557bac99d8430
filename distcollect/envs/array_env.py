"""The array-level env interface that the stepping loop drives."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from distcollect.arrays import OBJECT, Arrays, as_key, flatten, from_rows, numpy_dtype, show
from distcollect.envs.actions import ActionDecoder
from distcollect.envs.base import FLAGS, RESET, REWARD, TERMINATED, TRUNCATED, EnvBase, observation_specs
from distcollect.envs.tape import Fields, Tape
from distcollect.specs import leaf_specs

_RESERVED = {"next", "collector", "reward", *(flag[0] for flag in FLAGS)}


class ArrayEnv(EnvBase):
    """An env that writes straight into a tape. Its envs are the tape's rows from `first` on.

    It never resets by itself as far as the caller can see: `step_into` always writes the true next observation.
    """

    #: False if `reset_into` cannot cut one running episode short and leave the others alone.
    partial_resets = True
    #: True if a row that ended must not be reset: its next step is a dummy that yields the first observation.
    dummy_steps = False

    def start(self) -> None:
        """Tell an env that starts lazily that it is about to be used."""

    def was_disturbed(self) -> bool:
        """Whether somebody else has reset or stepped the env since the last call, as for an evaluation."""
        disturbed, self._disturbed = self._disturbed, False
        return disturbed

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        """Start new episodes in these ascending rows of the tape, and write their observation `t`."""
        raise NotImplementedError

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> Sequence[int]:
        """Take step `t` with the decoded actions of all the tape's rows; return the rows that ended, ascending.

        The step's flags are false beforehand.
        """
        raise NotImplementedError

    @cached_property
    def rows(self) -> int:
        return math.prod(self.batch_size)

    @cached_property
    def fields(self) -> Fields:
        """The shape and dtype of each observation and state entry, for one env."""
        fields = {}
        for key, spec in (observation_specs(self) | leaf_specs(self.state_spec)).items():
            if key[0] in _RESERVED or key == as_key(self.action_key):
                raise ValueError(f"the env has an observation named {show(key)}, which batches use: rename it")
            if tuple(spec.shape[: len(self.batch_size)]) != tuple(self.batch_size):
                raise ValueError(
                    f"the spec of {show(key)} has shape {list(spec.shape)}, "
                    f"which must start with the env's batch size {list(self.batch_size)}"
                )
            dtype = numpy_dtype(spec.dtype)
            fields[key] = (() if dtype == OBJECT else tuple(spec.shape[len(self.batch_size) :]), dtype)
        return fields

    @cached_property
    def decode(self) -> ActionDecoder:
        return ActionDecoder(self.action_spec, as_key(self.action_key), len(self.batch_size))

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self.fields, self.rows, 1)

    def _reset(self, td: TensorDictBase | None) -> TensorDictBase:
        self.start()
        mask = None if td is None else td.get(RESET, None)
        rows = list(range(self.rows)) if mask is None else np.flatnonzero(mask.numpy(force=True)).tolist()
        if rows:
            self.reset_into(self._tape, 1, rows, 0)
        return from_rows(self._observation(), tuple(self.batch_size))

    def _step(self, td: TensorDictBase) -> TensorDictBase:
        tape, size = self._tape, tuple(self.batch_size)
        given = flatten(td, size)
        tape.rewind()
        for key in leaf_specs(self.state_spec).keys() & given.keys():
            tape.put_rows(key, slice(0, self.rows), 0, given[key])
        self.step_into(tape, 0, self.decode(given), 0)
        ending = {REWARD: tape.reward.copy(), TERMINATED: tape.terminated.copy(), TRUNCATED: tape.truncated.copy()}
        return from_rows(self._observation() | ending, size)

    def _observation(self) -> Arrays:
        return {key: self._tape.read(key, slice(None), 1) for key in self._tape.obs}


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run `pip install '.[{extra}]'` in distcollect's folder", name=error.name
        ) from error
