import contextlib
import ctypes
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import distcollect as dc
from distcollect.launch.local import LocalLauncher
from distcollect.transport.links.gloo import GlooLink
from distcollect.util import waiting
from tests.fakes import Breaks, Const, Count, Stamped, cartpole, echo
from tests.helpers import ENGINES, collect, collector, sampled, until, values, workers_alive
from tests.oracle import Ledger


def broken(*_):
    raise ZeroDivisionError("user code broke")


@pytest.mark.parametrize(
    ("kind", "workers"),
    sampled(
        [*((kind, 1) for kind in ENGINES), ("dist-async", 2)],
        quick=[("in-process", 1), ("dist-async", 2)],
    ),
)
@pytest.mark.parametrize(
    ("factory", "policy", "frame"),
    [(broken, None, "in broken"), (lambda: Breaks(9), None, "in step"), (Count, broken, "in broken")],
    ids=["factory", "env", "policy"],
)
def test_an_error_in_user_code_is_raised_with_its_traceback(kind, workers, factory, policy, frame, caplog):
    options = {"num_workers_per_collector": workers} if workers > 1 else {}
    with pytest.raises(dc.WorkerError, match=f"(?s)(node|worker) [01].*{frame}.*ZeroDivisionError: .* broke") as caught:
        next(collector(kind, factory, policy, frames=20, **options))
    assert "was lost" not in caplog.text, "the error was noticed only through a timeout"
    assert not workers_alive()
    if kind.startswith("dist"):
        assert "ZeroDivisionError" in caught.value.log.read_text()


def running_nodes(running):
    return [node["pid"] for node in running.stats()["nodes"] if node["state"] == "running"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-async", "rpc-sync"])
def test_every_kind_of_loss_is_recovered_from(kind, caplog):
    faults = {
        "worker": lambda node, worker: os.kill(worker, signal.SIGKILL),
        "node": lambda node, worker: os.kill(node, signal.SIGKILL),
        "frozen node": lambda node, worker: os.kill(node, signal.SIGSTOP),
        "frozen worker": lambda node, worker: os.kill(worker, signal.SIGSTOP),
        "stuck env": lambda node, worker: Path(f"hang-{worker}").touch(),
    }
    policy, ledger = Const(), Ledger()
    options = {"heartbeat_timeout": 2, "fragment_timeout": 2, "max_policy_lag": 2, "num_workers_per_collector": 2}
    with collector(kind, lambda: Stamped(delay=0.004), policy, frames=10, batches=400, seed=0, **options) as running:

        def train():
            batch = next(running)
            ledger.add(batch)
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            assert running.stats()["policy_lag"] <= 2
            policy.weight.data += 1
            running.update_policy_weights_()

        for count, fault in enumerate(faults.values(), 1):
            train()
            workers = until(lambda: len(pids := running.call_env("pid")) == 4 and pids)
            fault(running_nodes(running)[count % 2], workers[count % 4])
            while running.stats()["restarts"] < count:
                train()
        running.call_env("__setattr__", "delay", 0)
        while ledger.frames < running.total_frames:
            train()
        assert running.next() is None and running.stats()["restarts"] == len(faults)
    assert len(ledger.stamps) == running.total_frames
    lines = [record.message for record in caplog.records if "was lost" in record.message]
    assert len(lines) == len(faults) and all("\n" not in line for line in lines)
    assert "heartbeat_timeout=2" in lines[2] and "fakes.py" in lines[4]
    assert not workers_alive()


@pytest.mark.parametrize("kind", sampled(["multi-sync", "dist-async"], quick=["multi-sync"]))
def test_the_only_node_and_a_parallel_envs_process_are_replaced(kind):
    ledger = Ledger()
    with collector(kind, [dc.ParallelEnv(2, Stamped)], frames=10, batches=12) as running:
        for number, batch in enumerate(running):
            ledger.add(batch)
            if number in (1, 6):
                os.kill(running.call_env("pid")[0] if number == 1 else running_nodes(running)[0], signal.SIGKILL)
    assert len(ledger.stamps) == 120 and running.stats()["restarts"] == 2


def test_survivors_fill_in_while_a_replacement_starts():
    def slow_the_second_time():
        if Path("built").exists():
            time.sleep(1e6)
        Path("built").touch()
        return Stamped()

    ledger = Ledger()
    with collector("dist-sync", [slow_the_second_time, Stamped], frames=5, interchangeable=True) as running:
        ledger.add(next(running))
        os.kill(running_nodes(running)[0], signal.SIGKILL)
        for _ in range(10):
            ledger.add(batch := next(running))
            assert batch.shape == (2, 5) and set(values(batch, "collector", "worker_id")) == {1}


class Dies(Count):
    def step(self, action):
        os._exit(3)


@pytest.mark.parametrize(("restarts", "workers"), sampled([(0, 1), (2, 1), (1, 2)], quick=[(0, 1)]))
def test_spent_restarts_raise_with_the_history(restarts, workers):
    with pytest.raises(dc.WorkerError, match=f"(?s)node 0 .*max_restarts={restarts} is spent.*Log: ") as caught:
        collect("dist-sync", [Dies], frames=2, max_restarts=restarts, num_workers_per_collector=workers)
    assert str(caught.value).count("(exit code 3)") == restarts + 1
    assert not workers_alive()


@pytest.mark.parametrize("workers", sampled([1, 2], quick=[1]))
def test_a_node_warned_of_its_time_limit_finishes_its_fragment(workers, caplog):
    class Gated(Stamped):
        def step(self, action):
            until(lambda: not Path("closed").exists())
            return super().step(action)

    with collector("dist-sync", [Gated], frames=10 * workers, num_workers_per_collector=workers) as running:
        first = next(running)
        Path("closed").touch()
        with pytest.raises(TimeoutError):
            running.next(timeout=0)
        os.kill(running_nodes(running)[0], signal.SIGUSR2)
        until(lambda: running._run._batches._retiring_nodes)
        Path("closed").unlink()
        names = [set(values(batch, "observation")[::4]) for batch in (first, next(running), next(running))]
    assert names[0] == names[1] and names[1].isdisjoint(names[2]) and "time limit" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize(("number", "reason"), [(signal.SIGUSR2, "time limit"), (signal.SIGTERM, "connection closed")])
def test_an_idle_node_acts_on_a_signal_that_did_not_wake_it(number, reason, caplog):
    """A signal that comes just before a wait does not end the wait. Nor does one that another thread takes."""

    class Signals(Count):
        def signal_another_thread(self):
            def take_signal():
                until(Path("idle").exists)
                time.sleep(0.2)  # for the main thread to get back to its wait
                signal.pthread_kill(threading.get_ident(), number)

            threading.Thread(target=take_signal, daemon=True).start()

    with collector("dist-sync", [Signals], frames=2) as running:
        running.call_env("signal_another_thread")
        Path("idle").touch()
        until(lambda: reason in caplog.text, 20)
        assert values(next(running), "observation") == [1, 2]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-async", "rpc-sync"])
def test_a_sleeping_learner_costs_no_restart_and_no_memory(kind):
    with collector(kind, lambda: Stamped(delay=0), frames=100, heartbeat_timeout=1) as running:
        next(running)
        time.sleep(1)
        processes = [psutil.Process(pid) for pid in (os.getpid(), *running_nodes(running))]
        before = [process.memory_info().rss for process in processes]
        time.sleep(5)
        assert all(process.memory_info().rss < rss + 2**20 for process, rss in zip(processes, before, strict=True))
        assert max(running.call_env("steps")) <= 200
        next(running)
        assert running.stats()["restarts"] == 0


@pytest.mark.parametrize("kind", sampled(["dist-async", "rpc-async", "multi-async"], quick=["rpc-async"]))
def test_add_nodes(kind):
    ledger, seen = Ledger(), set()
    with collector(kind, [Stamped], Const(4.0), frames=5) as running:
        ledger.add(next(running))
        running.add_nodes(2)
        while len(seen) < 3:
            ledger.add(batch := next(running))
            seen.update(values(batch, "collector", "worker_id"))
            assert set(values(batch, "action")) == {4}
        assert running.num_workers == 3


def test_min_nodes_starts_without_a_late_node():
    with collector("dist-sync", [Count, lambda: time.sleep(1e6)], echo, frames=3, min_nodes=1) as running:
        assert values(next(running), "action") == [1, 2, 3] * 2
        assert running.stats()["nodes"][1]["state"] != "running"
        with pytest.raises(ValueError, match="sync=False"):
            running.add_nodes(1)


@pytest.mark.full
def test_a_long_wait_says_what_it_waits_for(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_FIRST_NOTICE", 0.3)
    collect("dist-sync", [Count, lambda: Count(delay=1)], frames=1)
    assert any("for a batch: node 1 (job" in line and line.endswith("is collecting") for line in caplog.messages)


@pytest.mark.full
def test_a_parallel_env_names_the_env_that_it_waits_for(monkeypatch, caplog):
    with contextlib.closing(dc.ParallelEnv(2, Count, [{}, {"delay": 1}])) as env:
        env.reset()
        monkeypatch.setattr(waiting, "_FIRST_NOTICE", 0.3)
        assert values(env.rollout(1), "next", "observation") == [2, 2]
    assert re.search(r"for env 1 of a ParallelEnv to finish its step at \S+fakes.py:\d+ in step", caplog.text)


@pytest.mark.full
def test_ctrl_c_ends_a_parallel_env_that_never_returns():
    with contextlib.closing(dc.ParallelEnv(2, Count, [{}, {"delay": 1e6}])) as env:
        td = env.reset().set("action", env.action_spec.zero())
        assert len(workers_alive()) == 2
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            env.step(td)
        assert not workers_alive()
        with pytest.raises(dc.WorkerError, match="was interrupted"):
            env.step(td)


@pytest.mark.full
def test_nodes_that_disagree_are_named():
    with pytest.raises(ValueError, match=r"for 'observation' worker . gives shape \[[14]\].* gives shape \[[14]\]"):
        collect("dist-sync", [Count, cartpole], frames=2)
    with pytest.raises(ValueError, match="need the same batch size"):
        collect("dist-sync", [Count, dc.SerialEnv(2, Count)], frames=2)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda td: td, "must write 'action'"),
        (lambda td: td["observation"], "returned a Tensor"),
        (lambda td: echo(td).set(f"k{td['observation'].item()}", td["action"]), "same keys on every step"),
        (lambda td: echo(td).set("x", torch.zeros(int(td["observation"]))), r"'x' with shape \[1\].*shape \[2\]"),
    ],
)
def test_a_policy_that_would_corrupt_the_batch_is_stopped(policy, message):
    with pytest.raises(dc.WorkerError, match=message):
        collect("in-process", Count, policy, frames=3)


class Bulky(Count):
    observation_space = Count.observation_space.__class__(0, np.inf, (1_000_000,), np.float32)

    def observe(self):
        return np.full(1_000_000, self.count, np.float32)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-async", "rpc-async"])
def test_a_loss_or_shutdown_in_the_middle_of_a_transfer(kind):
    """gloo cannot wake a wait for a message that is partly there."""
    policy, threads = Const(), threading.active_count()
    policy.register_buffer("ballast", torch.zeros(8_000_000))
    with collector(kind, [Bulky], lambda td: td.set("action", policy.weight), frames=6, max_restarts=99) as running:
        for delay in range(12):
            assert (next(running)["next", "observation"] == torch.tensor([2, 3, 4] * 2)[:, None]).all()
            [pid] = until(lambda: running_nodes(running))
            running.update_policy_weights_()
            next(running)
            time.sleep(delay / 300)
            os.kill(pid, signal.SIGKILL)
            until(lambda delay=delay: running.stats()["restarts"] > delay)
        next(running)
    assert threading.active_count() == threads


@pytest.mark.full
def test_a_link_that_stalls_while_heartbeats_go_on(caplog):
    def mute_the_first_time():
        if not Path("muted").exists():
            Path("muted").touch()
            GlooLink.send = lambda self, data: None
        return Count()

    [batch] = collect("dist-sync", [mute_the_first_time], frames=3, heartbeat_timeout=1)
    assert values(batch, "observation") == [1, 2, 3] and "its data link stalled" in caplog.text


@pytest.mark.full
def test_a_factory_may_hold_the_gil():
    def make():
        ctypes.PyDLL(None).sleep(2)
        return Count()

    assert values(collect("dist-sync", [make], frames=2, heartbeat_timeout=0.5, max_restarts=0)[0], "observation") == [
        1,
        2,
    ]


@pytest.mark.full
def test_refused_replacements_and_time_limits_do_not_spend_restarts(monkeypatch, caplog):
    start, refusals = LocalLauncher.start, iter([True])

    def flaky(*args, **kwargs):
        if next(refusals, False):
            raise dc.LaunchError("QOSMaxSubmitJobPerUserLimit")
        return start(*args, **kwargs)

    with collector("dist-sync", [Count], frames=3, max_restarts=0) as running:
        monkeypatch.setattr(LocalLauncher, "start", flaky)
        for count in (1, 2):
            os.kill(until(lambda: running_nodes(running))[0], signal.SIGUSR2)
            until(lambda count=count: running.stats()["restarts"] == count)
        assert values(next(running), "observation") == [1, 2, 3]
    assert caplog.text.count("cannot be replaced yet: QOSMax") == 1


def test_a_traceback_names_the_file_of_code_that_travelled_by_value():
    with pytest.raises(dc.WorkerError, match='test_faults.py", line .*\n.*1 / 0'):
        collect("dist-sync", [lambda: 1 / 0], frames=1)
