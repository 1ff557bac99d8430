import copy
import functools
import pickle
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import distcollect as dc
from tests.fakes import Count, cartpole
from tests.helpers import assert_equal, collect, collector, rows, sampled, streams, values
from tests.oracle import SeedSpy, assert_replays


class Mirror(gymnasium.Env):
    """Observes the action that it was given."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return action, 0.0, False, False, {}


BOX = spaces.Box(-1, 1, (2, 3))


@pytest.mark.parametrize("batch", ["single", "serial", "vector"])
@pytest.mark.parametrize(
    ("space", "pairs"),
    [
        (BOX, {"action": "observation"}),
        (spaces.Box(-1, 1, ()), {"action": "observation"}),
        (spaces.Discrete(5), {"action": "observation"}),
        (spaces.MultiDiscrete([3, 4]), {"action": "observation"}),
        (spaces.MultiBinary(4), {"action": "observation"}),
        (spaces.Box(0, 255, (4, 4, 3), np.uint8), {"action": "pixels"}),
        (spaces.Tuple([BOX, spaces.Discrete(3)]), {("action", i): ("observation", i) for i in "01"}),
        (
            spaces.Dict(a=BOX, b=spaces.Dict(c=spaces.Discrete(3))),
            {("action", "a"): "a", ("action", "b", "c"): ("b", "c")},
        ),
        (spaces.Text(5), {"action": "observation"}),
    ],
    ids=str,
)
def test_every_space_passes_both_ways(space, pairs, batch):
    wrap, make = functools.partial(dc.GymWrapper, categorical_action_encoding=True), functools.partial(Mirror, space)
    factory = {
        "single": lambda: wrap(make()),
        "serial": dc.SerialEnv(2, lambda: wrap(make())),
        "vector": lambda: wrap(gymnasium.vector.SyncVectorEnv([make] * 2)),
    }[batch]
    [td] = collect("in-process", factory, frames=40)
    for action, observation in pairs.items():
        assert td.get(action).tolist() == td["next"].get(observation).tolist()
        assert len({str(value) for value in rows(td)[0].get(action).tolist()}) > 1


def act_with(action, space=None):
    env = dc.GymWrapper(Mirror(space or spaces.Discrete(3)))
    return env.step(env.reset().set("action", torch.tensor(action)))["next", "observation"].tolist()


@pytest.mark.parametrize("action", [[0, 0, 1], [0.1, -3.0, 0.5], [False, False, True], 2, [2], 2.0, [2.0]])
def test_forms_of_a_discrete_action(action):
    assert act_with(action) == 2
    assert act_with(action, spaces.Discrete(3, start=-1)) == 1


@pytest.mark.parametrize(
    ("action", "space", "message"),
    [
        ([0, 1], None, r"last dimension of 3, but has shape \[2\]"),
        (1.5, None, "an index must be whole"),
        ([0.5, 1.0], None, r"last dimension of 3, but has shape \[2\]"),
        (3, None, "from 0 to 2"),
        (-1, None, "from 0 to 2"),
        ([0.5], BOX, r"shape \[2, 3\], but has shape \[1\]"),
        ([0.5, 1.0], spaces.MultiDiscrete([3, 4]), "dtype int64, but has .* float32"),
    ],
)
def test_bad_actions_are_refused(action, space, message):
    with pytest.raises(ValueError, match=message):
        act_with(action, space)


@pytest.mark.parametrize(
    ("name", "kind"),
    sampled(
        [(name, kind) for name in ("CartPole-v1", "ALE/Pong-v5") for kind in ("in-process", "dist-sync")]
        + [("ALE/Pong-v5", "rpc-async")],
        [("CartPole-v1", "in-process"), ("CartPole-v1", "dist-sync")],
    ),
)
def test_batches_equal_a_plain_loop(name, kind):
    key, steps = ("pixels", 350) if "Pong" in name else ("observation", 60)

    def make():
        import ale_py  # noqa: F401

        return SeedSpy(gymnasium.make(name))

    with collector(kind, make, frames=steps, batches=7 if "async" in kind else 3, seed=5) as running:
        batches = [next(running)]
        seeds = running.call_env("seed_used")
        batches += running
    episodes = [assert_replays(stream, make(), seed, key) for stream, seed in zip(streams(batches), seeds, strict=True)]
    assert sum(episodes) >= 1 and ("async" in kind or min(episodes) >= 1)


@pytest.mark.parametrize("name", sampled(["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "ALE/Pong-v5"], ["Acrobot-v1"]))
def test_legacy_gym_is_pinned_in_workers_and_agrees_with_gymnasium(name):
    def make():
        env = dc.GymEnv(name)
        env.env.library = type(env.env.action_space).__module__.partition(".")[0]
        return env

    batches = {}
    for backend in ("gym", "gymnasium"):
        with dc.set_gym_backend(backend):
            running = collector("dist-sync", dc.SerialEnv(1, make), frames=30, seed=0)
        with running:
            assert running.call_env("library") == [backend] * 2
            batches[backend] = next(running)
    assert_equal(*batches.values())
    assert not hasattr(np, "float_")


def test_the_backend_as_a_decorator_and_a_bad_one():
    assert type(dc.set_gym_backend("gym")(cartpole)().env).__module__.startswith("gym.")
    assert type(cartpole().env).__module__.startswith("gymnasium.")
    with pytest.raises(ValueError, match="'gym' or 'gymnasium'"):
        dc.set_gym_backend(np)


@pytest.mark.parametrize("skip", [1, 3])
def test_frame_skip_counts_emulator_frames(skip):
    env = dc.GymEnv("ALE/Pong-v5", frame_skip=skip, info_keys="episode_frame_number")
    assert values(env.rollout(3), "next", "episode_frame_number") == [skip, 2 * skip, 3 * skip]


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    result = dc.GymWrapper(Count(5), frame_skip=2).rollout(9)
    assert values(result, "next", "observation") == [3, 5, 6] and values(result, "next", "reward") == [2, 2, 1]


def test_from_pixels_records_what_is_rendered():
    class Drawn(Count):
        render_mode = "rgb_array"

        def render(self):
            return np.full((2, 4, 3), self.count, np.uint8)

    [batch] = collect("in-process", lambda: dc.GymWrapper(Drawn(), from_pixels=True), frames=4)
    assert "observation" not in batch and batch["next", "pixels"][:, 0, 0, 0].tolist() == [2, 3, 4, 2]


def test_registrations_travel():
    gymnasium.register("OnlyInTheLearner-v0", Count, kwargs={"length": 2})
    [batch] = collect("dist-sync", dc.ParallelEnv(1, lambda: dc.GymEnv("OnlyInTheLearner-v0")), frames=4)
    assert values(batch, "observation") == [1, 2] * 4


def test_a_node_imports_legacy_gym_only_to_use_it_and_then_has_its_registrations():
    import gym

    class Peeks(Count):
        def has_gym(self):
            return "gym" in sys.modules

        def limit(self):
            import gym

            return gym.spec("ShortPole-v0").max_episode_steps

    gym.register("ShortPole-v0", "gym.envs.classic_control:CartPoleEnv", max_episode_steps=7)
    with collector("multi-sync", [dc.ParallelEnv(1, Peeks)], frames=1) as running:
        assert [running.call_env(name) for name in ("has_gym", "limit", "has_gym")] == [[False], [7], [True]]


@pytest.mark.full
def test_the_native_cartpole_vector_env_records_no_dummy_step():
    batches = collect("dist-sync", lambda: gymnasium.make_vec("CartPole-v1", 4), frames=400, batches=2, seed=0)
    plain = gymnasium.make("CartPole-v1").unwrapped
    for step in torch.cat([batch.reshape(-1) for batch in batches]).unbind(0):
        plain.reset()
        plain.state = step["observation"].double().numpy()
        observation, _, terminated, _, _ = plain.step(int(step["action"].argmax()))
        assert np.allclose(observation, step["next", "observation"], atol=1e-5)
        assert terminated == step["next", "terminated"] and step["next", "reward"] == 1
    assert batches[0]["next", "terminated"].sum() > 8


@pytest.mark.full
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari_vector_env_equals_the_library(mode):
    def make(mode):
        import ale_py

        return ale_py.AtariVectorEnv(
            "pong", 2, autoreset_mode=mode, max_num_frames_per_episode=60, noop_max=0, repeat_action_probability=0.0
        )

    batch = collect("dist-sync", lambda: make(mode), frames=80)[0][1]
    direct = make("SameStep")
    observation, _ = direct.reset()
    for step in batch.unbind(1):
        assert np.array_equal(step["observation"], observation)
        observation, _, _, truncated, info = direct.step(step["action"].argmax(-1).numpy())
        assert np.array_equal(step["next", "observation"], info["final_obs"] if truncated.all() else observation)
        assert values(step, "next", "truncated") == truncated.tolist()
    assert batch["next", "done"].sum() >= 4


@pytest.mark.parametrize("name", sampled(["CartPole-v1", "Pendulum-v1", "ALE/Breakout-v5"], ["CartPole-v1"]))
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_the_copy_of_an_env_that_has_taken_steps_gives_the_same_episodes(name, duplicate):
    def episode(env):
        env.set_seed(0)
        action = env.action_spec.zero() if name == "Pendulum-v1" else torch.eye(env.action_spec.shape[-1])[1].long()
        env.reset()
        steps = []
        while len(steps) < 600 and not (steps and steps[-1]["next", "done"]):
            steps.append(env.step(TensorDict(action=action)))
        return torch.stack(steps)

    env = dc.GymEnv(name)
    episode(env)
    twin = duplicate(env)
    expected = episode(env)
    assert expected["next", "done"][-1]
    assert_equal(episode(twin), expected)
