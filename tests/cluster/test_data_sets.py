"""Recordings on SLURM."""

from pathlib import Path

import pytest

import distcollect as dc
from tests.dataset_fakes import Fated, assert_recorded, give_fates, plainly_read, record, starts
from tests.helpers import ROOT, until
from tests.served_fakes import tasks

pytestmark = pytest.mark.full
# Each node fills its host, so an urgent job must displace one.
SCRIPT = """
from tests.dataset_fakes import *
from tests.served_fakes import tasks

job = {"cpus_per_task": 8, "slurm_partition": "main"}
record(Fated, tasks=tasks(30), launcher="submitit", slurm_kwargs=job)
print("recorded")
"""


def test_a_recording_survives_a_preempted_node_and_both_kinds_of_requeue(lab):
    def node_jobs():
        return lab.queue("--name=distcollect")

    def waits_at(*gates):
        until(lambda: all(Path(f"at-{gate}").exists() for gate in gates), 120)
        for gate in gates:
            Path(f"at-{gate}").unlink()

    def passes(*gates):
        for gate in gates:
            Path(f"open-{gate}").touch()

    give_fates(dict.fromkeys([4, 5, 12, 13, 20, 21], "waits"))
    Path("script.py").write_text(SCRIPT)
    log, submit = Path("record.log").absolute(), [ROOT / "launchers/record.sbatch", "script.py"]
    id = lab.run("sbatch", "--parsable", f"--output={log}", *submit).strip()

    waits_at(4, 5)
    host = lab.run("squeue", "-h", "-j", node_jobs()[0], "-o", "%N").strip()
    lab.run("sbatch", "-p", "urgent", "-w", host, "-c8", "--output=/dev/null", "--wrap=sleep 1")
    until(lambda: "was lost" in log.read_text(), 120)
    passes(4, 5)

    waits_at(12, 13)
    first_attempt = node_jobs()
    lab.run("scontrol", "requeue", id)
    until(lambda: not set(first_attempt) & set(node_jobs()), 30)
    assert plainly_read().keys() == set(range(12))
    passes(12, 13)

    waits_at(20, 21)
    second_attempt = node_jobs()
    lab.run("scancel", "--batch", "--signal=USR1", id)
    until(lambda: not set(second_attempt) & set(node_jobs()), 30)
    assert plainly_read().keys() == set(range(20))
    passes(20, 21)

    assert lab.finish(id, log).count("recorded") == 1
    assert_recorded(tasks(30))
    assert [starts().count(task) for task in range(6, 30)] == [1 + (task in (12, 13, 20, 21)) for task in range(6, 30)]
    until(lambda: not lab.queue(), 10)
    before = lab.newest_job()
    assert "recorded" in lab.batch(*submit) and lab.newest_job() == before + 1


@pytest.mark.in_job("-N2")
def test_steps_of_one_allocation_record_through_a_crash():
    give_fates({3: "dies once"})
    record(Fated, tasks=tasks(10), launcher="srun")
    assert_recorded(tasks(10))


@pytest.mark.on_login_host
def test_the_delayed_launcher_records():
    dc.submitit_delayed_launcher(2)(lambda: len(record(tasks=tasks(10), launcher="submitit_delayed")))()
    assert_recorded(tasks(10))
