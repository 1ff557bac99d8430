"""Conversions between TensorDicts and the flat dicts of numpy arrays used inside the package.

Non-tensor values live in arrays of dtype object, with one element for each batch entry.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

Key = tuple[str, ...]
Shape = tuple[int, ...]
Arrays = dict[Key, np.ndarray]

OBJECT = np.dtype(object)
# numpy has no bfloat16, so its bits travel under a dtype that nothing else uses.
_BFLOAT16 = np.dtype([("bfloat16", np.int16)])


def as_key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def show(key: Key) -> str:
    """A key as the user would type it."""
    return repr(key[0] if len(key) == 1 else key)


def numpy_dtype(dtype: torch.dtype | None) -> np.dtype:
    return OBJECT if dtype is None else to_array(torch.empty(0, dtype=dtype)).dtype


def to_array(value: Any) -> np.ndarray:
    """A TensorDict's leaf as an array, sharing its memory where possible."""
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy(force=True).view(_BFLOAT16)
        return value.numpy(force=True)
    array = np.empty(tuple(value.batch_size), OBJECT)
    for index in np.ndindex(array.shape):
        array[index] = (value[index] if index else value).data
    return array


def to_tensor(array: np.ndarray) -> Any:
    """The reverse of `to_array`."""
    kind = array.dtype.kind
    if kind == "O":
        return _stack_objects(array)
    if kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _stack_objects(array: np.ndarray) -> Any:
    # Each object is wrapped by itself: tensordict would reinterpret a bare dict or list.
    if array.ndim == 0:
        return NonTensorData(array[()])
    return NonTensorStack(*(_stack_objects(array[i, ...]) for i in range(len(array))))


def own_copy(array: np.ndarray) -> np.ndarray:
    """A copy that shares nothing, not even the objects inside."""
    return copy.deepcopy(array) if array.dtype.kind == "O" else array.copy()


def leaves(td: TensorDictBase, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in td.items():
        if isinstance(value, torch.Tensor) or is_non_tensor(value) or not is_tensor_collection(value):
            yield (*prefix, name), value
        else:
            yield from leaves(value, (*prefix, name))


def to_rows(key: Key, value: Any, batch_size: Shape) -> np.ndarray:
    """A leaf as an array whose batch dimensions are merged into one dimension of rows."""
    array = to_array(value)
    ndim = len(batch_size)
    if array.shape[:ndim] != batch_size:
        raise ValueError(f"{show(key)} has shape {list(array.shape)}, but the batch size is {list(batch_size)}")
    return array if ndim == 1 else array.reshape(math.prod(batch_size), *array.shape[ndim:])


def flatten(td: TensorDictBase, batch_size: Shape) -> Arrays:
    """Every leaf of `td` as rows."""
    return {key: to_rows(key, value, batch_size) for key, value in leaves(td)}


def from_rows(rows: Mapping[Key, np.ndarray], batch_size: Shape) -> TensorDict:
    """The reverse of `flatten`."""
    return nest({key: to_tensor(a.reshape(batch_size + a.shape[1:])) for key, a in rows.items()}, batch_size)


def nest(
    flat: Mapping[Key, Any],
    batch_size: Shape,
    names: list[str | None] | None = None,
    device: torch.device | None = None,
) -> TensorDict:
    """A TensorDict of leaves whose shapes are known to be right."""
    entries: dict[str, Any] = {}
    groups: dict[str, dict[Key, Any]] = {}
    for key, value in flat.items():
        if len(key) == 1:
            entries[key[0]] = value
        else:
            groups.setdefault(key[0], {})[key[1:]] = value
    for name, group in groups.items():
        entries[name] = nest(group, batch_size, names, device)
    # The public constructor checks every leaf again, which would double the learner's cost per batch.
    return TensorDict._new_unsafe(entries, torch.Size(batch_size), device, names=names and list(names), nested=False)


def conform(key: Key, value: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """`value` as an array that can be stored under this shape and dtype with no broadcast or loss of kind."""
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(value, OBJECT)
    if array.shape == shape and (array.dtype == dtype or _casts_cleanly(array, dtype)):
        return array
    raise ValueError(
        f"{show(key)} should have shape {list(shape)} and dtype {dtype}, "
        f"but has shape {list(array.shape)} and dtype {array.dtype}"
    )


def _casts_cleanly(array: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind in "biu":
        return array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
    return dtype.kind != "O" and np.can_cast(array.dtype, dtype, "same_kind")
