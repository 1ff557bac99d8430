import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

import distcollect as dc
from tests.fakes import Count, CountTD
from tests.helpers import collect, python, workers_alive


class Lies(Count):
    observation_space = spaces.Box(0, 9, (3,), np.uint8)

    def __init__(self, value):
        super().__init__()
        self.value = value

    def observe(self):
        return np.zeros(3, np.uint8) if self.count == 1 else self.value


@pytest.mark.parametrize("kind", ["in-process", pytest.param("dist-async", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("value", "form"),
    [
        (np.ones(1, np.uint8), r"shape \[1\] and dtype uint8"),
        (1, r"shape \[\] and dtype int64"),
        (np.full(3, 0.5), r"shape \[3\] and dtype float64"),
        (np.full(3, 300), r"shape \[3\] and dtype int64"),
    ],
)
def test_an_observation_is_never_broadcast_or_narrowed(value, form, kind):
    with pytest.raises(dc.WorkerError, match=rf"'observation' should have shape \[3\] and dtype uint8, but has {form}"):
        collect(kind, lambda: Lies(value), frames=2)


def test_a_harmless_cast_is_made():
    [batch] = collect("in-process", lambda: Lies([1, 2, 3]), frames=1)
    assert batch["next", "observation"].tolist() == [[1, 2, 3]] and batch["observation"].dtype == torch.uint8


def test_check_env_lists_each_disagreement():
    class Sloppy(CountTD):
        def __init__(self):
            super().__init__()
            self.observation_spec["observation"] = dc.BoundedTensorSpec(0, 2, (1,))
            self.observation_spec["absent"] = self.observation_spec["wide"] = dc.UnboundedContinuousTensorSpec(2)

        def _state(self, count):
            return super()._state(count).update({"extra": count, "wide": torch.zeros(3)})

    with pytest.raises(ValueError) as caught:
        dc.check_env(Sloppy)
    for line in (
        "'absent' is in observation_spec",
        "'extra' appears",
        "'wide' has shape [3]",
        "out of bounds after step 2",
    ):
        assert line in str(caught.value)


def test_check_env_pickles_the_factory():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to another process"):
        dc.check_env(lambda: lock and Count())


def test_a_batch_needs_matching_envs():
    with pytest.raises(ValueError, match="need the same specs"):
        dc.SerialEnv(2, [Count, lambda: Lies(0)]).reset()


def test_counts_may_be_numpy_integers_and_a_wrong_keyword_names_the_class():
    env = dc.SerialEnv(np.int64(2), lambda: dc.GymWrapper(Count(9), frame_skip=np.int64(2)))
    assert env.rollout(np.int64(1))["next", "observation"].flatten().tolist() == [3, 3]
    for cls in (dc.SerialEnv, dc.ParallelEnv):
        with pytest.raises(TypeError, match=f"{cls.__name__}.*'use_buffer'"):
            cls(2, Count, use_buffer=False)
    with pytest.raises(TypeError, match="CompositeSpec.*'shpe'"):
        dc.CompositeSpec(shpe=(2,))


def test_reading_a_parallel_envs_spec_leaves_no_process():
    assert dc.ParallelEnv(2, Count).action_spec.shape == (2, 1)
    assert not workers_alive()


@pytest.mark.parametrize(
    ("module", "extra", "make"),
    [
        ("envpool", "envpool", lambda: dc.MultiThreadedEnv(1, "CartPole-v1")),
        ("jax", "brax", lambda: dc.BraxEnv("fast")),
        ("jax", "jumanji", lambda: dc.JumanjiEnv("Snake-v1")),
        ("dm_control.suite", "dm-control", lambda: dc.DMControlEnv("cartpole", "balance")),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, extra, make, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        make()


@pytest.mark.full
def test_importing_loads_no_env_library_and_changes_no_setting():
    code = """
import logging, multiprocessing, os, sys, torch, tensordict
def settings():
    start = multiprocessing.get_start_method(allow_none=True)
    return dict(os.environ), torch.get_num_threads(), start, logging.root.handlers[:], torch.get_rng_state().tolist()
before = settings()
import distcollect
print(settings() == before, {"gym", "gymnasium", "ale_py", "envpool", "jax", "mujoco", "torchrl"} & set(sys.modules))
"""
    assert python("-c", code).stdout == "True set()\n"
