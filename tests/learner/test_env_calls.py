"""`configure_env`."""

import collections
import io
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from distcollect.data import plain
from tests.episode_fakes import Dice
from tests.helpers import collector, until, values


def bonuses(batch):
    return {reward // 100 * 100 for reward in values(batch, "next", "reward")}


@pytest.mark.full
def test_a_configuration_reaches_replacements_added_nodes_and_a_resume():
    with collector("dist-async", Dice, frames=6) as running:
        assert running.configure_env("set_bonus", 100) == [100, 100]
        os.kill(running.stats()["nodes"][1]["pid"], signal.SIGKILL)
        until(lambda: running.stats()["restarts"])  # before the replacement has joined
        running.configure_env("set_bonus", bonus=200)
        with pytest.raises(dc.WorkerError, match=r"configure_env\('set_bonus'\) raised"):
            running.configure_env("set_bonus", "much")
        running.add_nodes(1)
        seen = set()
        while len(seen) < 3:
            batch = next(running)
            assert bonuses(batch) == {200}
            seen.update(values(batch, "collector", "worker_id"))
        torch.save(running.state_dict(), file := io.BytesIO())
    for kind in ("in-process", "dist-async"):
        with collector(kind, Dice, frames=6) as running:
            running.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            assert bonuses(next(running)) == {200}


def test_a_saved_configuration_that_the_env_refuses_is_an_error():
    with collector("in-process", Dice, frames=6) as running:
        running.configure_env("set_bonus", 100)
        state = running.state_dict()
    with (
        collector("dist-sync", lambda: gymnasium.make("CartPole-v1"), frames=6) as running,
        pytest.raises(dc.WorkerError, match=r"configure_env\('set_bonus'\), repeated for a new env"),
    ):
        running.load_state_dict(state)
        next(running)


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_each_setting_of_one_method_is_repeated_in_the_order_of_use(kind):
    class Tuned(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1"))

        def tune(self, **settings):
            vars(self.unwrapped).update(settings)

    with collector(kind, [Tuned], frames=2) as running:
        running.configure_env("tune", gravity=1.0)
        running.configure_env("tune", tau=0.5)
        for name, value in (("gravity", 5.0), ("length", 2.0), ("gravity", 20.0), ("masspole", 3.0)):
            running.configure_env("set_wrapper_attr", name, value)
        running.configure_env("tune", masspole=4.0)
        state = running.state_dict()
    with collector(kind, [Tuned], frames=2) as running:
        running.load_state_dict(state)
        assert [running.call_env(name) for name in ("gravity", "length", "tau", "masspole")] == [[20], [2], [0.5], [4]]
    assert len(state["env_configuration"]) == 6


def test_each_method_that_is_reached_through_a_vector_envs_call_is_repeated():
    def make():
        return gymnasium.make_vec("CartPole-v1", 1, vectorization_mode="sync")

    with collector("in-process", make, frames=2) as running:
        for name, value in (("gravity", 5.0), ("length", 2.0), ("gravity", 20.0)):
            running.configure_env("call", "set_wrapper_attr", name, value)
        running.configure_env("call", "get_wrapper_attr", "tau")
        state = running.state_dict()
    with collector("in-process", make, frames=2) as running:
        running.load_state_dict(state)
        assert [running.call_env("get_attr", name) for name in ("gravity", "length")] == [[(20,)], [(2,)]]
    assert len(state["env_configuration"]) == 3


class Keeps(Dice):
    def keep(self, *args, **kwargs):
        self.kept = args, kwargs


def saved_and_resumed(*args, **kwargs):
    """A call's form in a checkpoint, and what the env gets after a resume."""
    with collector("in-process", Keeps, frames=2) as running:
        running.configure_env("keep", *args, **kwargs)
        torch.save(running.state_dict(), file := io.BytesIO())
    for _ in range(2):  # a resumed run saves it in the same form
        state = torch.load(io.BytesIO(file.getvalue()))
        with collector("in-process", Keeps, frames=2) as running:
            running.load_state_dict(state)
            [kept] = running.call_env("kept")
            torch.save(running.state_dict(), file := io.BytesIO())
    [(_, stored)] = state["env_configuration"]
    return stored, kept


def test_a_call_of_plain_values_is_saved_without_a_pickle():
    args = (1.5, "text", None, b"raw", np.arange(3), np.float32(2), torch.ones(2), {"a": [1, (2, 3)], 4: {5}})
    stored, kept = saved_and_resumed(*args, level=True)
    assert not torch.is_tensor(stored) and plain.fingerprint(kept) == plain.fingerprint((args, {"level": True}))


def test_a_call_with_other_objects_is_saved_as_a_pickle_and_comes_back_whole():
    stored, ([counts], _) = saved_and_resumed(collections.defaultdict(lambda: 7, a=1))
    assert stored.dtype is torch.uint8 and (counts["a"], counts["b"]) == (1, 7)
