"""Turns actions as a policy wrote them into what an env takes."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from distcollect.arrays import OBJECT, Arrays, Key, conform, numpy_dtype, own_copy, show, to_tensor
from distcollect.specs import DiscreteTensorSpec, OneHotDiscreteTensorSpec, TensorSpec, leaf_specs


class ActionDecoder:
    """Checks actions against a spec. Discrete ones become indices, and all get the spec's dtype.

    The result is one array, or a dict by full key for a composite spec. It never shares memory with the input.
    """

    def __init__(self, spec: TensorSpec, key: Key, batch_dims: int) -> None:
        self._leaves = {name: _Leaf(name, leaf, batch_dims) for name, leaf in leaf_specs(spec, key).items()}
        self._single = self._leaves.get(key)

    def __call__(self, written: Arrays, lead: int = 1) -> Any:
        """Decode arrays that have `lead` dimensions in front of each action."""
        if self._single:
            return self._single.decode(written, lead)
        return {key: leaf.decode(written, lead) for key, leaf in self._leaves.items()}

    def rewrite(self, actions: Arrays, out: Arrays) -> None:
        """Write a stretch of actions, [rows, steps, ...], into columns that hold them in a policy's own form."""
        for key, leaf in self._leaves.items():
            action, column = leaf.decode(actions, 2), out[key]
            if leaf.n and column.size != action.size:
                action = action[..., None] % column.shape[-1] == np.arange(column.shape[-1])
            if column.dtype == OBJECT:
                column[...] = action
            else:
                to_tensor(column).copy_(to_tensor(action.reshape(column.shape)))


class _Leaf:
    def __init__(self, key: Key, spec: TensorSpec, batch_dims: int) -> None:
        self.key = key
        self.dtype = numpy_dtype(spec.dtype)
        self.n = spec.n if isinstance(spec, DiscreteTensorSpec | OneHotDiscreteTensorSpec) else 0
        self.shape = tuple(spec.shape[batch_dims : -1 if isinstance(spec, OneHotDiscreteTensorSpec) else None])
        self.warned = False

    def decode(self, written: Arrays, lead: int) -> np.ndarray:
        action = written.get(self.key)
        if action is None:
            raise ValueError(f"the policy must write {show(self.key)}, but wrote {[show(key) for key in written]}")
        if self.dtype == OBJECT:
            return own_copy(action)
        if action.dtype.kind == "V":  # bfloat16
            action = to_tensor(action).float().numpy()
        given, wanted = action.shape[lead:], action.shape[:lead] + self.shape
        if self.n:
            return self._indices(action, given).reshape(wanted)
        if given != self.shape and _squeezed(given) != _squeezed(self.shape):
            raise self._refusal(action, given, f"have shape {list(self.shape)}")
        if action.dtype.kind == "f" and self.dtype.kind != "f" and (action == action.round()).all():
            action = action.astype(np.int64)  # torch's Bernoulli draws its bits as floats
        return conform(self.key, action.reshape(wanted), wanted, self.dtype).astype(self.dtype)

    def _indices(self, action: np.ndarray, given: tuple[int, ...]) -> np.ndarray:
        has_scores = bool(given) and (given[:-1] == self.shape or (len(given) == 1 and math.prod(self.shape) == 1))
        if has_scores and given[-1] == self.n:
            return np.asarray(action.argmax(-1))
        if action.dtype.kind in "biu" and _squeezed(given) == _squeezed(self.shape):
            indices = action.astype(np.int64)
        elif action.dtype.kind == "f" and has_scores:
            if not self.warned:
                self.warned = True
                message = f"{show(self.key)} has {given[-1]} floats for {self.n} discrete actions: taking the argmax"
                warnings.warn(message, stacklevel=1)
            indices = action.argmax(-1)
        else:
            raise self._refusal(action, given, f"be an integer index or have a last dimension of {self.n}")
        if indices.view(np.uint64).max() >= self.n:  # as unsigned, a negative index is huge
            raise ValueError(f"{show(self.key)} must be from 0 to {self.n - 1}, but is {indices.tolist()}")
        return indices

    def _refusal(self, action: np.ndarray, given: tuple[int, ...], rule: str) -> ValueError:
        return ValueError(f"{show(self.key)} must {rule}, but has shape {list(given)} and dtype {action.dtype}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def select(actions: Any, index: Any) -> Any:
    """`actions[index]`, for decoded actions of either form."""
    return {key: value[index] for key, value in actions.items()} if isinstance(actions, dict) else actions[index]
