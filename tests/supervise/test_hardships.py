"""Situations in which a run must neither hang nor end without need, with real processes."""

import asyncio
import contextlib
import ctypes
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from gymnasium import spaces

import distcollect as dc
from distcollect.supervise import fleet
from distcollect.transport import listener
from tests.fakes import Anything, Const, Count, Stamped
from tests.helpers import alive, collect, collector, python, sampled, until, values, workers_alive
from tests.oracle import Ledger


def node_pid(running, node=0):
    return until(lambda: (row := running.stats()["nodes"][node])["state"] == "running" and row["pid"])


def is_first(name):
    """True for the one process that gets here first."""
    with contextlib.suppress(FileExistsError):
        Path(name).touch(exist_ok=False)
        return True
    return False


def pause_this_process(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # it holds the GIL


class DiesInSecondFragment(Stamped):
    def step(self, action):
        if self.steps == 3:
            os._exit(1)
        return super().step(action)


@pytest.mark.full
@pytest.mark.timeout(60)
@pytest.mark.parametrize(("nodes", "workers"), [(2, 1), (1, 2)])
def test_fragments_that_are_dropped_do_not_clear_the_count_of_restarts(nodes, workers):
    def one_at_a_time():
        if not (is_first("first") or is_first("second")):
            until(lambda: is_first("turn"))
            time.sleep(0.2)
            threading.Timer(0, Path("turn").unlink).start()
        return DiesInSecondFragment()

    options = {"num_workers_per_collector": workers, "max_restarts": 2}
    with collector("dist-sync", [one_at_a_time] * nodes, frames=3 * workers, **options) as running:
        next(running)
        with pytest.raises(dc.WorkerError, match="max_restarts=2 is spent"):
            next(running)
    assert running.stats()["restarts"] <= 4


@pytest.mark.full
def test_a_node_leaves_at_its_time_limit_after_a_worker_died_during_a_push(caplog):
    policy = Const()
    policy.register_buffer("ballast", torch.zeros(20_000_000))
    with collector("dist-sync", [Count], policy, frames=6, num_workers_per_collector=2) as running:
        next(running)
        victim, node = running.call_env("pid")[0], node_pid(running)
        running.update_policy_weights_()
        with contextlib.suppress(TimeoutError):
            running.next(timeout=0)  # its credit is behind the weights
        os.kill(victim, signal.SIGKILL)
        assert values(next(running), "observation") == [1, 2, 3] * 2
        os.kill(node, signal.SIGUSR2)
        until(lambda: "time limit" in caplog.text and not alive(node), 20)
        assert values(next(running), "observation") == [1, 2, 3] * 2


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["distcollect-listener", "distcollect-fleet", "distcollect-peer", "distcollect-io"])
def test_a_thread_that_cannot_start_is_an_error_that_names_the_limit(name, monkeypatch):
    start = threading.Thread.start

    def refuse(self):
        if self.name == name:
            raise RuntimeError("can't start new thread")
        start(self)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(dc.LaunchError, match="cannot start a thread .* `ulimit -u`"):
        collect("dist-sync", [Count], frames=1)
    assert not workers_alive()


@pytest.mark.full
def test_the_soft_limit_on_open_files_is_raised_and_the_hard_one_is_named(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    tight = psutil.Process().num_fds() + 12
    resource.setrlimit(resource.RLIMIT_NOFILE, (tight, before[1]))
    try:
        [batch] = collect("dist-sync", [Count] * 4, frames=3)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert values(batch, "observation") == [1, 2, 3] * 4
    monkeypatch.setattr(resource, "getrlimit", lambda _: (tight, tight))
    with pytest.raises(dc.LaunchError, match=f"4 nodes need .* hard limit is {tight}: raise `ulimit -n`"):
        collector("dist-sync", [Count] * 4, frames=3)
    assert not workers_alive()


@pytest.mark.parametrize("kind", sampled(["dist-async", "rpc-async", "multi-async"], quick=["dist-async"]))
def test_no_kind_of_node_takes_more_descriptors_than_are_reserved(kind):
    with collector(kind, [Count], frames=1) as running:
        next(running)
        before = psutil.Process().num_fds()
        running.add_nodes(2)
        seen = set()
        while len(seen) < 3:
            seen.update(values(next(running), "collector", "worker_id"))
        assert psutil.Process().num_fds() - before <= 2 * fleet._DESCRIPTORS_PER_NODE


@pytest.mark.full
def test_a_learner_that_is_paused_just_after_the_constructor_costs_no_restart():
    with collector("dist-sync", Count, frames=3, startup_timeout=3, heartbeat_timeout=1, max_restarts=0) as running:
        pause_this_process(3.5)
        assert values(next(running), "observation") == [1, 2, 3] * 2


@pytest.mark.full
def test_a_node_waits_for_a_listener_that_is_paused(monkeypatch):
    monkeypatch.setattr(listener, "_PATIENCE", 0.05)
    serve, admitted = listener.Listener._serve, []

    def serve_late(self):
        time.sleep(1.5)
        monkeypatch.setattr(listener, "_PATIENCE", 10)
        serve(self)

    monkeypatch.setattr(listener.Listener, "_serve", serve_late)
    with contextlib.closing(
        listener.Listener("127.0.0.1", 0, lambda *claim: admitted.append(claim), is_sealed=True)
    ) as server:
        listener.connect(listener.Credentials(["127.0.0.1"], server.port, server.secret, True), 4, 2).close()
        [(stream, claim)] = until(lambda: admitted)
        stream.close()
    assert (claim.node, claim.incarnation) == (4, 2)


class Verbose(Count):
    observation_space = spaces.Dict(text=Anything(), image=spaces.Box(0, 9, (1_000_000,)))

    def observe(self):
        return {"text": str(self.count) * 4_000_000, "image": torch.full((1_000_000,), float(self.count)).numpy()}


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["dist-async", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("rpc-async", "multi-async"))]
)
def test_a_learner_that_is_paused_amid_large_fragments_costs_no_restart(kind):
    with collector(kind, [lambda: Verbose(delay=0.05)], frames=3, heartbeat_timeout=1, max_restarts=0) as running:
        next(running)
        pause_this_process(12)  # the socket's buffers are full for longer than the node's patience of 5 s
        for _ in range(3):
            batch = next(running)
            assert [text[0] for text in batch["text"]] == ["1", "2", "3"] and batch["image"][:, -1].tolist() == [
                1,
                2,
                3,
            ]


@pytest.mark.full
def test_a_replacements_worker_that_dies_before_it_connects_is_another_loss(monkeypatch):
    # A node runs `Fleet` as the learner does, with workers that start as these do.
    start = fleet.Fleet._start

    def start_and_kill(self, members, *, incarnation, avoid):
        with self._lock:  # nobody is let in meanwhile
            [job] = start(self, members, incarnation=incarnation, avoid=avoid)
            if incarnation in (0, 2):
                self._launcher._processes[job.id].kill()
        return [job]

    monkeypatch.setattr(fleet.Fleet, "_start", start_and_kill)
    with collector("multi-sync", [Count], frames=3) as running:
        assert values(next(running), "observation") == [1, 2, 3]
        os.kill(node_pid(running), signal.SIGKILL)
        until(lambda: running.stats()["restarts"] == 3)
        assert values(next(running), "observation") == [1, 2, 3]


@pytest.mark.full
def test_a_run_goes_on_while_its_log_folder_is_unusable(caplog):
    ledger = Ledger()
    with collector("dist-sync", Stamped, frames=5, log_dir="logs") as running:
        ledger.add(next(running))
        shutil.rmtree("logs")
        Path("logs").touch()  # now the folder cannot be made again either
        os.kill(node_pid(running), signal.SIGKILL)
        until(lambda: f"node 0 cannot be replaced yet: cannot write in {running.run_dir}" in caplog.text)
        ledger.add(batch := next(running))
        assert set(values(batch, "collector", "worker_id")) == {1}
        Path("logs").unlink()
        while 0 not in values(batch := next(running), "collector", "worker_id"):
            ledger.add(batch)
        assert (running.run_dir / "node-0.log").exists() and running.run_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.full
def test_a_frozen_node_whose_fork_server_was_killed_ends_at_shutdown():
    Path("script.py").write_text("""
import psutil, distcollect as dc
from tests.fakes import Count
from tests.helpers import alive, until
collector = dc.DistributedDataCollector([Count], frames_per_batch=2, launcher="mp", num_workers_per_collector=2)
next(collector)
server, *family = psutil.Process().children(recursive=True)
server.kill()
psutil.Process(collector.stats()["nodes"][0]["pid"]).suspend()
collector.shutdown()
try:
    until(lambda: not any(alive(process.pid) for process in family), 10)
finally:
    for process in family:
        if alive(process.pid):
            process.kill()
print(len(family))
""")
    assert python("script.py").stdout == "3\n"


@pytest.mark.full
@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, SystemExit])
def test_any_exception_of_an_env_comes_with_its_traceback(error):
    class Raises(Count):
        def step(self, action):
            raise error("from the env")

    with pytest.raises(dc.WorkerError, match=f"(?s)in step.*{error.__name__}: from the env") as caught:
        collect("dist-sync", [Raises], frames=1)
    assert "from the env" in caught.value.log.read_text()


@pytest.mark.parametrize(("kind", "workers"), [("dist-sync", 2), ("multi-sync", 1), ("in-process", 1)])
def test_a_worker_error_has_fields(kind, workers):
    options = {"num_workers_per_collector": workers} if workers > 1 else {}
    factories = [lambda: 1 / 0] if kind == "in-process" else [Count, lambda: 1 / 0]
    with pytest.raises(dc.WorkerError) as caught:
        collect(kind, factories, frames=2, **options)
    error, node = caught.value, len(factories) - 1
    assert (error.node, error.worker // workers, error.stage) == (node, node, "user code")
    assert error.message.endswith("failed: ZeroDivisionError: division by zero") and "\n" not in error.message
    assert error.remote_traceback.startswith("Traceback") and error.remote_traceback.endswith("division by zero\n")
    assert error.log.name == "node-1.log" if kind == "dist-sync" else error.log is None


class Flaky(Stamped):
    def step(self, action):
        if self.steps == 12:
            raise ConnectionResetError("the simulator went away")
        return super().step(action)


@pytest.mark.parametrize(
    ("kind", "factory", "options"),
    [
        ("dist-sync", Flaky, {}),
        pytest.param("dist-async", Flaky, {"launcher": "submitit"}, marks=pytest.mark.full),
        pytest.param("rpc-async", dc.SerialEnv(2, Flaky), {}, marks=pytest.mark.full),
        pytest.param("multi-async", dc.ParallelEnv(2, Flaky), {}, marks=pytest.mark.full),
    ],
    ids=["single", "own process", "serial", "parallel"],
)
def test_on_env_error_restart_drops_the_failed_fragment_and_goes_on(kind, factory, options, caplog):
    ledger, rows = Ledger(), getattr(factory, "num_workers", 1)
    with collector(
        kind, [factory], frames=5 * rows, batches=6, on_env_error="restart", max_restarts=1, **options
    ) as run:
        jobs = set()
        for batch in run:
            ledger.add(batch)
            jobs.add(run.stats()["nodes"][0]["job_id"])
    assert sorted(step for _, step in ledger.stamps) == sorted([*range(10)] * 3 * rows)
    assert run.stats()["restarts"] == 2 and (not options or len(jobs) == 1)
    losses = [message for message in caplog.messages if "was lost" in message]
    assert len(losses) == 2 and all("in step" in each and "the simulator went away" in each for each in losses)


@pytest.mark.full
@pytest.mark.parametrize(
    ("factory", "policy", "restarts"), [(lambda: 1 / 0, None, 0), (Count, lambda td: 1 / 0, 0), (Flaky, None, 1)]
)
def test_on_env_error_restart_still_raises_for_a_factory_a_policy_and_spent_restarts(factory, policy, restarts):
    with pytest.raises(dc.WorkerError) as caught:
        next(running := collector("dist-sync", [factory], policy, frames=20, on_env_error="restart", max_restarts=1))
    assert running.stats()["restarts"] == restarts
    assert ("the simulator went away" if restarts else "ZeroDivisionError") in caught.value.remote_traceback


def test_a_huge_lag_keeps_the_work_in_flight_bounded():
    with collector("dist-sync", [lambda: Stamped(delay=0)], frames=1, max_policy_lag=10**9) as running:
        next(running)
        assert running.call_env("steps") == [65]


def test_forward_logs_prefixes_limits_and_disarms_what_nodes_print(capsys):
    def noisy():
        print("\n".join(map(str, range(1000))))
        os.write(2, b"\x1b[2Jfrom C \xff\n")
        print("no line break", end="")
        return Count()

    collect("dist-sync", [Count, noisy], frames=1)
    assert not capsys.readouterr().err
    collect("dist-sync", [Count, noisy], frames=1, forward_logs=True)
    lines = capsys.readouterr().err.splitlines()
    assert "some lines are only in" in lines[0] and len(lines) < 110
    assert lines[-3:] == ["[node 1] 999", "[node 1] \\x1b[2Jfrom C \ufffd", "[node 1] no line break"]


def test_run_name_names_a_folder_of_its_own():
    runs = [collector("dist-sync", [Count], frames=1, run_name="../ppo lr=3e-4 100%") for _ in range(2)]
    for running in runs:
        running.shutdown()
    assert runs[0].run_dir != runs[1].run_dir and runs[0].run_dir.parent == Path("distcollect-logs").absolute()
    assert runs[0].run_dir.name.startswith("_ppo_lr=3e-4_100_-")
