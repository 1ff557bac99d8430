import math

import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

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


@pytest.mark.full
def test_to_torchrl_gives_the_equal_spec():
    from torchrl import data
    from torchrl.modules import EGreedyModule

    pairs = {
        "free": (dc.UnboundedContinuousTensorSpec(3, dtype=torch.float64), data.Unbounded(3, dtype=torch.float64)),
        "box": (dc.BoundedTensorSpec([-1, 0], [1, 5]), data.Bounded(torch.tensor([-1.0, 0]), torch.tensor([1.0, 5]))),
        "pixels": (dc.BoundedTensorSpec(0, 255, (2,), dtype=torch.uint8), data.Bounded(0, 255, 2, dtype=torch.uint8)),
        "index": (dc.DiscreteTensorSpec(4), data.Categorical(4)),
        "one_hot": (dc.OneHotDiscreteTensorSpec(3), data.OneHot(3, dtype=torch.int64)),
        "bits": (dc.BinaryDiscreteTensorSpec(3), data.Binary(3, dtype=torch.int64)),
        "indices": (dc.MultiDiscreteTensorSpec([2, 5]), data.MultiCategorical([2, 5])),
    }
    for ours, theirs in pairs.values():
        assert ours.to_torchrl() == theirs
    group = dc.CompositeSpec({("group", name): ours for name, (ours, _) in pairs.items()}).expand(6)
    converted = group.to_torchrl()
    assert converted.shape == (6,) and converted["group", "box"].shape == (6, 2)
    assert converted.is_in(group.rand()) and group.is_in(converted.rand())
    text = dc.NonTensorSpec((2,), example_data="go").to_torchrl()
    assert isinstance(text, data.NonTensor) and text.shape == (2,) and text.example_data == "go"

    env = dc.GymEnv("CartPole-v1")
    explore = EGreedyModule(spec=env.action_spec.to_torchrl(), eps_init=1.0, eps_end=1.0)
    with set_interaction_type(InteractionType.RANDOM):
        result = env.rollout(60, lambda td: explore(td.set("action", torch.tensor([1, 0]))), break_when_any_done=False)
    assert result["action"].unique(dim=0).tolist() == [[0, 1], [1, 0]]
