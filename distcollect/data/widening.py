"""Columns for entries that no spec describes, whose values may change their type or shape at any time.

Such a column goes from bool to integer to float, and to objects if no one dtype and shape holds every value.
In all of these functions, the first `leading` dimensions of an array index its values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from distcollect.data.arrays import OBJECT, Arrays, Key, Shape, blank, to_tensor

#: The shape and dtype of one value.
Form = tuple[Shape, np.dtype]
OBJECTS: Form = ((), OBJECT)
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2}


def form_of(values: np.ndarray, *, leading: int) -> Form:
    return values.shape[leading:], values.dtype


def holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether numbers stay as they are in this dtype. Floats never go into integers, even if they are whole."""
    if values.dtype == dtype:
        return True
    if not {dtype.kind, values.dtype.kind} <= _RANKS.keys() or (values.dtype.kind == "f" and dtype.kind != "f"):
        return False
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        # Both tests are needed: == rounds large integers to floats, and a cast there and back may wrap around twice.
        return bool((((cast == values) & (cast.astype(values.dtype) == values)) | (values != values)).all())


def common_form(arrays: Sequence[np.ndarray], *, leading: int) -> Form:
    """The narrowest form that holds the values of all `arrays`, whatever their order."""
    forms = {form_of(array, leading=leading) for array in arrays}
    if len(forms) == 1:
        return forms.pop()
    shapes = {shape for shape, _ in forms}
    arrays = [_without_bfloat16(array) for array in arrays]
    dtypes = {array.dtype for array in arrays}
    if len(shapes) == 1 and all(dtype.kind in _RANKS for dtype in dtypes):
        rank = max(_RANKS[dtype.kind] for dtype in dtypes)
        of_that_rank = [dtype for dtype in dtypes if _RANKS[dtype.kind] == rank]
        for dtype in (np.result_type(*of_that_rank), np.result_type(*dtypes)):
            if all(holds(dtype, array) for array in arrays):
                return shapes.pop(), dtype
    return OBJECTS


def widened(values: np.ndarray, form: Form, *, leading: int) -> np.ndarray:
    """`values` in a form that holds them. As objects, single numbers are Python's, and the others are arrays."""
    if form_of(values, leading=leading) == form:
        return values
    values = _without_bfloat16(values)
    if values.shape[leading:] == form[0]:
        return values.astype(form[1])
    objects = blank(values.shape[:leading], OBJECT)
    for index in np.ndindex(objects.shape):
        objects[index] = values[index].copy()
    return objects


def end_to_end(
    parts: Sequence[tuple[int, Arrays]],
    key: Key,
    *,
    form: Form | None = None,
    allocate: Callable[[Shape, np.dtype], np.ndarray] = np.empty,
) -> np.ndarray:
    """The values of `key` in all `parts`, each of which comes with its length. Some may lack it, or have it narrower.

    Without a `form`, they get the narrowest that holds them.
    """
    if len(parts) == 1:
        return parts[0][1][key]
    shape, dtype = form = form or common_form([part[key] for _, part in parts if key in part], leading=1)
    arrays = [
        widened(part[key], form, leading=1) if key in part else blank((length, *shape), dtype) for length, part in parts
    ]
    return np.concatenate(arrays, out=allocate((sum(map(len, arrays)), *shape), dtype))


def _without_bfloat16(values: np.ndarray) -> np.ndarray:
    return to_tensor(values).float().numpy() if values.dtype.kind == "V" else values
