import pytest
import torch
from tensordict import TensorDict

from tests.fakes import Const, Count, echo
from tests.helpers import ENGINES_AND_ASYNC, SYNC, collector, sampled, values


def acted(batch):
    return set(values(batch, "action"))


@pytest.mark.parametrize("kind", sampled(["dist-sync", "rpc-sync"], quick=["rpc-sync"]))
def test_a_push_reaches_every_worker_of_every_node(kind):
    policy = Const(1.0)
    with collector(kind, Count, policy, frames=4, num_workers_per_collector=2) as running:
        assert acted(next(running)) == {1}
        policy.weight.data.fill_(2)
        running.update_policy_weights_()
        batch = next(running)
    assert batch.shape == (2, 2, 2) and acted(batch) == {2} and set(values(batch, "collector", "policy_version")) == {1}


@pytest.mark.parametrize("kind", sampled(ENGINES_AND_ASYNC, quick=["in-process", "dist-async"]))
def test_weights_change_only_by_a_push(kind):
    policy = Const(0.0)
    with collector(kind, Count, policy, frames=2) as running:
        policy.weight.data.fill_(1)  # version 0 is taken at the first batch
        assert acted(next(running)) == {1}
        policy.weight.data.fill_(2)
        assert all(acted(next(running)) == {1} for _ in range(8))
        for value in (3, 4):
            policy.weight.data.fill_(value)
            running.update_policy_weights_()
        policy.weight.data.fill_(5)
        later = [acted(next(running)) for _ in range(12)]
        assert later[-1] == {4} and set.union(*later) <= {1, 4} and running.policy_version == 1


@pytest.mark.parametrize(
    ("kind", "lag"),
    sampled(
        [
            *((kind, lag) for kind in ("dist-sync", "dist-async") for lag in (0, 1, 3)),
            *[("multi-sync", 3), ("multi-async", 0), ("always-sync", 1), ("rpc-async", 3)],
        ],
        quick=[("dist-sync", 0), ("multi-sync", 3), ("dist-async", 1)],
    ),
)
def test_the_stamp_is_the_version_that_acted_and_lag_is_bounded(kind, lag):
    policy, lags = Const(0.0), set()
    with collector(
        kind, [Count, lambda: Count(delay=0.004)], policy, frames=2, batches=20, max_policy_lag=lag
    ) as running:
        for number, batch in enumerate(running):
            assert running.policy_version == number
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            assert running.stats()["policy_lag"] == number - min(acted(batch))
            lags.add(running.stats()["policy_lag"])
            policy.weight.data += 1
            running.update_policy_weights_()
    assert max(lags) == lag if kind in SYNC else min(lag, 1) <= max(lags) <= lag, "async must not fall into lock-step"


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("always-sync", {}, [0, 1, 2, 3, 4]),
        ("always-sync", {"update_interval": 2}, [0, 0, 2, 2, 4]),
        ("dist-sync", {"update_after_each_batch": True}, [0, 1, 2, 3, 4]),
        ("multi-sync", {"max_weight_update_interval": 3}, [0, 0, 0, 3, 3]),
    ],
)
def test_automatic_pushes(kind, options, expected):
    policy, seen = Const(0.0), []
    for batch in collector(kind, Count, policy, frames=2, batches=5, **options):
        seen += acted(batch)
        policy.weight.data += 1
    assert seen == expected


@pytest.mark.full
@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.state_dict(), TensorDict.from_module])
def test_explicit_weights_win_over_an_automatic_push(form):
    with collector("always-sync", Count, Const(1.0), frames=2) as running:
        next(running)
        running.update_policy_weights_(form(Const(7.0)))
        with pytest.raises(ValueError, match=r"'weight' has shape \[2\], not \[1\]"):
            running.update_policy_weights_({"weight": torch.zeros(2)})
        with pytest.raises(ValueError, match=r"missing \['weight'\], unknown \['bias'\]"):
            running.update_policy_weights_({"bias": torch.zeros(1)})
        assert acted(next(running)) == {7}


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_buffers_and_modules_inside_a_closure_are_weights(kind):
    net = Const(1.0)
    net.register_buffer("shift", torch.tensor(10))
    with collector(kind, Count, lambda td: td.set("action", net(td["observation"]) + net.shift), frames=2) as running:
        next(running)
        net.weight.data.fill_(2)
        net.shift = torch.tensor(20)
        assert acted(next(running)) == {11}
        running.update_policy_weights_()
        assert acted(next(running)) == {22}


def test_a_push_that_can_change_nothing_warns():
    with collector("in-process", Count, echo, frames=2) as running, pytest.warns(UserWarning, match="no parameters"):
        running.update_policy_weights_()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["multi-sync", "dist-sync", "rpc-sync"])
def test_large_weights_arrive_whole(kind):
    class Summing(Const):
        def forward(self, observation):
            return self.weight.double().sum()[None].float()

    policy = Summing()
    policy.weight = torch.nn.Parameter(torch.zeros(4_000_000))
    with collector(kind, Count, policy, frames=1, max_policy_lag=1, update_after_each_batch=True) as running:
        for _ in range(6):
            batch = next(running)
            assert values(batch, "action") == [
                4e6 * version for version in values(batch, "collector", "policy_version")
            ]
            policy.weight.data += 1
