"""The seed reaches all randomness, and the learner says so where it does not."""

import functools
import os
import random
import signal
import warnings

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from tests.fakes import Const, Count
from tests.helpers import collect, collector, rows, sampled, values

MODULE_GENERATOR = np.random.default_rng(0)
MODULE_SPACE = gymnasium.spaces.Box(0, 1, (1,), seed=0)


def draw_from_module():
    return MODULE_GENERATOR.random()


class DrawsFromModule:
    def __call__(self):
        return MODULE_SPACE.sample()[0]


def every_kind_of_draw():
    """Functions that each draw a number from a generator of another kind."""
    for_torch, global_torch = torch.Generator().manual_seed(0), torch.default_generator
    seeded, unseeded = gymnasium.spaces.Box(0, 1, (1,), seed=0), gymnasium.spaces.Box(0, 1, (1,))
    nested = gymnasium.spaces.Dict(part=gymnasium.spaces.Box(0, 1, (1,)), seed=0)
    return [
        random.random,
        functools.partial(random.uniform, 0, 1),
        np.random.random_sample,
        lambda: torch.rand((), generator=global_torch),
        random.Random(0).random,
        np.random.default_rng(0).random,
        np.random.Generator(np.random.Philox(0)).random,
        np.random.RandomState(0).random_sample,
        np.random.RandomState(np.random.PCG64(0)).random_sample,
        lambda: torch.rand((), generator=for_torch),
        lambda: seeded.sample()[0],
        lambda: unseeded.sample()[0],
        lambda: nested.sample()["part"][0],
        draw_from_module,
        DrawsFromModule(),
    ]


def drawing_policy(draws):
    def policy(td):
        return td.set("action", torch.zeros(1)).set("draws", torch.tensor([float(draw()) for draw in draws]))

    return policy


def assert_all_differ(*draws):
    """No number occurs twice in these tensors."""
    everything = torch.cat([each.flatten() for each in draws])
    assert len(everything.unique()) == len(everything)


def test_every_generator_of_a_policy_follows_the_seed_in_process_and_on_nodes():
    policy = drawing_policy(every_kind_of_draw())
    first, second = collect("dist-sync", Count, policy, frames=3, batches=2, seed=1)
    assert_all_differ(first["draws"], second["draws"])
    with collector("in-process", Count, policy, frames=6) as running:
        running.set_seed(1)
        assert torch.equal(next(running)["draws"], torch.cat([first["draws"][0], second["draws"][0]]))
    [other] = collect("in-process", Count, policy, frames=3, seed=2)
    assert_all_differ(first["draws"], other["draws"])


def test_a_run_in_process_leaves_the_users_generators_alone():
    mine, untouched = every_kind_of_draw()[4:11], every_kind_of_draw()[4:11]
    with collector("in-process", Count, drawing_policy(mine), frames=2, seed=0) as running:
        for _ in range(2):
            next(running)
            assert [float(draw()) for draw in mine] == [float(draw()) for draw in untouched]


@pytest.mark.full
def test_a_replacement_and_a_resumed_run_draw_new_numbers():
    policy = drawing_policy(every_kind_of_draw())
    with collector("dist-sync", [Count], policy, frames=2, seed=0) as running:
        first = next(running)
        os.kill(running.call_env("pid")[0], signal.SIGKILL)
        replaced, state = next(running), running.state_dict()
    with collector("in-process", Count, policy, frames=2) as running:
        running.load_state_dict(state)
        assert_all_differ(first["draws"], replaced["draws"], next(running)["draws"])


def noisy(*draws):
    class Noisy(Count):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(draws),), np.float32)

        def observe(self):
            return np.array([draw() for draw in draws], np.float32)

    return Noisy


@pytest.mark.parametrize("where", sampled(["nodes", "parallel", "registered"], quick=["nodes"]))
def test_an_env_that_names_a_global_generators_method_draws_from_its_own_processs(where, monkeypatch, caplog):
    factory = env_class = noisy(*every_kind_of_draw()[:4])
    if where == "parallel":
        factory = dc.ParallelEnv(2, env_class)
    elif where == "registered":
        monkeypatch.setitem(gymnasium.registry, "Noisy-v0", gymnasium.envs.registration.EnvSpec("Noisy-v0", env_class))
        factory = lambda: gymnasium.make("Noisy-v0")  # noqa: E731
    first, again = (collect("dist-sync", factory, Const(), frames=32, seed=0)[0]["observation"] for _ in range(2))
    assert_all_differ(first)
    assert torch.equal(first, again)
    assert "same frames" not in caplog.text


@pytest.mark.parametrize("workers", sampled([1, 2], quick=[1]))
def test_a_generator_that_factories_share_draws_other_numbers_in_each_worker(workers, caplog, recwarn):
    factories = [noisy(*every_kind_of_draw()[4:10])] * (2 // workers)
    first, again = (
        collect("dist-sync", factories, Const(), frames=20, seed=0, num_workers_per_collector=workers)[0]
        for _ in range(2)
    )
    assert_all_differ(first["observation"])
    assert torch.equal(first["observation"], again["observation"])
    assert "same frames" not in caplog.text and not recwarn


@pytest.mark.parametrize("frames", sampled([20, 5], quick=[5]))
def test_a_generator_of_one_workers_own_is_left_alone_and_equal_ones_draw_one_warning(frames, caplog):
    shared = random.Random(0)
    factories = [noisy(random.Random(7).random, lambda: 0 * shared.random()) for _ in range(3)]
    batches = collect("dist-sync", factories, Const(), frames=frames, batches=6, seed=0)
    assert [values(row, "observation")[0] for row in rows(batches[0])] == [np.float32(random.Random(7).random())] * 3
    assert caplog.text.count("began with exactly the same frames") == 1


def test_workers_that_differ_only_in_what_is_excluded_are_no_cause_for_a_warning(caplog):
    class Rising(noisy(random.random)):
        def step(self, action):
            self.steps = getattr(self, "steps", 0) + 1
            observation, _, *rest = super().step(action)
            return observation, float(self.steps), *rest

    collect("dist-sync", Rising, Const(), frames=32, seed=0, exclude_keys=["observation", ("next", "observation")])
    assert "same frames" not in caplog.text


def test_a_generator_for_each_node_and_a_handful_of_constant_frames_are_no_cause_for_a_warning(caplog, recwarn):
    kwargs = [{"generator": np.random.default_rng(node)} for node in range(2)]
    collect("dist-sync", lambda generator: Count(), Const(), frames=200, batches=2, create_env_kwargs=kwargs)
    assert "same frames" not in caplog.text and not recwarn


@pytest.mark.parametrize(
    ("kind", "workers", "is_parallel"),
    sampled(
        [("dist-sync", 2, True), ("dist-sync", 1, False), ("multi-sync", 1, False)], quick=[("dist-sync", 2, True)]
    ),
)
def test_each_warning_of_the_workers_reaches_the_learner_once(kind, workers, is_parallel, caplog, capfd):
    class Complains(Count):
        steps = 0

        def step(self, action):
            self.steps += 1
            warnings.warn("the floor is wet", RuntimeWarning, stacklevel=1)
            warnings.warn(f"slipped on step {self.steps}", stacklevel=1)
            warnings.warn("never mind", stacklevel=1)
            return super().step(action)

    warnings.filterwarnings("ignore", "never mind")
    options = {"num_workers_per_collector": workers} if workers > 1 else {}
    with collector(kind, dc.ParallelEnv(1, Complains) if is_parallel else Complains, frames=40, **options) as running:
        next(running)
        logs = [node["log"] for node in running.stats()["nodes"] if node["log"]]
    assert caplog.text.count("RuntimeWarning: the floor is wet") == 1
    assert caplog.text.count("slipped on step") == 10
    assert "never mind" not in caplog.text
    assert "floor" not in capfd.readouterr().err
    for log in logs:
        with open(log) as file:
            assert file.read().count("RuntimeWarning: the floor is wet") == workers


def test_a_parallel_env_shows_each_warning_of_its_processes_once():
    def make():
        warnings.warn("the floor is wet", RuntimeWarning, stacklevel=1)
        return Count()

    env = dc.ParallelEnv(2, make)
    with pytest.warns(RuntimeWarning) as caught:
        assert values(env.reset(), "observation") == [1, 1]
    env.close()
    assert [str(each.message) for each in caught] == ["the floor is wet"]


@pytest.mark.full
def test_the_generators_inside_scipys_distributions_and_legacy_gyms_spaces_follow_the_seed():
    stats, gym = pytest.importorskip("scipy.stats"), pytest.importorskip("gym")
    seeded, space = stats.norm(), gym.spaces.Box(0, 1, (1,), seed=0)
    seeded.random_state = 0
    policy = drawing_policy([stats.norm().rvs, seeded.rvs, lambda: space.sample()[0]])
    [there], [here] = (collect(kind, Count, policy, frames=3, seed=1) for kind in ("multi-sync", "in-process"))
    assert_all_differ(there["draws"])
    assert torch.equal(here["draws"], there["draws"][0])
