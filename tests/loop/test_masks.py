"""Random actions stay within action masks."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

import distcollect as dc
from tests.agents import TeamsArray, TeamsTD
from tests.helpers import assert_equal, collect, sampled, values

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


def taxi(**options):
    return dc.GymEnv(TAXI, info_keys=["action_mask"], **options)


def taxis(wrapper=lambda env: env, **options):
    vector = gymnasium.make_vec(TAXI, 4, vectorization_mode="sync", vector_kwargs=options, max_episode_steps=30)
    return dc.GymWrapper(wrapper(vector), info_keys=["action_mask"])


def assert_legal(mask, action):
    index = action.argmax(-1) if action.shape == mask.shape else action
    assert mask.gather(-1, index[..., None]).all() and not mask.all()


TAXIS = {
    "one-hot": taxi,
    "index": lambda: taxi(categorical_action_encoding=True),
    "serial": lambda: dc.SerialEnv(4, taxi),
    "parallel": lambda: dc.ParallelEnv(2, taxi),
    "vector": taxis,
    "same step": lambda: taxis(autoreset_mode="SameStep"),
    "dummy steps": lambda: taxis(gymnasium.wrappers.vector.RecordEpisodeStatistics),
}


@pytest.mark.parametrize("name", sampled(list(TAXIS), quick=["index", "dummy steps"]))
def test_no_random_action_of_taxi_is_illegal(name):
    frames = 2500 if name == "one-hot" else 240
    batch = torch.cat(collect("in-process", TAXIS[name], frames=frames, batches=4, seed=0), -1)
    assert_legal(batch["action_mask"], batch["action"])
    assert batch["next", "done"].any()
    if name != "dummy steps":
        # The env took the recorded action: a legal one always changes the state, and costs no fine.
        assert (batch["observation"] != batch["next", "observation"]).all() and batch["next", "reward"].min() == -1


@pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync"], quick=["in-process"]))
def test_the_warm_up_is_legal_in_the_policys_own_form_and_repeats(kind):
    policy = TensorDictModule(lambda mask: torch.ones(mask.shape), ["action_mask"], ["action"])
    runs = [collect(kind, taxi, policy, frames=300, init_random_frames=1, seed=3)[0] for _ in range(2)]
    assert_legal(runs[0]["action_mask"], runs[0]["action"])
    assert runs[0]["action"].dtype == torch.float32 and (runs[0]["action"].sum(-1) == 1).all()
    assert_equal(*runs)


class Masked(gymnasium.Env):
    """Always shows the same entries, and remembers its actions."""

    def __init__(self, action_space, **entries):
        def space(value):
            if isinstance(value, dict):
                return spaces.Dict({name: space(each) for name, each in value.items()})
            return spaces.Box(0, 1, np.shape(value), np.int8)

        self.action_space, self.observation_space, self.entries = action_space, space(entries), entries
        self.taken = []

    def reset(self, *, seed=None, options=None):
        return self.entries, {}

    def step(self, action):
        self.taken.append(action)
        return self.entries, 0.0, False, False, {}


def wrapped(env, **options):
    return dc.GymWrapper(env, categorical_action_encoding=True, **options)


LAYOUTS = {
    "index": (spaces.Discrete(5), [0, 1, 0, 1, 1], [1, 3, 4]),
    "in rows": (spaces.MultiDiscrete([3, 3]), [[1, 0, 0], [0, 1, 1]], [[0, 1], [0, 2]]),
    "end to end": (spaces.MultiDiscrete([2, 3]), [1, 1, 0, 0, 1], [[0, 2], [1, 2]]),
    "joint": (spaces.MultiDiscrete([2, 3]), [[0, 0, 1], [1, 1, 0]], [[0, 2], [1, 0], [1, 1]]),
}


@pytest.mark.full
@pytest.mark.parametrize("name", LAYOUTS)
def test_legal_actions_are_equally_likely(name):
    space, mask, legal = LAYOUTS[name]
    torch.manual_seed(0)
    env = Masked(space, action_mask=mask)
    actions = wrapped(env).rollout(1200)["action"]
    drawn, counts = actions.unique(dim=0, return_counts=True)
    assert drawn.tolist() == legal and counts.tolist() == pytest.approx([1200 / len(legal)] * len(legal), rel=0.15)
    assert np.array(env.taken).tolist() == actions.tolist()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_random_policy_called_by_hand_and_check_env_are_legal_too(name):
    space, mask, legal = LAYOUTS[name]

    class Strict(Masked):
        def step(self, action):
            assert np.array(action).tolist() in legal
            return super().step(action)

    dc.check_env(lambda: Strict(space, action_mask=mask), steps=20)
    batch = dc.SerialEnv(20, lambda: dc.GymWrapper(Strict(space, action_mask=mask)))
    for spec in (batch.action_spec, dc.GymWrapper(Strict(space, action_mask=mask)).action_spec):
        assert batch.action_spec.is_in(batch.step(dc.RandomPolicy(spec)(batch.reset()))["action"])


def test_nested_masks_find_their_actions():
    two = spaces.Dict(move=spaces.Discrete(3), talk=spaces.Discrete(3))
    result = wrapped(Masked(two, action_mask={"move": [0, 1, 0], "talk": [0, 0, 1]})).rollout(20)
    assert values(result, "action", "move") == [1] * 20 and values(result, "action", "talk") == [2] * 20
    inside = wrapped(Masked(spaces.Discrete(3), seen={"action_mask": [0, 0, 1]}))
    assert values(inside.rollout(20), "action") == [2] * 20
    nearest = wrapped(Masked(spaces.Discrete(3), action_mask=[1, 0, 0], rival={"action_mask": [0, 0, 1]}))
    assert values(nearest.rollout(20), "action") == [0] * 20


MISFITS = [spaces.Discrete(4), spaces.Box(-1, 1, (3,)), spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3))]


@pytest.mark.parametrize("space", MISFITS)
def test_a_mask_that_does_not_fit_draws_one_warning_and_changes_no_draw(space):
    with pytest.warns(UserWarning, match=r"'action_mask' has shape \[3\].*random actions ignore it") as caught:
        masked = collect("in-process", lambda: Masked(space, action_mask=[1, 0, 0]), frames=9, batches=3, seed=0)
    assert len(caught) == 1
    plain = collect("in-process", lambda: Masked(space, other=[1, 0, 0]), frames=9, batches=3, seed=0)
    assert_equal(torch.cat(masked).select("action"), torch.cat(plain).select("action"))


def test_a_policy_is_not_held_to_a_mask():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for mask in ([0, 0, 0], [1, 0]):
            env = wrapped(Masked(spaces.Discrete(3), action_mask=mask))
            assert values(env.rollout(3, lambda td: td.set("action", torch.tensor(1))), "action") == [1] * 3


def test_an_empty_mask_is_an_error_where_an_action_is_drawn_from_it():
    def make():
        return Masked(spaces.Discrete(3), action_mask=[0, 0, 0])

    with pytest.raises(dc.WorkerError, match="'action_mask' allows no action for env 0"):
        collect("in-process", make, frames=3)
    with pytest.raises(ValueError, match="'action_mask' allows no action for env 0"):
        dc.check_env(make)


def test_an_empty_mask_is_an_error_for_an_agent_that_must_act():
    class Stuck(TeamsArray):
        def _observe(self, tape, row, t):
            super()._observe(tape, row, t)
            tape.obs["red", "action_mask"][row, t, 2] &= self.count < 3

    assert not Stuck().rollout(3)["red", "action_mask"][2, 0].any()  # that agent has left
    with pytest.raises(ValueError, match=r"\('red', 'action_mask'\) allows no action for agent 2 of env 0"):
        Stuck().rollout(4)


@pytest.mark.filterwarnings("ignore:the env gives no reward at the root")
def test_an_agent_that_is_done_needs_no_legal_action():
    class Unmarked(TeamsTD):
        def __init__(self):
            super().__init__(sizes={"red": 3})
            del self.observation_spec["red"]["mask"]

        def _reset(self, td):
            return super()._reset(td).exclude(("red", "mask"))

        def _step(self, td):
            return super()._step(td).exclude(("red", "mask"))

    red = Unmarked().rollout(5)["red"]
    assert torch.equal(red["action_mask"].gather(-1, red["action"][..., None]), ~red["done"]) and red["done"].any()


def test_a_mask_that_a_reset_does_not_give_holds_from_the_next_step():
    class Late(Masked):
        def step(self, action):
            super().step(action)
            return self.entries, 0.0, len(self.taken) % 10 == 0, False, {"action_mask": np.array([0, 0, 1])}

    env = wrapped(Late(spaces.Discrete(3), seen=[0]), info_keys=["action_mask"])
    actions = torch.cat(collect("in-process", env, frames=15, batches=2))["action"]
    assert (actions.reshape(3, 10)[:, 1:] == 2).all()
    env = wrapped(Late(spaces.Discrete(3), seen=[0]), info_keys=["action_mask"])
    with dc.SyncDataCollector(env, trajs_per_batch=3) as running:
        assert (next(running)["action"][:, 1:] == 2).all()


def test_an_env_that_plays_on_after_its_episode_gets_legal_actions_too():
    class Strict(Masked):
        def step(self, action):
            assert action == 1
            super().step(action)
            return self.entries, 0.0, len(self.taken) % self.length == 0, False, {}

    def make(length):
        env = Strict(spaces.Discrete(3), action_mask=[0, 1, 0])
        env.length = length
        return env

    vector = gymnasium.vector.SyncVectorEnv([lambda: make(2), lambda: make(30)])
    with dc.SyncDataCollector(wrapped(vector), trajs_per_batch=2) as running:
        assert next(running)["collector", "mask"].sum(1).tolist() == [2, 30]


def test_an_env_with_dead_ends_may_have_an_empty_mask():
    class Trapped(dc.GymWrapper):
        has_dead_ends = True

    def make():
        return Trapped(Masked(spaces.Discrete(3), action_mask=[0, 0, 0]), categorical_action_encoding=True)

    dc.check_env(make)
    [batch] = collect("in-process", dc.SerialEnv(2, make), frames=100, seed=0)
    assert batch["action"].unique().tolist() == [0, 1, 2]


def test_a_mask_that_is_meant_to_be_added_to_logits_is_refused():
    class Additive(gymnasium.Wrapper):
        def reset(self, **options):
            observation, info = super().reset(**options)
            return observation, {"action_mask": np.where(info["action_mask"], 0, -np.inf)}

    with pytest.raises(ValueError, match="'action_mask' holds -inf, but must be 1 for a legal action"):
        dc.GymWrapper(Additive(gymnasium.make(TAXI)), info_keys=["action_mask"]).rollout(1)
