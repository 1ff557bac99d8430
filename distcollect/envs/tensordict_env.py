"""Drives an env that speaks only TensorDicts: a subclass of `EnvBase`, or one of TorchRL's."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.arrays import Arrays, as_key, flatten, from_rows, numpy_dtype, show
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import FLAGS, RESET, REWARD, TERMINATED, TRUNCATED, blank, invoke, observation_specs, outcome
from distcollect.envs.tape import Rows, Tape
from distcollect.policies import bare_action_spec
from distcollect.specs import (
    CompositeSpec,
    DiscreteTensorSpec,
    NonTensorSpec,
    OneHotDiscreteTensorSpec,
    TensorSpec,
    leaf_specs,
)


class TensorDictEnv(ArrayEnv):
    """Everything that the env returns is recorded, and is its input on the next step."""

    def __init__(self, env: Any) -> None:
        super().__init__(batch_size=tuple(env.batch_size))
        self.env = env
        self.action_key = env.action_key
        self.observation_spec = _our_spec(env.observation_spec)
        self.state_spec = _our_spec(env.state_spec)
        self.action_spec = bare_action_spec(_our_spec(env.action_spec), env.action_key)
        self._required = observation_specs(self).keys()
        self._action_specs = leaf_specs(self.action_spec, as_key(self.action_key))
        self._size = tuple(env.batch_size)

    def _set_seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def was_disturbed(self) -> bool:
        return bool(vars(self.env).pop("_disturbed", False))

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        chosen = np.array(rows) - first
        td = None
        if len(rows) < self.rows:
            mask = np.zeros((self.rows, 1), bool)
            mask[chosen] = True
            td = self._input(tape, t, first, {RESET: mask})
        result = flatten(self.env.reset(td), self._size)
        self._put(tape, t, chosen + first, {key: values[chosen] for key, values in result.items()})
        for key, column in tape.obs.items():
            if key not in result:
                column[rows, t] = blank((), column.dtype)

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        rows = slice(first, first + self.rows)
        written = actions if isinstance(actions, dict) else {as_key(self.action_key): actions}
        encoded = {key: _encode(spec, written[key][rows]) for key, spec in self._action_specs.items()}
        following = self.env.step(self._input(tape, t, first, encoded)).get("next")
        result = flatten(following, self._size)
        self._put(tape, t + 1, rows, result)
        for key, column in tape.obs.items():
            if key not in result:
                column[rows, t + 1] = column[rows, t]
        ending = outcome(following)
        return tape.put_outcome(rows, t, *(ending[key][:, 0] for key in (REWARD, TERMINATED, TRUNCATED)))

    def _input(self, tape: Tape, t: int, first: int, extra: Arrays) -> TensorDictBase:
        state = {key: tape.read(key, slice(first, first + self.rows), t) for key in tape.obs}
        flags = {flag: np.zeros((self.rows, 1), bool) for flag in FLAGS}
        td = from_rows(state | flags | extra, self._size)
        return td if self.env.device is None or self.env.device.type == "cpu" else td.to(self.env.device)

    def _put(self, tape: Tape, t: int, rows: Rows, result: Arrays) -> None:
        self.was_disturbed()  # that was us
        if missing := self._required - result.keys():
            raise ValueError(f"the env gave no {', '.join(map(show, missing))}, which its observation_spec has")
        for key, values in result.items():
            if key not in (*FLAGS, REWARD, RESET) and key not in self._action_specs:
                tape.declare(key, values.shape[1:], values.dtype)
                tape.put_rows(key, rows, t, values)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(getattr(self.env, name), args, kwargs)]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # TorchRL refuses to close an env that has not started
            self.env.close()


def _encode(spec: TensorSpec, decoded: np.ndarray) -> np.ndarray:
    if isinstance(spec, OneHotDiscreteTensorSpec):
        decoded = decoded[..., None] == np.arange(spec.n)
    return decoded.astype(numpy_dtype(spec.dtype))


def _our_spec(spec: Any) -> Any:
    """A TorchRL spec as ours, by class name."""
    if isinstance(spec, TensorSpec):
        return spec
    classes = {cls.__name__ for cls in type(spec).__mro__}
    if "Composite" in classes:
        return CompositeSpec(
            {name: _our_spec(child) for name, child in spec.items() if child is not None}, shape=spec.shape
        )
    if "NonTensor" in classes:
        return NonTensorSpec(spec.shape, example_data=spec.example_data)
    if "OneHot" in classes and "MultiOneHot" not in classes:
        return OneHotDiscreteTensorSpec(spec.shape[-1], spec.shape, dtype=spec.dtype)
    if "Categorical" in classes and not classes & {"MultiCategorical", "Binary"}:
        return DiscreteTensorSpec(spec.space.n, spec.shape, dtype=spec.dtype)
    return _ForeignSpec(spec)


class _ForeignSpec(TensorSpec):
    def __init__(self, spec: Any) -> None:
        super().__init__(spec.shape, None, spec.dtype)
        self._spec = spec

    def _draw(self, shape: torch.Size) -> torch.Tensor:
        value: torch.Tensor = self._spec.rand(shape[: len(shape) - len(self._spec.shape)])
        return value

    def _allows(self, value: torch.Tensor) -> Any:
        return self._spec.is_in(value.to(self._spec.device))
