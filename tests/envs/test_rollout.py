"""`EnvBase.rollout` against a collector, and against a loop written by hand."""

import gymnasium
import pytest
import torch
from tensordict import NonTensorStack
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential, set_interaction_type

import distcollect as dc
from tests.fakes import Const, Count, CountTD, echo, remember
from tests.helpers import assert_equal, collect, values

PAIR = [lambda: Count(2), lambda: Count(5)]
ENVS = {
    "single": lambda: dc.GymWrapper(Count()),
    "tensordict": CountTD,
    "serial": lambda: dc.SerialEnv(2, PAIR),
    "uneven": lambda: dc.GymWrapper(gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv(PAIR))),
}


def overwrites(td):
    return echo(td.set("observation", -td["observation"]))


def returns_none(td):
    echo(td)


def keeps_text(td):
    if not td.batch_size:
        return echo(td).set_non_tensor(("next", "said"), (td.get_non_tensor("said", None) or "") + "a")
    said = td.get("said").tolist() if "said" in td else [None] * len(td)
    return echo(td).set(("next", "said"), NonTensorStack(*((text or "") + "a" for text in said)))


@pytest.mark.filterwarnings("ignore:the policy overwrote")
@pytest.mark.parametrize("policy", [overwrites, returns_none, keeps_text, remember])
@pytest.mark.parametrize("name", ENVS)
def test_a_rollout_records_what_a_collector_does(name, policy):
    rollout = ENVS[name]().rollout(7, policy, break_when_any_done=False)
    batch = collect("in-process", ENVS[name], policy, frames=rollout.numel())[0].exclude("collector")
    texts = ["said", ("next", "said")] if policy is keeps_text else []
    assert_equal(rollout, batch, ignore=texts)
    assert all(rollout.get(key).tolist() == batch.get(key).tolist() for key in texts)
    first_row = rollout.reshape(-1)[:2]
    assert values(first_row, "observation") == [1, 2]
    assert not texts or first_row.get(("next", "said")).tolist() == ["a", "aa"]


@pytest.mark.parametrize(("length", "max_steps"), [(150, 10**12), (150, 130), (64, 100), (100, 64)])
def test_a_rollout_stops_at_the_first_end_and_leaves_the_env_there(length, max_steps):
    env = dc.GymWrapper(Count(length))
    result, steps = env.rollout(max_steps, remember), min(length, max_steps)
    assert values(result, "next", "observation") == list(range(2, steps + 2))
    assert values(result, "action") == list(range(steps))
    assert values(result, "next", "done") == [False] * (steps - 1) + [steps == length]
    assert env.call("count") == [steps + 1]


def test_stepping_by_hand_goes_on_from_a_rollout():
    class Doubles(CountTD):
        def _step(self, td):
            return super()._step(td).set("observation", 2 * td["observation"])

    env = dc.SerialEnv(2, lambda: Doubles(9))
    following = env.rollout(3)[:, -1]["next"]
    assert values(env.step(echo(following)), "next", "observation") == [16, 16]


def test_a_rollout_allows_what_a_loop_by_hand_allows():
    class Listens(CountTD):
        def _step(self, td):
            return td.update(super()._step(td).set("reward", td["bonus"].float()))

    def policy(td):
        step = int(td["observation"])
        td.set("bonus", torch.tensor([1 if step == 1 else 0.5]))
        return echo(td.set("second", torch.ones(1)) if step == 2 else td)

    result = Listens().rollout(3, policy)
    assert values(result, "bonus") == values(result, "next", "reward") == [1, 0.5, 0.5]
    assert values(result, "second") == [0, 1, 0]


def test_a_rollout_explores_as_its_caller_says():
    policy = TensorDictSequential(
        TensorDictModule(lambda o: (o * 0, o * 0 + 1), ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=torch.distributions.Normal),
    )
    assert not CountTD().rollout(3, policy)["action"].any()
    with set_interaction_type("random"):
        assert CountTD().rollout(3, policy)["action"].all()


@pytest.mark.parametrize(
    "policy", [lambda td: td.set("action", td["observation"] * 2), Const(2.0)], ids=["td", "plain"]
)
def test_a_rollout_with_a_policy_needs_no_specs(policy):
    class Unspecified(dc.EnvBase):
        def _reset(self, td):
            return {"observation": torch.ones(1)}

        def _step(self, td):
            return {"observation": td["observation"] + td["action"], "reward": torch.zeros(1)}

    rollout = Unspecified().rollout(3, policy)
    expected = [2, 2, 2] if isinstance(policy, Const) else [2, 6, 18]
    assert values(rollout, "action") == expected and values(rollout, "next", "observation")[-1] == 1 + sum(expected)
