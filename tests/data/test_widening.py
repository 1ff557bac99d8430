import itertools

import numpy as np
import torch

from distcollect.data.arrays import to_array
from distcollect.data.widening import common_form, widened

DTYPES = [np.int8, np.uint8, np.int32, np.int64, np.uint64]
ARRAYS = [
    np.array([True, False]),
    *(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype) for dtype in DTYPES),
    *(np.array([0, 1], dtype) for dtype in DTYPES),
    *(np.array([0.1, -np.inf], dtype) for dtype in (np.float16, np.float32, np.float64)),
    np.array(["text", None], object),
]


def test_the_common_form_keeps_every_value_in_any_order():
    for arrays in itertools.combinations(ARRAYS, 3):
        form = common_form(arrays, leading=1)
        assert form == common_form(arrays[::-1], leading=1)
        assert all(widened(array, form, leading=1).tolist() == array.tolist() for array in arrays)


def test_nan_and_bfloat16_need_no_objects():
    arrays = [np.array([np.nan], np.float32), to_array(torch.tensor([1.5], dtype=torch.bfloat16)), np.array([3])]
    form = common_form(arrays, leading=1)
    assert form == ((), np.float32) and widened(arrays[1], form, leading=1).tolist() == [1.5]
