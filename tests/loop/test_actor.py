"""Policies and envs that could end up in a batch otherwise than they happened."""

import threading

import gymnasium
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.nn import TensorDictModule

import distcollect as dc
from tests.fakes import Const, Count, CountTD, Wordy, cartpole, echo, remember
from tests.helpers import assert_equal, collect, collector, values

NET = Const(1.0)


def uses_a_global(td):
    return td.set("action", NET(td["observation"]))


def both_ways(make, policy, steps=6):
    return collect("in-process", make, policy, frames=steps)[0], make().rollout(steps, policy, False)


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_global_module_of_an_imported_function_is_its_weights(kind):
    NET.weight.data.fill_(1)
    with collector(kind, Count, uses_a_global, frames=1) as running:
        next(running)
        NET.weight.data.fill_(3)
        assert set(values(next(running), "action")) == {1}
        running.update_policy_weights_()
        assert set(values(next(running), "action")) == {3}


def test_awkward_policies_are_copied():
    class Agent:
        def __init__(self, lock):
            self.lock, self.net = lock, Const(1.0)

        def act(self, td):
            return td.set("action", self.net(td["observation"]))

    with pytest.raises(TypeError, match="policy cannot be sent"):
        collector("dist-sync", Count, Agent(threading.Lock()).act, frames=1)
    with collector("in-process", Count, Agent(threading.Lock()).act, frames=1) as running:
        running.update_policy_weights_(Const(4.0).state_dict())
        assert values(next(running), "action") == [4]
    policy = Const(2.0)
    policy.activation = policy.weight * 2
    assert values(collect("in-process", Count, policy, frames=1)[0], "action") == [2]


def test_a_step_that_edits_its_input_still_terminates():
    class InPlace(CountTD):
        def _step(self, td):
            return td.update(super()._step(td))

    for td in both_ways(InPlace, echo):
        assert values(td, "next", "terminated") == [0, 0, 1] * 2 and not td["next", "truncated"].any()


@pytest.mark.parametrize("make", [lambda: dc.GymWrapper(Count(10)), lambda: CountTD(10)])
def test_an_env_used_between_batches_starts_a_new_trajectory(make):
    with dc.SyncDataCollector(env := make(), frames_per_batch=2) as running:
        batches = [next(running), next(running)]
        env.rollout(7)
        batches.append(next(running))
        running.call_env("reset")
        whole = torch.cat([*batches, next(running)])
    assert values(whole, "next", "observation") == [2, 3, 4, 5, 2, 3, 2, 3]
    assert values(whole, "collector", "traj_ids") == [0, 0, 0, 0, 1, 1, 2, 2]


def test_an_env_may_give_the_first_recurrent_state():
    class Primed(CountTD):
        def _reset(self, td):
            return super()._reset(td).set("steps", torch.tensor([5.0]))

    for td in both_ways(Primed, remember):
        assert values(td, "steps") == values(td, "action") == [5, 6, 7] * 2


def test_an_env_may_give_a_first_recurrent_state_that_is_no_tensor():
    class Primed(CountTD):
        def _reset(self, td):
            return super()._reset(td).set_non_tensor("said", "a")

    def policy(td):
        return echo(td).set_non_tensor(("next", "said"), td["said"] + "b")

    for td in both_ways(Primed, policy):
        assert td.get("said").tolist() == ["a", "ab", "abb"] * 2
        assert td.get(("next", "said")).tolist() == ["ab", "abb", "abbb"] * 2


def test_an_env_may_pass_on_a_copy_of_state_that_its_rows_share():
    first = {"plan": 1}

    class Copies(CountTD):
        def _reset(self, td):
            return super()._reset(td).set("note", NonTensorData(first, batch_size=self.batch_size))

        def _step(self, td):
            copies = [NonTensorData(dict(note)) for note in td.get("note").tolist()]
            return super()._step(td).set("note", NonTensorStack(*copies))

    def policy(td):
        return echo(td).set(("next", "note"), NonTensorData({"plan": 2}, batch_size=td.batch_size))

    for td in both_ways(lambda: Copies([3, 3]), policy):
        assert [row[:3] for row in td.get("note").tolist()] == [[first, {"plan": 2}, {"plan": 2}]] * 2


class Carrier(CountTD):
    """Has the policy's recurrent state in its own, and pays it as the reward, as well as passing it on."""

    def __init__(self, lengths=3):
        super().__init__(lengths)
        self.state_spec["steps"] = self.action_spec

    def _reset(self, td):
        return super()._reset(td).set("steps", torch.zeros(self.lengths.shape))

    def _step(self, td):
        return super()._step(td).update({"steps": td["steps"], "reward": td["steps"]})


@pytest.mark.parametrize("steps", [1, 2, 6])
def test_an_env_may_read_the_recurrent_state_and_pass_it_on(steps):
    whole = torch.cat(collect("in-process", lambda: Carrier([3, 2]), remember, frames=2 * steps, batches=6 // steps), 1)
    for td in (whole, Carrier([3, 2]).rollout(6, remember, False)):
        for row, expected in zip(td, ([0, 1, 2] * 2, [0, 1] * 3), strict=True):
            assert values(row, "steps") == values(row, "action") == values(row, "next", "reward") == expected
            assert values(row, "next", "steps") == [count + 1 for count in expected]


@pytest.mark.parametrize("length", [1, 3])  # with 1, every next observation is a final one
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("warm_up", [0, 3])
@pytest.mark.parametrize("key", [("observation",), ("state", "count")])
def test_a_policy_cannot_displace_what_the_env_changes(key, frames, warm_up, length):
    def policy(td):
        return echo(td).set(("next", *key), td[key] + 1)

    with pytest.raises(dc.WorkerError, match="which the env's step gives"):
        collect("in-process", lambda: CountTD(length), policy, frames=frames, init_random_frames=warm_up)
    with pytest.raises(ValueError, match="which the env's step gives"):
        CountTD(length).rollout(frames, policy)


def test_a_policy_cannot_displace_non_tensor_observations():
    def policy(td):
        return echo(td).set_non_tensor(("next", "text"), "from the policy")

    with pytest.raises(dc.WorkerError, match="'text'.*use another key"):
        collect("in-process", Wordy, policy, frames=2)
    with pytest.raises(ValueError, match="'text'.*use another key"):
        dc.GymWrapper(Wordy()).rollout(2, policy)


def test_a_policy_cannot_displace_what_only_the_step_gives():
    class Scored(CountTD):
        def _step(self, td):
            return super()._step(td).set("steps", torch.tensor([9.0]))

    with pytest.raises(dc.WorkerError, match="which the env's step gives"):
        collect("in-process", Scored, remember, frames=1)
    with pytest.raises(ValueError, match="which the env's step gives"):
        Scored().rollout(1, remember)


def test_a_policy_cannot_displace_observations():
    with pytest.raises(dc.WorkerError, match="which the env's step gives"):
        collect("in-process", Count, lambda td: echo(td).set(("next", "observation"), torch.zeros(1)), frames=2)
    with pytest.warns(UserWarning, match="overwrote 'observation'"):
        [batch] = collect("in-process", Count, lambda td: echo(td.set("observation", -td["observation"])), frames=2)
    assert values(batch, "observation") == [1, 2] and values(batch, "action") == [-1, -2]


def test_a_policy_may_set_the_envs_state_and_read_flags():
    for td in both_ways(lambda: CountTD(99), lambda td: echo(td).set(("state", "count"), 7.0 + td["done"])):
        assert values(td, "next", "observation") == [8] * 6
    for td in both_ways(CountTD, TensorDictModule(lambda first: first.float(), ["is_init"], ["action"])):
        assert values(td, "action") == [1, 0, 0] * 2


@pytest.mark.parametrize("make", [cartpole, dc.SerialEnv(2, cartpole)])
def test_the_shortcut_for_a_bare_module_is_taken_and_changes_nothing(make, monkeypatch):
    bare = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["action"])
    calls, forward = [], TensorDictModule.forward
    monkeypatch.setattr(TensorDictModule, "forward", lambda self, td: calls.append(1) or forward(self, td))
    [short] = collect("in-process", make, bare, frames=60, seed=0)
    assert len(calls) == 1
    [long] = collect("in-process", make, lambda td: bare(td), frames=60, seed=0)
    assert len(calls) == 1 + long.shape[-1]
    assert_equal(short, long)


def test_a_random_policy_with_another_action_key_gets_a_warning():
    with pytest.warns(UserWarning, match="action_key='move', but its actions are recorded as 'action'"):
        [batch] = collect("in-process", cartpole, dc.RandomPolicy(cartpole().action_spec, "move"), frames=2)
    assert batch["action"].shape == (2, 2)


def test_nan_scores_are_refused_in_a_row_that_acts():
    def policy(td):
        return td.set("action", torch.tensor([[0.0, -torch.inf], [1.0, torch.nan]]))

    with pytest.raises(dc.WorkerError, match="'action' holds NaN among the scores for env 1"):
        collect("in-process", dc.SerialEnv(2, cartpole), policy, frames=2)
    with collector("in-process", dc.SerialEnv(2, cartpole), policy, frames=2, init_random_frames=2) as running:
        assert values(next(running), "action").count(1) == 2  # the warm-up calls the policy, but does not obey it


def test_nan_scores_are_allowed_on_a_dummy_step():
    class Choosy(Count):
        action_space = gymnasium.spaces.Discrete(2)

    def make():
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: Choosy(2), lambda: Choosy(2)]))

    def policy(td):  # NaN for a final observation
        return td.set("action", torch.where(td["observation"] == 3, torch.nan, torch.tensor([0.0, 1.0])))

    for batch in collect("in-process", make, policy, frames=8, batches=2):
        assert values(batch, "observation") == [1, 2] * 4 and values(batch, "action") == [0, 1] * 8


def test_action_specs_in_other_forms():
    class Wrapped(CountTD):
        def __init__(self):
            super().__init__()
            self.action_spec = dc.CompositeSpec(action=self.action_spec)

    assert all(td["action"].shape == (6, 1) for policy in (None, echo) for td in both_ways(Wrapped, policy))
    for_one_env = dc.RandomPolicy(cartpole().action_spec)
    assert dc.SerialEnv(2, cartpole).rollout(3, for_one_env)["action"].shape == (2, 3, 2)


def test_an_info_entry_that_is_an_int_at_reset_only():
    [batch] = collect("in-process", lambda: dc.GymEnv("FrozenLake-v1", info_keys=["prob"]), frames=3)
    assert batch["prob"][0] == 1 and values(batch, "next", "prob") == pytest.approx([1 / 3] * 3)


def test_wrappers_that_hide_final_observations_are_refused():
    import gym

    def plain():
        return gym.make("CartPole-v1", disable_env_checker=True)

    for env in (
        gym.wrappers.AutoResetWrapper(plain()),
        gym.wrappers.TransformObservation(gym.vector.SyncVectorEnv([plain]), abs),
        gymnasium.wrappers.vector.DictInfoToList(gymnasium.vector.SyncVectorEnv([Count])),
    ):
        with pytest.raises(ValueError, match=f"{type(env).__name__} .*final observations"):
            dc.GymWrapper(env)
