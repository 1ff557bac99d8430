import itertools
import types

import pytest

from distcollect.launch import watcher
from distcollect.launch.base import Job, State, Status


def watch(monkeypatch, reasons, *, seconds, unhurried_for=0, **options):
    """Watch a pending job ten times a second on a made-up clock. Returns the times at which SLURM was asked."""
    clock, asked, reasons = types.SimpleNamespace(now=0.0), [], itertools.cycle(reasons)
    monkeypatch.setattr(watcher, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def poll(jobs):
        asked.append(clock.now)
        return {"7": Status(State.PENDING, reason=next(reasons))}

    job, jobs = Job("7", None), watcher.JobWatcher(poll=poll, interval=1, **options)
    for tick in range(10 * seconds):
        clock.now = tick / 10
        jobs.look({job: "node 0"}, unhurried=[job] if clock.now < unhurried_for else [])
    return asked


def test_a_long_wait_is_polled_ever_less_often(monkeypatch, caplog):
    asked = watch(monkeypatch, [""], seconds=900)
    gaps = [round(later - earlier) for earlier, later in itertools.pairwise(asked)]
    assert gaps == sorted(gaps) and (gaps[0], gaps[-1]) == (1, 30) and not caplog.text


def test_alternating_reasons_are_told_once_each(monkeypatch, caplog):
    watch(monkeypatch, ["PartitionTimeLimit", "Licenses"], seconds=60)
    assert caplog.messages == [
        f"waiting in SLURM's queue ({name}): node 0" for name in ("PartitionTimeLimit", "Licenses")
    ]


@pytest.mark.parametrize(
    "reason", ["QOSMaxJobsPerUserLimit", "AssocMaxJobsLimit", "AssocGrpCpuLimit", "MaxJobsPerAccount", "Resources"]
)
def test_a_wait_for_other_jobs_names_the_limit_and_the_remedies(monkeypatch, caplog, reason):
    watch(monkeypatch, [reason], seconds=60)
    watch(monkeypatch, [reason], seconds=60, advise=False)
    advised, plain = caplog.messages
    assert all(word in advised for word in (reason, "min_nodes", "launcher='srun'")) and "min_nodes" not in plain


def test_a_successors_wait_is_told_only_once_somebody_waits_for_it(monkeypatch, caplog):
    watch(monkeypatch, ["Licenses"], seconds=60, unhurried_for=60)
    assert not caplog.messages
    watch(monkeypatch, ["Licenses"], seconds=60, unhurried_for=30)
    assert caplog.messages == ["waiting in SLURM's queue (Licenses): node 0"]
