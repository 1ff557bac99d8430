"""Gymnasium's wrappers and envs, and MiniGrid, through two nodes, against a plain loop with their seed and actions.

A case that needs a package outside the dev extra runs where that package is installed.
"""

import copy
import functools
import importlib.util
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import distcollect as dc
from distcollect.data.arrays import leaves
from tests.helpers import collector, rows
from tests.oracle import SeedSpy

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
STEPS = 12


class Canvas(gymnasium.Env):
    """Observes and renders a small image that depends on its seed and actions."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = self.np_random.integers(0, 200, (16, 16, 3), np.uint8)
        return self.render(), {}

    def step(self, action):
        self.image += np.uint8(1 + action)
        return self.render(), float(action), bool(self.np_random.random() < 0.3), False, {"corner": self.image[0, 0, 0]}

    def render(self):
        return self.image.copy()


def pendulum(limit=5):
    return gymnasium.make("Pendulum-v1", max_episode_steps=limit)


def canvas(limit=5):
    return wrappers.TimeLimit(Canvas(), limit)


def blackjack(limit=5):
    return gymnasium.make("Blackjack-v1", max_episode_steps=limit)


def pong(limit=25):
    import ale_py  # noqa: F401

    return gymnasium.make("ALE/Pong-v5", frameskip=1, max_episode_steps=limit)


def jax_pendulum(limit=5):
    return gymnasium.make("phys2d/Pendulum-v0", max_episode_steps=limit, disable_env_checker=True)


#: By wrapper: the env inside it, and its arguments. These have the same form for single and vector envs.
SHARED = {
    "ArrayConversion": (pendulum, {"env_xp": np, "target_xp": torch}),
    "ClipAction": (pendulum, {}),
    "ClipReward": (pendulum, {"min_reward": -3.0, "max_reward": -1.0}),
    "DtypeObservation": (pendulum, {"dtype": np.float64}),
    "FilterObservation": (blackjack, {"filter_keys": [0, 2]}),
    "FlattenObservation": (blackjack, {}),
    "GrayscaleObservation": (canvas, {}),
    "HumanRendering": (canvas, {}),
    "JaxToNumpy": (jax_pendulum, {}),
    "JaxToTorch": (jax_pendulum, {}),
    "NormalizeObservation": (pendulum, {}),
    "NormalizeReward": (pendulum, {}),
    "NumpyToTorch": (pendulum, {}),
    "RecordEpisodeStatistics": (canvas, {}),
    "RecordVideo": (canvas, {"video_folder": "videos", "episode_trigger": lambda episode: episode == 1}),
    "RescaleAction": (pendulum, {"min_action": np.float32(0), "max_action": np.float32(1)}),
    "RescaleObservation": (pendulum, {"min_obs": np.float32(0), "max_obs": np.float32(1)}),
    "ReshapeObservation": (pendulum, {"shape": (3, 1)}),
    "ResizeObservation": (canvas, {"shape": (8, 8)}),
    "TransformAction": (pendulum, {"func": lambda action: -action, "action_space": None}),
    "TransformObservation": (pendulum, {"func": lambda observation: -observation, "observation_space": None}),
    "TransformReward": (pendulum, {"func": lambda reward: 2 * reward}),
}
SINGLE = SHARED | {
    "AddRenderObservation": (canvas, {"render_only": False}),
    "AddWhiteNoise": (canvas, {"probability_of_noise_per_pixel": 0.5}),
    "AtariPreprocessing": (pong, {"noop_max": 3}),
    "Autoreset": (canvas, {}),
    "DelayObservation": (pendulum, {"delay": 2}),
    "DiscretizeAction": (pendulum, {"bins": 5}),
    "DiscretizeObservation": (pendulum, {"bins": 4, "multidiscrete": True}),
    "FrameStackObservation": (pendulum, {"stack_size": 3}),
    "MaxAndSkipObservation": (canvas, {"skip": 2}),
    "ObstructView": (canvas, {"obstructed_pixels_ratio": 0.3, "obstruction_width": 2}),
    "OrderEnforcing": (canvas, {}),
    "PassiveEnvChecker": (canvas, {}),
    "RenderCollection": (canvas, {}),
    "RepeatAction": (pendulum, {"num_repeats": 2}),
    "StickyAction": (canvas, {"repeat_action_probability": 0.5}),
    "TimeAwareObservation": (pendulum, {"flatten": False}),
    "TimeLimit": (pendulum, {"max_episode_steps": 3}),
}
VECTOR = SHARED | {
    "DictInfoToList": (canvas, {}),
    "VectorizeTransformAction": (pendulum, {"wrapper": wrappers.ClipAction}),
    "VectorizeTransformObservation": (pendulum, {"wrapper": wrappers.ReshapeObservation, "shape": (1, 3)}),
    "VectorizeTransformReward": (pendulum, {"wrapper": wrappers.ClipReward, "min_reward": -2.0}),
}
#: The package that a wrapper needs, or the envs whose entry points start so.
NEEDS = {
    **dict.fromkeys(["ArrayConversion", "JaxToNumpy", "JaxToTorch", "NumpyToTorch"], "array_api_compat"),
    **dict.fromkeys(["AtariPreprocessing", "ResizeObservation", "vector.HumanRendering"], "cv2"),
    "RecordVideo": "moviepy",
    "gymnasium.envs.box2d": "Box2D",
    "gymnasium.envs.phys2d": "array_api_compat",
    "gymnasium.envs.tabular": "array_api_compat",
}


def installed(*names):
    return all(importlib.util.find_spec(NEEDS[name]) for name in names if name in NEEDS)


def entries(space, value, key):
    """The leaves of an observation, by their keys in a batch."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, child in children:
            yield from entries(child, value[name], (*key, str(name)))
    else:
        yield key, value


def observed(space, value):
    is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)
    key = () if isinstance(space, spaces.Dict) else ("pixels" if is_image else "observation",)
    return copy.deepcopy(dict(entries(space, value, key)))


def transition(before, action, after, reward, terminated, truncated, info):
    outcome = {"reward": [np.float32(reward)], "terminated": [bool(terminated)], "truncated": [bool(truncated)]}
    after = after | {(name,): value for name, value in outcome.items()}
    after |= {("info", name): copy.deepcopy(value) for name, value in info.items()}
    return before | {("action",): action} | {("next", *key): value for key, value in after.items()}


def assert_same(row, transitions):
    """Every value of the plain loop is in the row, and the row has nothing else."""
    transitions = transitions[: len(row)]
    keys = {key for key, _ in leaves(row)}
    ours = {("done",), ("terminated",), ("truncated",), ("next", "done")}
    assert {key for key in keys - ours if not {"collector", "info"} & set(key)} <= set(transitions[0])
    for key in set().union(*transitions):
        for step, (got, expected) in enumerate(zip(row.get(key).tolist(), transitions, strict=True)):
            if key not in expected:
                assert got is None or not np.any(got), (key, step)
            elif isinstance(got, dict):  # an episode's statistics, of which "t" is a time
                assert [got[name] for name in "rl"] == [expected[key][name] for name in "rl"], (key, step)
            else:
                assert np.array_equal(got, expected[key]), (key, step)


def info_names(make):
    """All that the env's info holds in a short run."""
    env = make()
    names = set(env.reset(seed=0)[1])
    for _ in range(STEPS):
        *_, terminated, truncated, info = env.step(env.action_space.sample())
        names |= set(info)
        if np.asarray(terminated | truncated).any():
            break
    env.close()
    return sorted(name for name in names if not name.startswith(("_", "final_")) and name != "seeds")


def through_nodes(make, spy, *, names, frames, batches):
    """Each node's rows, and what the `spy` around its env saw."""

    def factory():
        keys = {("info", name): name for name in names}
        return Spied(spy(make()), categorical_action_encoding=True, info_keys=keys)

    with collector("dist-sync", factory, frames=frames, seed=0) as running:
        collected = [next(running) for _ in range(batches)]
        return collected, running.call_env("seen")


class Spied(dc.GymWrapper):
    def seen(self):
        return self.env.seed_used, getattr(self.env, "actions", None)


def assert_equals_a_plain_loop(make):
    names = info_names(make)
    batches, seen = through_nodes(make, SeedSpy, names=names, frames=STEPS // 2, batches=2)
    assert seen[0][0] != seen[1][0]
    for node, (seed, _) in enumerate(seen):
        env = make()
        space, episodes = env.observation_space, 0
        before = observed(space, env.reset(seed=seed)[0])
        for row in (batch[node] for batch in batches):
            transitions = []
            for action in row["action"].numpy():
                observation, reward, terminated, truncated, info = env.step(action if action.ndim else action.item())
                after, info = observed(space, observation), {name: info[name] for name in names if name in info}
                transitions.append(transition(before, action, after, reward, terminated, truncated, info))
                before = observed(space, env.reset()[0]) if terminated or truncated else after
                episodes += bool(terminated or truncated)
            assert_same(row, transitions)
        env.close()
        assert episodes


class VectorSpy(gymnasium.vector.VectorWrapper):
    """Remembers its seeds and all its actions, those of dummy and surplus steps included."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed_used, self.actions = seed, []
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        self.actions.append(copy.deepcopy(actions))
        return self.env.step(actions)


def share(values, i):
    """Env `i`'s part of a batched observation."""
    if isinstance(values, dict):
        return {name: share(value, i) for name, value in values.items()}
    return tuple(share(value, i) for value in values) if isinstance(values, tuple) else values[i]


def plain_vector_loop(env, mode, seed, all_actions, names):
    """The real transitions of each env, read as gymnasium's manual says for each mode."""
    space, transitions = env.single_observation_space, [[] for _ in range(env.num_envs)]
    observations, _ = env.reset(seed=seed)
    ended = np.zeros(env.num_envs, bool)
    for actions in all_actions:
        before = [observed(space, share(observations, i)) for i in range(env.num_envs)]
        is_dummy = ended & (mode is AutoresetMode.NEXT_STEP)
        observations, *outcome, infos = env.step(actions)
        ended = np.asarray(outcome[1]) | np.asarray(outcome[2])
        for i in np.flatnonzero(~is_dummy):
            after, own = share(observations, i), infos
            if ended[i] and mode is AutoresetMode.SAME_STEP:
                after, own = infos["final_obs"][i], infos | infos["final_info"]
            info = {name: share(own[name], i) for name in names if name in own and own[f"_{name}"][i]}
            own_outcome = [values[i] for values in outcome]
            transitions[i].append(transition(before[i], actions[i], observed(space, after), *own_outcome, info))
        if ended.any() and mode is AutoresetMode.DISABLED:
            observations, _ = env.reset(options={"reset_mask": ended.copy()})
    return transitions


def assert_equals_a_plain_vector_loop(make, mode):
    names = info_names(make)
    [batch], seen = through_nodes(make, VectorSpy, names=names, frames=2 * STEPS, batches=1)
    assert seen[0][0] != seen[1][0] and batch["next", "done"].any()
    for node, (seed, all_actions) in zip(batch, seen, strict=True):
        env = make()
        for row, transitions in zip(rows(node), plain_vector_loop(env, mode, seed, all_actions, names), strict=True):
            last = transitions[STEPS - 1]
            if len(transitions) > STEPS and not last["next", "terminated"][0]:  # its surplus steps are dropped
                last["next", "truncated"] = [True]
            assert_same(row, transitions)
        env.close()


@pytest.fixture(autouse=True)
def _no_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


def test_every_wrapper_is_listed():
    assert set(wrappers.__all__) - {"vector"} <= set(SINGLE)
    assert set(wrappers.vector.__all__) <= set(VECTOR)


@pytest.mark.parametrize("name", [name for name in SINGLE if installed(name)])
def test_wrapper(name):
    inner, arguments = SINGLE[name]
    assert_equals_a_plain_loop(lambda: getattr(wrappers, name)(inner(), **arguments))


def wrapped_vector(name, mode):
    inner, arguments = VECTOR[name]
    if inner is jax_pendulum:
        env = gymnasium.make_vec("phys2d/Pendulum-v0", 2, max_episode_steps=5)
    else:
        env = SyncVectorEnv([functools.partial(inner, limit) for limit in (3, 5)], autoreset_mode=mode)
    return getattr(wrappers.vector, name)(env, **arguments)


def gymnasium_allows(name, mode):
    if name.startswith("Jax") or name == "NormalizeObservation":
        return mode is AutoresetMode.NEXT_STEP
    cannot_convert_final_observations = name.endswith("Observation") or name in ("ArrayConversion", "NumpyToTorch")
    return not (cannot_convert_final_observations and mode is AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, id=f"{name}-{mode.name}")
        for name, mode in itertools.product(VECTOR, AutoresetMode)
        if installed(name, f"vector.{name}") and gymnasium_allows(name, mode) and name != "DictInfoToList"
    ],
)
def test_vector_wrapper(name, mode):
    assert_equals_a_plain_vector_loop(lambda: wrapped_vector(name, mode), mode)


def test_dict_info_to_list_is_refused_with_a_remedy():
    with pytest.raises(dc.WorkerError, match=r"DictInfoToList .*: leave it out"):
        through_nodes(lambda: wrapped_vector("DictInfoToList", "NextStep"), VectorSpy, names=[], frames=2, batches=1)


#: The ids that gymnasium has retired have a function as their entry point, which only raises.
REGISTERED = [
    spec.id
    for spec in gymnasium.registry.values()
    if str(spec.entry_point).startswith("gymnasium.envs.") and installed(".".join(spec.entry_point.split(".")[:3]))
]
#: This one refuses to be made with MuJoCo 3.
REGISTERED.remove("Pusher-v4")


@pytest.mark.parametrize("name", REGISTERED)
def test_registered_env(name):
    assert_equals_a_plain_loop(lambda: gymnasium.make(name, max_episode_steps=5))


@pytest.mark.parametrize(
    "name",
    [
        "ale_py:ALE/Breakout-v5",
        "ale_py:PongNoFrameskip-v4",
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        "minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0",
        "minigrid:MiniGrid-Fetch-5x5-N2-v0",
        "minigrid:BabyAI-GoToLocal-v0",
    ],
)
def test_atari_and_minigrid(name):
    assert_equals_a_plain_loop(lambda: gymnasium.make(name, max_episode_steps=5))
