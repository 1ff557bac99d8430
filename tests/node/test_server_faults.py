"""A server that dies or freezes costs no episode, and a worker that does so holds up no other."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import distcollect as dc
from distcollect.supervise.handover import HandoverClock
from tests.episode_fakes import WORKER_ID, column
from tests.fakes import Const, Count, echo
from tests.helpers import alive, collect, collector, episode_collector, sampled, until, values, workers_alive
from tests.served_fakes import SERVED, Drift, Pilot, assert_plain_episodes, tasks, wait_at
from tests.supervise.test_hardships import is_first

on_both = pytest.mark.parametrize("kind", ["multi-sync", "dist-sync"])


def layout(kind, factory, workers):
    """The factories and the options for so many workers with one server."""
    return (
        ([factory] * workers, SERVED)
        if "multi" in kind
        else ([factory], {"num_workers_per_collector": workers, **SERVED})
    )


class Gunner(threading.Thread):
    """Kills or stops each new server at a random moment after it is ready.

    Most are hit while they serve. After each that has answered nothing, the next one comes twice as late.
    """

    def __init__(self, running, *, shots):
        super().__init__(daemon=True)
        self.running, self.shots, self.victims = running, shots, []

    def new_server(self):
        return next(
            (each["pid"] for each in self.running.stats()["servers"] if each["pid"] not in (None, *self.victims)), None
        )

    def run(self):
        draws = random.Random(0)
        for _ in range(self.shots):
            self.victims.append(until(self.new_server))
            time.sleep(draws.uniform(0, 0.8))
            os.kill(self.victims[-1], draws.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))
        until(self.new_server)


@pytest.mark.parametrize(
    ("kind", "shots"),
    [
        ("multi-async", 4),
        *sampled([("dist-sync", 12)], quick=[]),
        pytest.param("dist-async", 100, marks=[pytest.mark.long, pytest.mark.timeout(900)]),
    ],
)
def test_a_server_that_is_killed_or_stopped_loses_no_episode_and_mixes_up_no_rows(kind, shots):
    policy, given, delivered, biases = Pilot(horizon=3, delay=0.004), tasks(20_000), [], {}
    envs, options = layout(kind, lambda: Drift(delay=0.003), 4)
    options = options | {"tasks": given, "action_chunk": 2, "heartbeat_timeout": 1.5, "max_restarts": 20}
    with episode_collector(kind, envs, policy, episodes=6, **options) as running:
        workers = until(lambda: len(pids := running.call_env("pid")) == 4 and pids)
        (gunner := Gunner(running, shots=shots)).start()
        while gunner.is_alive():
            biases[len(biases)] = policy.head.bias.detach().clone()
            delivered.append(next(running))
            policy.head.bias.data += 0.01
            running.update_policy_weights_()
        stats = running.stats()
        assert running.call_env("pid") == workers and not any(map(alive, gunner.victims))
    assert len(gunner.victims) == shots <= stats["restarts"] == stats["servers"][0]["restarts"]
    assert [task for batch in delivered for task in column(batch, "collector", "task_id")] == [
        *range(6 * len(delivered))
    ]
    mine = Pilot(horizon=3)
    for batch in delivered:
        for row, version in enumerate(column(batch, "collector", "policy_version")):
            mine.head.bias.data = biases[version]
            assert_plain_episodes(batch[row : row + 1], given, mine, chunk=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_worker_that_is_lost_in_mid_request_holds_up_no_other(number):
    def policy(td):
        if (td["observation"] == 2).any() and is_first("has-waited"):
            wait_at("call")
        return echo(td)

    with collector("multi-async", [Count], policy, frames=3, heartbeat_timeout=600, **SERVED) as running:
        [victim] = running.call_env("pid")
        with pytest.raises(TimeoutError):
            running.next(timeout=0.1)
        until(Path("at-call").exists)
        os.kill(victim, number)
        running.add_nodes(1)
        Path("open-call").touch()
        while not (batch := next(running))[WORKER_ID].any():
            pass
        assert values(batch, "action") == [1, 2, 3] and running.stats()["servers"][0]["restarts"] == 0
        if number == signal.SIGSTOP:
            os.kill(victim, signal.SIGCONT)


@on_both
def test_an_exception_of_the_policys_ends_the_run(kind):
    def policy(td):
        raise ZeroDivisionError("the policy broke")

    with pytest.raises(
        dc.WorkerError, match="the policy server on cpu .* failed: ZeroDivisionError: the policy broke"
    ) as caught:
        collect(kind, Count, policy, frames=2, on_env_error="restart", **SERVED)
    assert "in policy" in caught.value.remote_traceback and caught.value.stage == "user code"
    until(lambda: not workers_alive())


@on_both
def test_an_input_that_always_ends_the_server_spends_its_restarts_though_it_serves_others(kind):
    def policy(td):
        if (td["observation"] == 3).any():
            os._exit(7)
        return echo(td)

    envs, options = layout(kind, lambda: Count(3 if is_first("has-poison") else 2), 2)
    if kind == "dist-sync":  # the node is replaced, and every later env has that input too
        envs = [Count]
    with pytest.raises(dc.WorkerError, match=r"(?s)policy server on cpu .*max_restarts=1 is spent.*exit code 7"):
        collect(kind, envs, policy, frames=1000, max_restarts=1, max_inference_rows=1, **options)


def test_a_server_that_cannot_start_spends_its_restarts():
    with pytest.raises(dc.WorkerError, match=r"(?s)policy server on cpu .*max_restarts=1 is spent.*exit code 3"):
        collect("multi-sync", Count, policy_factory=lambda: os._exit(3), frames=2, max_restarts=1, **SERVED)


@on_both
def test_a_stuck_call_costs_the_server_and_not_its_workers(kind, caplog):
    def policy(td):
        if (td["observation"] == 2).any() and is_first("has-hung"):
            threading.Event().wait()
        return echo(td)

    envs, options = layout(kind, Count, 2)
    with collector(kind, envs, policy, frames=6, step_timeout=1, **options) as running:
        workers = running.call_env("pid")
        assert set(values(next(running), "action")) == {1, 2, 3}
        assert running.call_env("pid") == workers and running.stats()["restarts"] == 1
    assert "the policy server on cpu" in caplog.text and "stuck in a call of the policy at " in caplog.text


def test_the_tasks_that_were_waiting_are_named_and_no_further_server_is_started(capfd):
    with pytest.raises(dc.WorkerError, match=r"(?s)max_restarts=0 is spent.*It was running .*task 0"):
        next(episode_collector("multi-sync", [Drift], lambda td: os._exit(1), episodes=1, max_restarts=0, **SERVED))
    assert "cannot join" not in capfd.readouterr().err


def test_a_slow_first_call_is_no_freeze():
    def policy(td):
        time.sleep(3 if is_first("has-compiled") else 0)
        return echo(td)

    with collector("multi-sync", Count, policy, frames=3, heartbeat_timeout=1.5, **SERVED) as running:
        assert values(next(running), "action") == [1, 2, 3] * 2 and running.stats()["restarts"] == 0


def test_a_replacement_must_build_what_the_first_server_did():
    def factory():
        return Const(1.0 if is_first("has-built") else 2.0)

    with collector("multi-sync", Count, policy_factory=factory, frames=2, **SERVED) as running:
        assert values(next(running), "action") == [1] * 4
        os.kill(running.stats()["servers"][0]["pid"], signal.SIGKILL)
        with pytest.raises(ValueError, match=r"policy_factory built \['weight'\] with other values"):
            next(running)


def test_a_killed_node_takes_its_server_along_and_gets_a_new_one():
    policy = Const(1.0)
    with collector("dist-sync", [Count], policy, frames=2, **SERVED) as running:
        next(running)
        stats = running.stats()
        os.kill(stats["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: not alive(stats["servers"][0]["pid"]) and running.stats()["restarts"])
        running.update_policy_weights_({"weight": torch.tensor([2.0])})
        assert values(next(running), "action") == [2, 2]
        assert psutil.pid_exists(running.stats()["servers"][0]["pid"])


def test_a_successor_comes_with_a_server_of_its_own(monkeypatch):
    with collector("dist-sync", [Count], Const(1.0), frames=2, **SERVED) as running:
        next(running)
        before = running.stats()["servers"][0]["pid"]
        monkeypatch.setattr(HandoverClock, "is_still_needed", lambda self, incarnation, now: True)
        monkeypatch.setattr(HandoverClock, "is_due", lambda self, incarnation, now: incarnation.id.incarnation == 0)
        after = until(lambda: (pid := running.stats()["servers"][0]["pid"]) != before and pid)
        until(lambda: not alive(before))
        assert alive(after) and values(next(running), "action") == [1, 1]
