"""A worker by itself: the schema that it sends, and whom its errors blame."""

import asyncio
import functools
import time
import traceback

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from distcollect.arguments.options import WorkerOptions
from distcollect.batches.assembly import Schemas
from distcollect.data.keys import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.schema import Field, Role
from distcollect.envs.native import NativeEnv
from distcollect.loop.errors import EnvRaised
from distcollect.loop.options import RolloutOptions
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.holdings import Holdings
from distcollect.transport.messages import Collect, Limits, LinkSpec, NodeSpec, WorkerSpec
from distcollect.worker.worker import Worker
from tests.fakes import Count, CountTD, echo, remember
from tests.helpers import collect, collector, values


def fragments(factory, policy=None, *, frames=2, count=1):
    spec = NodeSpec(
        workers=(WorkerSpec(id=0, factory=factory, device=torch.device("cpu")),),
        policy=ActingPolicy(Holdings(policy)),
        context=None,
        frames=frames,
        options=RolloutOptions(exploration=None),
        compression=None,
        limits=WorkerOptions().as_fields_of(Limits),
        link=LinkSpec("none"),
        build_seed=(0,),
    )
    events = []
    worker = Worker(spec, events.append, lambda size: np.empty(size, np.uint8))
    try:
        for serial in range(count):
            worker.send(Collect(worker=0, serial=serial, random=False, seeds=None))
        return events[1:]  # after `Joined`
    finally:
        worker.close()


class Late(CountTD):
    def _step(self, td):
        result = super()._step(td)
        return result.set("late", torch.ones(1)) if result["observation"] == 4 else result


def test_a_schema_is_sent_once_and_again_when_it_changes():
    sent = fragments(lambda: Late(9), remember, frames=1, count=4)
    assert [fragment.schema is not None for fragment in sent] == [True, False, True, False]
    assert {key: field.role.value for key, field in sent[2].schema.fields.items()} == {
        ("observation",): "observation",
        ("state", "count"): "state",
        ("late",): "info",
        ("action",): "action",
        ("steps",): "policy output",
        ("next", "reward"): "reward",
        **dict.fromkeys([NEXT_TERMINATED, NEXT_TRUNCATED], "flag"),
    }
    schemas = Schemas()
    sent += fragments(lambda: Late(9), count=1)
    for fragment in sent:
        schemas.complete(fragment)
    assert [("late",) in fragment.schema.fields for fragment in sent] == [False, False, True, True, False]


def test_a_schema_is_never_guessed_across_a_fragment_that_went_missing():
    first, *_, last = fragments(lambda: Late(9), frames=1, count=4)
    schemas = Schemas()
    schemas.complete(first)
    with pytest.raises(ValueError, match="schema of fragment 2"):
        schemas.complete(last)


class Teams(NativeEnv):
    """Two actions, and a reward and a flag for each of three agents. Each agent is paid its own action."""

    action_key = ()

    def __init__(self):
        super().__init__()
        each = dc.UnboundedContinuousTensorSpec((3, 1))
        self.observation_spec = dc.CompositeSpec(red=dc.CompositeSpec(seen=each, shape=(3,)))
        self.action_spec = dc.CompositeSpec(red=dc.CompositeSpec(move=each, shape=(3,)), blue=dc.DiscreteTensorSpec(2))

    def _outcome_fields(self):
        flag = super()._outcome_fields()[NEXT_TERMINATED]
        return {
            ("next", "red", "pay"): Field(shape=(3, 1), dtype=np.dtype("f4"), role=Role.REWARD, batch_dims=1),
            ("next", "red", "out"): Field(shape=(3, 1), dtype=flag.dtype, role=Role.FLAG, batch_dims=1),
            **dict.fromkeys([NEXT_TERMINATED, NEXT_TRUNCATED], flag),
        }

    def _set_seed(self, seed):
        pass

    def reset_into(self, tape, t, rows, row_offset):
        tape.obs["red", "seen"][row_offset, t] = 0

    def step_into(self, tape, t, actions, row_offset):
        tape.obs["red", "seen"][row_offset, t + 1] = seen = tape.obs["red", "seen"][row_offset, t] + 1
        tape.outcomes["next", "red", "pay"][row_offset, t] = actions["red", "move"][row_offset]
        if seen[0] < 2:
            return ()
        tape.outcomes["next", "red", "out"][row_offset, t, 1] = tape.terminated[row_offset, t] = True
        return (row_offset,)


@pytest.mark.parametrize("cls", [dc.SerialEnv, dc.ParallelEnv])
def test_an_env_may_have_several_actions_rewards_and_flags(cls):
    with collector("in-process", cls(2, Teams), frames=6) as running:
        batch = torch.cat([next(running), next(running)], 1)
        returns = running.stats()["episode_returns"]
    assert torch.equal(batch["next", "red", "pay"], batch["red", "move"]) and batch["blue"].shape == (2, 6)
    assert values(batch[1], "next", "red", "out") == [0, 0, 0, 0, 1, 0] * 3
    assert returns == pytest.approx(
        batch["red", "move"].reshape(2, 3, 2, 3).sum(2).mean(-1).T.flatten().tolist(), abs=1e-5
    )
    assert Teams().schema.fields["red", "seen"].batch_dims == 1


class Raises(Count):
    def __init__(self, error=ZeroDivisionError, in_reset=False):
        super().__init__()
        self.error, self.in_reset = error, in_reset

    def reset(self, **options):
        if self.in_reset:
            raise self.error("mine")
        return super().reset(**options)

    def step(self, action):
        raise self.error("mine")


class RaisesTD(CountTD):
    def _step(self, td):
        raise ZeroDivisionError("mine")


@pytest.mark.parametrize(
    ("factory", "where"),
    [
        (Raises, "the env"),
        (RaisesTD, "the env"),
        (lambda: gymnasium.vector.SyncVectorEnv([Raises]), "the env"),
        (lambda: dc.SerialEnv(2, [Count, Raises]), "env 1 of a SerialEnv"),
        (lambda: dc.SerialEnv(2, [Count, lambda: Raises(in_reset=True)]), "env 1 of a SerialEnv"),
        (lambda: dc.ParallelEnv(1, dc.SerialEnv(2, [Count, Raises])), "env 0 of a ParallelEnv"),
    ],
)
def test_an_envs_exception_is_told_apart_and_names_the_env(factory, where):
    with pytest.raises(EnvRaised, match=f"^{where} raised") as caught:
        fragments(factory)
    assert "".join(traceback.format_exception(caught.value)).splitlines()[-1] == "ZeroDivisionError: mine"


class Misshapen(Count):
    def step(self, action):
        return np.zeros(5), 0.0, False, False, {}


class Unpaid(CountTD):
    def _step(self, td):
        return super()._step(td).exclude("reward")


@pytest.mark.parametrize(
    ("factory", "policy", "error"),
    [
        (Count, lambda td: 1 / 0, ZeroDivisionError),
        (Count, lambda td: RaisesTD().rollout(1), ZeroDivisionError),
        (lambda: dc.SerialEnv(2, lambda: 1 / 0), None, ZeroDivisionError),
        (lambda: dc.SerialEnv(2, Misshapen), None, ValueError),
        (lambda: dc.ParallelEnv(1, Misshapen), None, dc.WorkerError),
        (Unpaid, None, ValueError),
    ],
)
def test_other_exceptions_are_not_blamed_on_the_env(factory, policy, error):
    with pytest.raises(error):
        fragments(factory, policy)


def test_the_users_exception_stays_theirs_in_process_and_by_hand():
    with pytest.raises(dc.WorkerError, match="env 1 of a SerialEnv") as caught:
        collect("in-process", dc.SerialEnv(2, [Count, Raises]), frames=2)
    assert type(caught.value.__cause__) is ZeroDivisionError
    env = dc.SerialEnv(2, [Count, Raises])
    for by_hand in (lambda: env.step(echo(env.reset())), lambda: env.rollout(1)):
        with pytest.raises(ZeroDivisionError, match="mine"):
            by_hand()
    with pytest.raises(KeyboardInterrupt):
        collect("in-process", lambda: Raises(KeyboardInterrupt), frames=1)


@pytest.mark.parametrize(
    ("cls", "error"),
    [
        (dc.SerialEnv, asyncio.CancelledError),
        (dc.ParallelEnv, asyncio.CancelledError),
        (dc.ParallelEnv, KeyboardInterrupt),
    ],
)
def test_an_exception_that_is_no_exception_gives_its_traceback(cls, error):
    with pytest.raises(dc.WorkerError, match=rf"(?s)in step\n.*env 0 of a {cls.__name__}.*{error.__name__}: mine"):
        collect("in-process", cls(1, functools.partial(Raises, error)), frames=1)


def test_busy_seconds_are_split_between_the_env_the_policy_and_packing():
    """A sleep never ends early, so these bounds hold on a machine of any speed."""

    def slow_policy(td):
        time.sleep(0.02)
        return echo(td)

    factories = [lambda: Count(delay=0.01), lambda: Count(delay=0.03)]
    began = time.perf_counter()
    with collector("multi-sync", factories, slow_policy, frames=5, batches=2) as running:
        list(running)
    elapsed = time.perf_counter() - began
    for node, delay in zip(running.stats()["nodes"], (0.01, 0.03), strict=True):
        busy = node["busy_seconds"]
        assert busy["env"] >= 10 * delay and busy["policy"] >= 0.2 and busy["packing"] > 0
        assert sum(busy.values()) < elapsed
