"""The base classes of our own envs, which have both faces."""

from __future__ import annotations

import importlib
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, flatten, from_rows
from distcollect.data.keys import NEXT_REWARD, RESET
from distcollect.data.schema import Role
from distcollect.envs.array_env import ArrayEnv, invoke
from distcollect.envs.base import EnvBase
from distcollect.envs.outcome import root_flags
from distcollect.envs.tensordict_adapter import TensorDictAdapter
from distcollect.loop.errors import OUR_CODE, again_if_specs_change
from distcollect.loop.tape import Tape


class NativeEnv(EnvBase, ArrayEnv):  # type: ignore[override]
    """An `ArrayEnv` whose `reset` and `step` on TensorDicts come for free, through a tape of one step."""

    def _as_array_env(self, *, specs_are_optional: bool = False) -> ArrayEnv:
        # The loop calls `bind`, and so would bypass what a subclass adds to the TensorDict methods.
        methods = ("_step", "_reset", "step", "reset")
        overridden = any(getattr(type(self), name) is not getattr(NativeEnv, name) for name in methods)
        return TensorDictAdapter(self) if overridden else self

    def was_disturbed(self) -> bool:
        disturbed, self._disturbed = self._disturbed, False
        return disturbed

    def continue_from(self, tape: Tape, t: int) -> None:
        for key, field in tape.schema.stored_once.items():
            self._tape.put_any(key, slice(0, self.rows), 1, tape.obs[key][:, t], field.role)

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self.schema, rows=self.rows, steps=1)

    def _reset(self, td: TensorDictBase | None) -> TensorDictBase:
        with OUR_CODE:
            self.start()
            mask = None if td is None else td.get(RESET, None)
            rows = list(range(self.rows)) if mask is None else np.flatnonzero(mask.numpy(force=True)).tolist()
            if rows:
                again_if_specs_change(lambda: self.reset_into(self._tape, 1, rows, 0))
            return from_rows(self._observation(), tuple(self.batch_size), self._tape.schema.groups)

    def _step(self, td: TensorDictBase) -> TensorDictBase:
        with OUR_CODE:
            tape, size = self._tape, tuple(self.batch_size)
            given = flatten(td, size)
            tape.rewind()
            for key in self.schema.keys_with(Role.STATE):
                if key in given:
                    tape.put_rows(key, slice(0, self.rows), 0, given[key])
            self.bind(tape, 0).step_on_arrays(0, self.decode(given))
            outcomes = {key[1:]: column[:, 0].copy() for key, column in tape.outcomes.items()}  # less their "next"
            return from_rows(self._observation() | outcomes, size, tape.schema.groups)

    def _outcome(self, result: TensorDictBase) -> Arrays:
        return super()._outcome(result) if NEXT_REWARD in self.schema.fields else root_flags(result, self)

    def _observation(self) -> Arrays:
        return {key: self._tape.read(key, slice(None), 1) for key in self._tape.obs}


class LibraryEnv(NativeEnv):
    """A `NativeEnv` around one object of another library, which `call` reaches too."""

    #: The library's own env.
    env: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(self if hasattr(self, name) else self.env, name, args, kwargs)]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run `pip install '.[{extra}]'` in distcollect's folder", name=error.name
        ) from error
