"""What `call_env` and `configure_env` do with a name."""

import functools

import gymnasium
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import distcollect as dc
from tests.fakes import Count, CountTD, cartpole
from tests.helpers import collector, values

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize(
    ("kind", "factory"),
    [
        ("in-process", cartpole),
        ("in-process", lambda: gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")),
        ("dist-sync", dc.SerialEnv(2, cartpole)),
    ],
)
def test_a_value_for_an_attribute_shows_the_call_that_sets_it(kind, factory):
    advice = r"'gravity' is no method.*configure_env\('set_wrapper_attr', 'gravity', 20.0\)"
    with collector(kind, factory, frames=2) as running:
        with pytest.raises(dc.WorkerError, match=advice):
            running.configure_env("gravity", 20.0)
        running.configure_env("set_wrapper_attr", "gravity", 20.0)
        assert set(running.call_env("gravity")) == {20.0}


def test_an_env_without_that_call_is_not_shown_it():
    with collector("in-process", CountTD, frames=2) as running, pytest.raises(dc.WorkerError) as caught:
        running.configure_env("lengths", 5)
    assert "'lengths' is no method" in str(caught.value) and "give the env a method" in str(caught.value)


@pytest.mark.parametrize("cls", [SyncVectorEnv, functools.partial(AsyncVectorEnv, context="fork")])
def test_a_name_that_its_envs_lack_goes_to_the_vector_env_or_leaves_it_running(cls):
    with collector("in-process", functools.partial(cls, [Count] * 2), frames=8) as running:
        with pytest.raises(dc.WorkerError, match="no_such_name"):
            running.call_env("no_such_name")
        running.configure_env("set_attr", "length", [1, 2])
        assert values(next(running), "observation") == [1, 1, 1, 1, 1, 2, 1, 2]
