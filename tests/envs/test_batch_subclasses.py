"""A subclass of `SerialEnv` or `ParallelEnv` reaches the workers as the script made it."""

import pickle
import threading

import pytest

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collect, collector, sampled, values


class Scaling:
    scale = 1

    def _step(self, td):
        result = super()._step(td)
        return result.set("reward", result["reward"] * self.scale)


class ScaledSerial(Scaling, dc.SerialEnv):
    pass


class ScaledParallel(Scaling, dc.ParallelEnv):
    pass


class Tallying(dc.SerialEnv):
    """Pays the number of its steps so far, which it counts through a bound method."""

    def __init__(self):
        super().__init__(1, Count)
        self.tally, self.count = [], self.add_one

    def add_one(self):
        self.tally.append(None)

    def _step(self, td):
        self.count()
        result = super()._step(td)
        return result.set("reward", result["reward"] * len(self.tally))


CASES = [(cls, kind) for cls in (ScaledSerial, ScaledParallel) for kind in ("in-process", "dist-sync")]


@pytest.mark.parametrize(("cls", "kind"), sampled(CASES, quick=CASES[:2]))
def test_an_instance_keeps_its_attributes(cls, kind):
    env = cls(2, Count)
    env.scale = 10
    assert env.batch_size == (2,), "reading a spec does not start it"
    [batch] = collect(kind, env, frames=8)
    assert set(values(batch, "next", "reward")) == {10}


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_each_copy_has_attributes_of_its_own(kind):
    env = Tallying()
    [batch] = collect(kind, [dc.SerialEnv(2, env)], frames=8)
    assert values(batch, "next", "reward") == [1, 2, 3, 4] * 2 and env.tally == []


@pytest.mark.parametrize("cls", [dc.SerialEnv, dc.ParallelEnv])
def test_a_spec_that_was_assigned_stays(cls):
    env = cls(2, Count)
    env.action_spec = dc.BoundedTensorSpec(5, 6, (2, 1))
    [batch] = collect("in-process", env, frames=20)
    assert min(values(batch, "action")) >= 5 and max(values(batch, "action")) <= 6


def test_a_spec_that_was_edited_stays():
    env = ScaledSerial(2, Count)
    env.observation_spec["more"] = dc.UnboundedContinuousTensorSpec((2, 1))
    assert set(pickle.loads(pickle.dumps(env)).observation_spec) == {"observation", "more"}


def test_an_attribute_that_cannot_be_copied_is_shared_in_process():
    env = ScaledSerial(2, Count)
    env.scale, env.lock = 10, threading.Lock()
    [batch] = collect("in-process", env, frames=8)
    assert set(values(batch, "next", "reward")) == {10}


def test_calls_reach_the_envs_inside_a_subclass():
    with collector("in-process", ScaledSerial(2, Count), frames=8) as running:
        assert running.configure_env("set_length", 2) == [3, 3]
        assert values(next(running), "observation") == [1, 2] * 4


def test_the_log_has_the_info_of_the_envs_inside_a_subclass():
    with collector("in-process", ScaledSerial(2, Count), frames=6) as running:
        next(running)
        assert [each["info"] for each in running.pop_episodes()] == [{"count": 4, "note": "n4"}] * 2


def test_an_env_that_raises_in_close_does_not_keep_the_others_open():
    closed = []

    class Closes(Count):
        def close(self):
            closed.append(self.length)
            assert self.length != 1

    env = dc.SerialEnv(3, Closes, [{"length": length} for length in (1, 2, 3)])
    env.reset()
    with pytest.raises(AssertionError):
        env.close()
    assert closed == [1, 2, 3]
