"""What a collector does to the learner's process, and leaves behind it."""

import gc
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import distcollect as dc
from tests.fakes import Count
from tests.helpers import alive, collect, collector, python, sampled, started, until, values, workers_alive

LEARNER = """
import os, sys, time
import distcollect as dc
from tests.fakes import Count

options = dict(frames_per_batch=8, launcher="mp", num_workers_per_collector=2)
collectors = [
    dc.DistributedDataCollector([dc.ParallelEnv(2, Count)], **options),
    dc.RPCDataCollector([Count], **options),
    dc.MultiaSyncDataCollector([Count], frames_per_batch=8),
    dc.DistributedDataCollector([lambda: Count(delay=1e6)], **options),
]
for collector in collectors[:3]:
    for batch in collector:
        break
collectors[3].call_env("pid")
if sys.argv[1] == "kill" and os.fork() == 0:  # like a DataLoader's worker, it holds every socket open
    sys.stdin.read()
    os._exit(0)
print("ready", flush=True)
if sys.argv[1] == "exit":
    input()
else:
    next(collectors[3])
"""


@pytest.mark.full
@pytest.mark.parametrize("ending", ["kill", "interrupt", "exit"])
def test_however_the_learner_ends_nothing_remains(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started([sys.executable, "-c", LEARNER, ending], start_new_session=True, **pipes) as learner:
        assert learner.stdout.readline() == "ready\n"
        family = [child for child in psutil.Process(learner.pid).children(True) if os.getsid(child.pid) != learner.pid]
        assert len(family) == 15  # the fork server, 3 nodes, 7 workers and 4 envs
        # Intel's OpenMP has files of its own there, which it cannot remove when it is killed.
        mapped = {region.path for child in family for region in child.memory_maps()}
        shared = {path for path in mapped if path.startswith("/dev/shm/") and "__KMP" not in path}
        if ending == "exit":
            print(file=learner.stdin, flush=True)
        else:
            learner.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
        assert learner.wait(10) == {"kill": -9, "interrupt": -2, "exit": 0}[ending]
        until(lambda: not any(alive(child.pid) for child in family), 10)
    assert shared and not any(map(os.path.exists, shared))


@pytest.mark.full
def test_a_script_needs_no_main_guard_and_shutdown_ends_every_process(tmp_path):
    (tmp_path / "script.py").write_text("""
import psutil, distcollect as dc
print("once")
collector = dc.DistributedSyncDataCollector([lambda: dc.GymEnv("CartPole-v1")] * 2, frames_per_batch=10, launcher="mp")
print(list(next(collector).shape))
collector.shutdown()
collector.shutdown()
print(psutil.Process().children())
""")
    assert python("script.py").stdout == "once\n[2, 5]\n[]\n"


@pytest.mark.full
def test_shutdown_ends_a_stopped_fork_server_and_its_stopped_children(tmp_path):
    (tmp_path / "script.py").write_text("""
import faulthandler, psutil, distcollect as dc
from tests.fakes import Count
collector = dc.DistributedDataCollector([Count], frames_per_batch=2, launcher="mp")
next(collector)
family = psutil.Process().children(recursive=True)
for process in family:
    process.suspend()
faulthandler.dump_traceback_later(60, exit=True)
collector.shutdown()
print(len(family), [process for process in family if process.is_running()])
""")
    assert python("script.py").stdout == "2 []\n"


@pytest.mark.parametrize("kind", sampled(["multi-sync", "dist-async", "rpc-async"], quick=["dist-async"]))
def test_a_dropped_collector_frees_its_processes_threads_and_files(kind):
    def usage():
        gc.collect()
        return threading.active_count(), psutil.Process().num_threads(), psutil.Process().num_fds()

    collect(kind, Count, frames=2)
    before = usage()
    for _ in collector(kind, Count, frames=2):
        break
    assert not workers_alive()
    until(lambda: all(now <= earlier for now, earlier in zip(usage(), before, strict=True)), 5)


def test_envs_are_closed(tmp_path):
    class Tidy(Count):
        def close(self):
            (tmp_path / f"closed-{os.getpid()}").touch()

    collect("dist-sync", [dc.ParallelEnv(2, Tidy)], frames=4, num_workers_per_collector=2)
    assert len(list(tmp_path.glob("closed-*"))) == 4


@pytest.mark.full
def test_collectors_coexist_with_each_other_and_the_users_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with (
            collector("dist-sync", lambda: Count(2), frames=6) as first,
            collector("dist-async", lambda: Count(3), frames=6) as second,
            collector("rpc-async", lambda: Count(6), frames=6) as third,
        ):
            with pytest.raises(RuntimeError, match="shut the other RPCDataCollector down first"):
                collector("rpc-async", Count, frames=6)
            for _ in range(5):
                assert values(next(first), "observation") == [1, 2] * 6
                assert values(next(second), "observation") == [1, 2, 3] * 2
                assert values(next(third), "observation") == [1, 2, 3, 4, 5, 6]
                dist.all_reduce(total := torch.ones(1))
                assert total == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.full
def test_workers_stay_inside_the_affinity_and_size_their_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    allowed, threads = os.sched_getaffinity(0), torch.get_num_threads()
    with collector("dist-sync", [Count], frames=2) as running:
        assert running.call_env("threads") == [(len(allowed), allowed)]
    os.sched_setaffinity(0, {min(allowed)})
    try:
        for options, count in (({}, 1), ({"num_workers_per_collector": 2}, 2)):
            with collector("dist-sync", [Count], frames=2, **options) as running:
                assert running.call_env("threads") == [(1, {min(allowed)})] * count
    finally:
        os.sched_setaffinity(0, allowed)
    assert torch.get_num_threads() == threads


@pytest.mark.full
@pytest.mark.parametrize("kind", ["multi-sync", "dist-sync"])
@pytest.mark.parametrize("limit", [1, 9999])
def test_omp_num_threads_caps_a_workers_threads(kind, limit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(limit))
    allowed = os.sched_getaffinity(0)
    with collector(kind, [Count], frames=2) as running:
        assert running.call_env("threads") == [(min(limit, len(allowed)), allowed)]
