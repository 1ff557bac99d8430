"""Turns actions as a policy wrote them into what an env takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distcollect.data.arrays import OBJECT, Arrays, Key, conform, format_key, numpy_dtype, own_copy, squeezed, to_tensor
from distcollect.data.keys import PRESENT
from distcollect.data.schema import Role, Schema
from distcollect.data.spec_trees import group_dims, leaf_specs
from distcollect.data.specs import DiscreteTensorSpec, OneHotDiscreteTensorSpec, TensorSpec

#: Gives the decoded actions of one step, from what the policy wrote and the rows whose actions the env ignores.
Decode = Callable[[Arrays, Sequence[int]], Any]


class ActionDecoder:
    """Checks actions against a spec. Discrete ones become indices, and all get the spec's dtype.

    The result is one array, or a dict by full key for a composite spec. It never shares memory with the input.
    """

    def __init__(self, spec: TensorSpec, key: Key, batch_dims: int) -> None:
        """`key` is where the actions lie. With `()`, each entry of a composite `spec` is an action at the root."""
        #: The spec of each action, by its full key.
        self.specs = leaf_specs(spec, key)
        #: Where a policy's one output goes: `key`, or for `()` the key of the only action if there is just one.
        self.key = next(iter(self.specs)) if not key and len(self.specs) == 1 else key
        self._leaves = {name: _Leaf(name, leaf, batch_dims) for name, leaf in self.specs.items()}
        self._single = self._leaves.get(key)
        #: The full key of each action, with the `batch_dims` of its field.
        self.group_dims = {name: group_dims(spec, name[len(key) :], batch_dims) for name in self._leaves}

    def __call__(self, written: Arrays, leading_dims: int = 1, idle_rows: Sequence[int] = ()) -> Any:
        """Decode arrays that have `leading_dims` in front of each action. The env ignores those of `idle_rows`."""
        if self._single:
            return self._single.decode(written, leading_dims, idle_rows)
        return {key: leaf.decode(written, leading_dims, idle_rows) for key, leaf in self._leaves.items()}

    def bind(self, first: Arrays, idle_rows: Sequence[int]) -> Decode:
        """The decoder for steps whose actions have the shapes and dtypes of `first`, which is checked.

        It leaves NaN among scores to `refuse_nan_actions`.
        """
        self(first, 1, idle_rows)
        bound = {key: leaf.bind(first[key]) for key, leaf in self._leaves.items()}
        if self._single:
            return bound[self._single.key]
        return lambda written, idle_rows: {key: decode(written, idle_rows) for key, decode in bound.items()}

    def decode_one(self, key: Key, written: Arrays) -> np.ndarray:
        """Decode the rows of one action."""
        return self._leaves[key].decode(written, 1, ())

    def rewrite(self, actions: Arrays, out: Arrays) -> None:
        """Write a stretch of actions, [rows, steps, ...], into columns that hold them in a policy's own form."""
        for key, leaf in self._leaves.items():
            self.write(key, leaf.decode(actions, 2, ()), out[key])

    def write(self, key: Key, action: np.ndarray, column: np.ndarray) -> None:
        """Write decoded actions into a column that holds them in a policy's own form."""
        if self._leaves[key].n and column.size != action.size:  # the policy writes scores, so the index becomes one-hot
            action = action[..., None] == np.arange(column.shape[-1])
        if column.dtype == OBJECT:
            column[...] = action
        else:
            to_tensor(column).copy_(to_tensor(action.reshape(column.shape)))


class _Leaf:
    """Decodes the actions under one key."""

    def __init__(self, key: Key, spec: TensorSpec, batch_dims: int) -> None:
        self.key = key
        self.dtype = numpy_dtype(spec.dtype)
        #: The number of choices, or 0 if the action is not discrete.
        self.n = spec.n if isinstance(spec, DiscreteTensorSpec | OneHotDiscreteTensorSpec) else 0
        self.shape = tuple(spec.shape[batch_dims : -1 if isinstance(spec, OneHotDiscreteTensorSpec) else None])

    def decode(self, written: Arrays, leading_dims: int, idle_rows: Sequence[int]) -> np.ndarray:
        action = written.get(self.key)
        if action is None:
            keys = ", ".join(map(format_key, written))
            raise ValueError(f"the policy must write {format_key(self.key)}, but wrote [{keys}]")
        if self.dtype == OBJECT:
            return own_copy(action)
        if action.dtype.kind == "V":  # bfloat16
            action = to_tensor(action).float().numpy()
        given, wanted = action.shape[leading_dims:], action.shape[:leading_dims] + self.shape
        if self.n:
            return self._indices(action, given, idle_rows).reshape(wanted)
        if given != self.shape and squeezed(given) != squeezed(self.shape):
            raise self._refusal(action, given, f"have shape {list(self.shape)}")
        return conform(self.key, action.reshape(wanted), wanted, self.dtype).astype(self.dtype)

    def bind(self, first: np.ndarray) -> Decode:
        key, dtype, wanted = self.key, self.dtype, (len(first), *self.shape)
        if first.dtype.kind in "biuf" and self._are_scores(first.shape[1:]) and first.shape[:-1] == wanted:
            return lambda written, idle_rows: written[key].argmax(-1)
        if first.dtype.kind == dtype.kind == "f" and first.shape == wanted:
            return lambda written, idle_rows: written[key].astype(dtype)
        return lambda written, idle_rows: self.decode(written, 1, idle_rows)

    def _are_scores(self, given: tuple[int, ...]) -> bool:
        """The shape alone says whether these are scores or indices, so a policy's first call fixes their meaning."""
        is_one_each = given[:-1] == self.shape or (len(given) == 1 and math.prod(self.shape) == 1)
        return bool(self.n) and given[-1:] == (self.n,) and is_one_each

    def _indices(self, action: np.ndarray, given: tuple[int, ...], idle_rows: Sequence[int]) -> np.ndarray:
        if self._are_scores(given):
            # argmax takes NaN for the largest value, so this finds any NaN in a fraction of the time that isnan takes.
            if action.dtype.kind == "f" and math.isnan(action.item(action.argmax())):
                self._refuse_nan(action, idle_rows)
            return np.asarray(action.argmax(-1))
        if action.dtype.kind not in "biuf" or squeezed(given) != squeezed(self.shape):
            raise self._refusal(action, given, f"be an integer index or have a last dimension of {self.n}")
        if action.dtype.kind == "f":  # torch's Bernoulli draws its bits as floats
            indices = np.where((action == action.round()) & (abs(action) <= self.n), action, -1).astype(np.int64)
        else:
            indices = action.astype(np.int64)
        if indices.view(np.uint64).max() >= self.n:  # as unsigned, a negative index is huge
            indices[list(idle_rows)] = 0
            if indices.view(np.uint64).max() >= self.n:
                advice = f": an index must be whole, and scores need a last dimension of {self.n}"
                raise ValueError(
                    f"{format_key(self.key)} must be from 0 to {self.n - 1}, but is {action.tolist()}"
                    + (advice if action.dtype.kind == "f" else "")
                )
        return indices

    def _refuse_nan(self, scores: np.ndarray, idle_rows: Sequence[int]) -> None:
        has_nan = np.isnan(scores).reshape(len(scores), -1).any(axis=1)
        has_nan[list(idle_rows)] = False
        if has_nan.any():
            row = int(has_nan.argmax())
            raise ValueError(f"{format_key(self.key)} holds NaN among the scores for env {row}: {scores[row].tolist()}")

    def _refusal(self, action: np.ndarray, given: tuple[int, ...], rule: str) -> ValueError:
        is_chunk = len(given) > 1 and (given[1:] == self.shape or self._are_scores(given[1:]))
        return ValueError(
            f"{format_key(self.key)} must {rule}, but has shape {list(given)} and dtype {action.dtype}"
            + (": if these are the actions of several steps, pass action_chunk" if is_chunk else "")
        )


def refuse_nan_actions(schema: Schema, recorded: Arrays) -> None:
    """Raise a `ValueError` if one of the recorded steps has a NaN in an action, other than an absent agent's."""
    for key in schema.keys_with(Role.ACTION):
        actions = recorded[key]
        if actions.dtype.kind not in "fV":
            continue
        is_nan = np.isnan(actions) if actions.dtype.kind == "f" else to_tensor(actions).isnan().numpy()
        present = recorded.get(key[:-1] + PRESENT) if schema.fields[key].batch_dims else None
        if is_nan.any() and (
            present is None or present.dtype != bool or is_nan[present.nonzero()[: is_nan.ndim]].any()
        ):
            raise ValueError(
                f"the policy wrote NaN in {format_key(key)}: its weights have diverged, or an input is NaN"
            )


def select(actions: Any, index: Any) -> Any:
    """`actions[index]`, for decoded actions of either form."""
    return {key: value[index] for key, value in actions.items()} if isinstance(actions, dict) else actions[index]
