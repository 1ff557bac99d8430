"""Each rank of torch's default process group collects data of its own."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import distcollect as dc
from tests.episode_fakes import Dice
from tests.helpers import assert_equal, collector, episode_collector, sampled


@contextlib.contextmanager
def as_rank(rank):
    dist.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class Built(Dice):
    """Its reward is a number that it drew when it was built."""

    def __init__(self):
        super().__init__()
        self.drawn = np.random.random()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.drawn, *rest


def sample(td):
    return td.set("action", torch.rand(1))


def draws(batch):
    """What the env, the policy and the factory drew first."""
    first = batch.reshape(-1)[0]
    return [first["observation"][2].item(), first["action"].item(), first["next", "reward"].item()]


def assert_all_differ(*batches):
    everything = [number for batch in batches for number in draws(batch)]
    assert len(set(everything)) == len(everything)


CASES = [(kind, whole) for kind in ("in-process", "dist-sync") for whole in (False, True)]


@pytest.mark.parametrize(("kind", "whole"), sampled(CASES, quick=CASES[:1]))
def test_ranks_differ_with_one_seed_and_after_a_resume_from_one_checkpoint(kind, whole):
    def run(rank, *, seed=5, state=None, batches=1):
        make, size = (episode_collector, {"episodes": 2}) if whole else (collector, {"frames": 4})
        group = contextlib.nullcontext() if rank is None else as_rank(rank)
        with group, make(kind, [Built], sample, seed=seed, **size) as running:
            if state is not None:
                running.load_state_dict(state)
            return [next(running) for _ in range(batches)][-1], running.state_dict()

    (first, state), (second, its_state), (third, _) = (run(rank) for rank in range(3))
    assert_all_differ(first, second, third)
    assert_equal(run(None)[0], first)
    assert_equal(run(1)[0], second)
    assert_all_differ(*(run(rank, seed=rank, state=state)[0] for rank in range(2)))
    if whole:
        assert_equal(run(1, state=its_state)[0], run(1, batches=2)[0])


def test_set_seed_and_a_group_that_is_made_after_the_collector_count_too():
    starts = set()
    for rank in range(2):
        with collector("in-process", Dice, frames=2) as running, as_rank(rank):
            running.set_seed(3)
            starts.add(next(running)["observation"][0, 2].item())
    assert len(starts) == 2


def test_a_built_policy_and_an_evaluation_are_alike_on_all_ranks():
    def make_policy():
        weight = torch.rand(1)
        return lambda td: td.set("action", weight)

    actions, rounds = [], []
    for rank in range(2):
        with (
            as_rank(rank),
            collector("in-process", Dice, policy_factory=make_policy, frames=1, seed=2) as running,
            dc.Evaluator(Built, sample, episodes=2) as evaluator,
        ):
            actions.append(next(running)["action"].item())
            rounds.append(evaluator.evaluate()["batch"])
    assert actions[0] == actions[1]
    assert_equal(*rounds)
