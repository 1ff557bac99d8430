"""Conversions between TensorDicts and the flat dicts of numpy arrays used inside the package.

Non-tensor values live in arrays of dtype object, with one element for each batch entry.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

from distcollect.compat.tensordicts import unchecked_tensordict

Key = tuple[str, ...]
Shape = tuple[int, ...]
Arrays = dict[Key, np.ndarray]

OBJECT = np.dtype(object)
# numpy has no bfloat16, so its bits travel under a dtype that nothing else uses.
_BFLOAT16 = np.dtype([("bfloat16", np.int16)])


def as_key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def format_key(key: Key) -> str:
    """A key as the user would type it."""
    return repr(key[0] if len(key) == 1 else key)


def numpy_dtype(dtype: torch.dtype | None) -> np.dtype:
    return OBJECT if dtype is None else to_array(torch.empty(0, dtype=dtype)).dtype


def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for anything that numpy takes as one."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, or None for objects."""
    return np.empty(shape, OBJECT) if dtype == OBJECT else np.zeros(shape, dtype)


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two arrays hold the same values, NaN and objects included."""
    if one.dtype.kind == "O":  # objects need not define ==; one at a time, as a pickle records which are shared
        return list(map(cloudpickle.dumps, one.flat)) == list(map(cloudpickle.dumps, other.flat))
    return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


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
    if not array.size:
        return NonTensorData(None, batch_size=array.shape)
    return NonTensorStack(*(_stack_objects(array[i, ...]) for i in range(len(array))))


def own_copy(array: np.ndarray) -> np.ndarray:
    """A copy that shares nothing, not even the objects inside."""
    return copy.deepcopy(array) if array.dtype.kind == "O" else array.copy()


def is_leaf(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_non_tensor(value) or not is_tensor_collection(value)


def leaves(td: TensorDictBase, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in td.items():
        if is_leaf(value):
            yield (*prefix, name), value
        else:
            yield from leaves(value, (*prefix, name))


def to_rows(key: Key, value: Any, batch_size: Shape) -> np.ndarray:
    """A leaf as an array whose batch dimensions are merged into one dimension of rows."""
    array = to_array(value)
    ndim = len(batch_size)
    if array.shape[:ndim] != batch_size:
        raise ValueError(
            f"{format_key(key)} has shape {list(array.shape)}, but the batch size is {list(batch_size)}: "
            "each entry needs those dimensions first, even if they are of size 1"
        )
    return array if ndim == 1 else array.reshape(math.prod(batch_size), *array.shape[ndim:])


def flatten(td: TensorDictBase, batch_size: Shape) -> Arrays:
    """Every leaf of `td` as rows."""
    return {key: to_rows(key, value, batch_size) for key, value in leaves(td)}


def group_shapes(td: TensorDictBase) -> dict[Key, Shape]:
    """The batch dimensions that the groups in `td` add to its own, for those that add any."""
    return {key: shape for key, group in _groups(td) if (shape := tuple(group.batch_size[td.batch_dims :]))}


def _groups(td: TensorDictBase, prefix: Key = ()) -> Iterator[tuple[Key, TensorDictBase]]:
    for name, value in td.items():
        if not is_leaf(value):
            yield (*prefix, name), value
            yield from _groups(value, (*prefix, name))


def from_rows(
    rows: Mapping[Key, np.ndarray], batch_size: Shape, groups: Mapping[Key, Shape] | None = None
) -> TensorDict:
    """The reverse of `flatten` and `group_shapes`."""
    flat = {key: to_tensor(a.reshape(batch_size + a.shape[1:])) for key, a in rows.items()}
    return nest(flat, batch_size, groups=groups)


def nest(
    flat: Mapping[Key, Any],
    batch_size: Shape,
    names: list[str | None] | None = None,
    device: torch.device | None = None,
    *,
    groups: Mapping[Key, Shape] | None = None,
) -> TensorDict:
    """A TensorDict of leaves whose shapes are known to start with `batch_size`.

    `groups` has the batch dimensions that groups add to that. A group gets them if all of its leaves have them.
    """
    sizes = {key: (*batch_size, *shape) for key, shape in groups.items()} if groups else {}
    return _nest(flat, (), batch_size, names, device, sizes)


def _nest(
    flat: Mapping[Key, Any],
    prefix: Key,
    batch_size: Shape,
    names: list[str | None] | None,
    device: torch.device | None,
    sizes: Mapping[Key, Shape],
) -> TensorDict:
    entries: dict[str, Any] = {}
    groups: dict[str, dict[Key, Any]] = {}
    for key, value in flat.items():
        if len(key) == 1:
            entries[key[0]] = value
        else:
            groups.setdefault(key[0], {})[key[1:]] = value
    for name, group in groups.items():
        size = sizes.get((*prefix, name), ())
        if len(size) <= len(batch_size) or any(leaf.shape[: len(size)] != size for leaf in group.values()):
            size = batch_size
        own_names = names and names + [None] * (len(size) - len(batch_size))
        entries[name] = _nest(group, (*prefix, name), size, own_names, device, sizes)
    return unchecked_tensordict(entries, batch_size, device, names)


def as_array(value: Any) -> np.ndarray:
    """Whatever an env returned, as an array. It holds objects if the value is ragged."""
    try:
        return np.asarray(value)
    except ValueError:
        return np.asarray(value, OBJECT)
    except (TypeError, RuntimeError):
        if not isinstance(value, torch.Tensor):
            raise
        # It is on a GPU, or has a gradient, or is in bfloat16.
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def conform(key: Key, value: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """`value` as an array that can be stored under this shape and dtype with no broadcast or loss of kind.

    Dimensions of size 1 may be missing or extra, and whole floats pass for integers.
    """
    array = value if type(value) is np.ndarray else as_array(value)
    if array.dtype == dtype or _casts_cleanly(array, dtype):
        if array.shape == shape:
            return array
        if array.squeeze().shape == squeezed(shape):
            return array.reshape(shape)
    raise ValueError(
        f"{format_key(key)} should have shape {list(shape)} and dtype {dtype}, "
        f"but has shape {list(array.shape)} and dtype {array.dtype}"
        + ("" if array.dtype == dtype or _casts_cleanly(array, dtype) else ", with values that do not fit")
    )


def _casts_cleanly(array: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind not in "biu":
        return dtype.kind != "O" and np.can_cast(array.dtype, dtype, "same_kind")
    if array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):  # NaN, or too large
            return bool((array.astype(dtype) == array).all())
    return array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
