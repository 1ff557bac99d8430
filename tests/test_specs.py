import math

import pytest
import torch

import distcollect as dc

SPECS = [
    dc.BoundedTensorSpec(-1, 1, shape=(3,)),
    dc.BoundedTensorSpec([0, -math.inf, -math.inf], [math.inf, 0, math.inf]),
    dc.BoundedTensorSpec(0, 255, (2, 2), dtype=torch.uint8),
    dc.UnboundedContinuousTensorSpec(2),
    dc.DiscreteTensorSpec(4),
    dc.OneHotDiscreteTensorSpec(3),
    dc.BinaryDiscreteTensorSpec(5),
    dc.MultiDiscreteTensorSpec([2, 7]),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_draws_are_members(spec):
    many = spec.rand((200,))
    assert many.shape == (200, *spec.shape) and many.dtype == spec.dtype
    assert spec.is_in(many) and many.isfinite().all() and len(many.unique()) > 1
    wider = spec.expand(4, *spec.shape)
    assert wider.is_in(wider.rand()) and wider.zero().shape == (4, *spec.shape) and not wider.zero().any()


@pytest.mark.parametrize(
    ("spec", "outsider"),
    [
        (SPECS[0], [0.0, 0.0, 1.5]),
        (SPECS[0], [0.0]),
        (SPECS[0], [0, 0, 0]),
        (SPECS[4], 4),
        (SPECS[5], [1, 1, 0]),
        (SPECS[6], [0, 1, 2, 0, 0]),
        (SPECS[7], [2, 0]),
    ],
)
def test_outsiders_are_not(spec, outsider):
    assert not spec.is_in(torch.tensor(outsider))


def test_integer_draws_reach_both_bounds():
    assert SPECS[7].rand((500,))[:, 1].unique().tolist() == list(range(7))


def test_composites_nest_and_expand():
    spec = dc.CompositeSpec({("a", "b"): SPECS[0]}, words=dc.NonTensorSpec(example_data={"x": 1})).expand(2)
    value = spec.rand()
    assert spec["a", "b"].shape == value["a", "b"].shape == (2, 3)
    assert value.get("words").tolist() == [{"x": 1}, {"x": 1}]
    assert spec.is_in(value) and not spec.is_in(value.exclude("a"))
    with pytest.raises(ValueError, match=r"'c', \[3\], must start with \[2\]"):
        spec["c"] = SPECS[0]
