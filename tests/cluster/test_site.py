"""What a site's SLURM does to a job. These jobs run a shell command, and so cost next to nothing."""

import contextlib
import re
import time
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.cli import site
from distcollect.launch import slurm, squeue
from distcollect.launch.base import State, make_run_dir
from distcollect.launch.parameters import main_parameters, node_parameters
from distcollect.launch.submitit import SubmititLauncher, Submitter
from distcollect.launch.watcher import JobWatcher
from tests.cluster.lab import NODES, run
from tests.helpers import until

pytestmark = [pytest.mark.full, pytest.mark.on_login_host]


@contextlib.contextmanager
def submitted(given, shell="sleep 300", *, main=False, **options):
    settings = main_parameters(given) if main else node_parameters(1, given)
    with contextlib.closing(Submitter(make_run_dir("logs"), settings)) as submitter:
        yield submitter.submit(["sh", "-c", shell], **options)


def status(job):
    return squeue.statuses([job])[job.id]


def reaches(job, state):
    return until(lambda: (found := status(job)).state is state and found)


def output(job):
    assert reaches(job, State.ENDED).reason == "COMPLETED", job.log_tail(20)
    return job.log.read_text().split()


def field(job, column):
    return run("squeue", "-h", "-t", "all", "-j", job.id, "-o", column)


def test_a_job_runs_the_tasks_that_were_asked_for():
    """SLURM allots whole cores, or on "whole" whole hosts, and a bare srun would start a task for each CPU."""
    shell = "echo $SLURM_STEP_NUM_TASKS/$SLURM_CPUS_PER_TASK"
    extra = "slurm_additional_parameters"
    for given, main, expected in [
        ({}, False, "1/1"),
        ({"partition": "whole", "cpus_per_task": 3}, False, "1/3"),
        ({"exclusive": True, "hint": "nomultithread"}, False, "1/1"),
        ({extra: {"ntasks": 4}}, False, "1/1"),
        ({extra: {"ntasks-per-core": 2}}, False, "1/1"),
        ({"partition": "whole"}, True, "1/"),
        ({"cpus_per_task": 1}, True, "1/1"),
        ({"nodes": 2, "partition": "whole", "cpus_per_task": 1}, True, "2/1"),
        ({extra: {"ntasks": 3}, "cpus_per_task": 2}, True, "3/2"),
    ]:
        with submitted(given, shell, main=main) as [job]:
            assert output(job) == [expected], given


def test_of_sbatchs_variables_only_the_account_counts(monkeypatch):
    for name, value in {"ACCOUNT": "proja", "PARTITION": "urgent", "QOS": "two"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    for given, expected in [({}, "proja main normal"), ({"slurm_account": "projb"}, "projb main normal")]:
        with submitted({**given, "hold": True}) as [job]:
            assert field(job, "%a %P %q") == expected


def test_text_stays_text():
    for text in ["a b", "it's", '"a" #b', "$(touch x) `touch x` $HOME", "a\\b\\\\c\\", "\\'; é --hold", "#"]:
        with submitted({"comment": text, "name": text, "hold": True}) as [job]:
            assert field(job, "%k|%j") == f"{text}|{text}"
    assert not Path("x").exists()


def test_a_job_is_followed_on_a_named_cluster():
    with submitted({"clusters": "lab"}) as [job]:
        running = reaches(job, State.RUNNING)
        assert job.cluster == "lab" and running.host in NODES and 3500 < running.seconds_left <= 3600
        assert slurm.config("lab")["ClusterName"] == "lab" and slurm.node_address(NODES[2], "lab") == "192.168.77.13"
    assert reaches(job, State.ENDED).reason == "CANCELLED"


def test_a_job_that_can_never_start_is_known_by_its_reason():
    for given, reason in [
        ({"qos": "big"}, "QOSMinCpuNotSatisfied"),
        ({"qos": "small", "cpus_per_task": 4}, "QOSMaxCpuPerNode"),
        ({"account": "broke"}, "AssocGrpCPUMinutesLimit"),
        ({"partition": "short"}, "PartitionTimeLimit"),
        ({"partition": "long,short", "time": 6000}, "PartitionTimeLimit"),
    ]:
        with submitted(given) as [job]:
            assert reaches(job, State.IMPOSSIBLE).reason == reason


def test_a_job_that_only_one_of_its_partitions_can_run_waits_for_that():
    with contextlib.ExitStack() as stack:
        with submitted({"partition": "long", "exclusive": True}) as [blocker]:
            reaches(blocker, State.RUNNING)
            [job] = stack.enter_context(submitted({"partition": "long,short"}, "echo $SLURM_JOB_PARTITION"))
            seen = [status(job) for _ in range(40) if not time.sleep(0.1)]
            assert {each.state for each in seen} == {State.PENDING}
        assert output(job) == ["long"]


def test_a_limit_on_running_jobs_is_reported_with_remedies(caplog):
    with submitted({"qos": "two"}, count=3) as jobs:
        watcher, began = JobWatcher(poll=squeue.statuses, interval=0.5), time.monotonic()
        until(lambda: watcher.look({job: f"node {i}" for i, job in enumerate(jobs)}) and time.monotonic() > began + 4)
    assert re.search(r"\(QOSMaxJobsPerUserLimit\): node \d\. .*min_nodes.*launcher='srun'", caplog.text)


def test_hosts_are_avoided_as_long_as_one_is_left():
    first, second, third = NODES
    for given, avoid, excluded in [
        ({}, [first, "login", third], {first, third}),
        ({}, [second, first, third], {first, third}),
        ({"exclude": third}, [first, second], {second, third}),
        ({"partition": "short", "time": 5}, [first], set()),
        ({"nodelist": second}, [second, third], {third}),
    ]:
        with submitted(given, avoid=avoid) as [job]:
            assert set(run("scontrol", "show", "hostnames", field(job, "%x") or ",").split()) == excluded, given
            assert reaches(job, State.RUNNING).host not in excluded


def test_a_job_is_found_although_sbatch_says_that_it_timed_out():
    wrapper = Path("wrapper/sbatch").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text('#!/bin/sh\n/usr/bin/sbatch "$@" >/dev/null\necho "Socket timed out on send/recv" >&2\nexit 1\n')
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(wrapper.parent), prepend=":")
        with submitted({}, count=2) as jobs:
            assert all(reaches(job, State.RUNNING) for job in jobs)
    assert [reaches(job, State.ENDED).reason for job in jobs] == ["CANCELLED"] * 2


def test_a_job_requeues_itself_alone():
    """The last task of an array has the array's id, yet only that task is requeued."""
    with submitted({}, count=2) as jobs, pytest.MonkeyPatch.context() as patch:
        assert all(reaches(job, State.RUNNING) for job in jobs)
        array = jobs[1].id.partition("_")[0]
        for name, value in {
            "JOB_ID": array,
            "ARRAY_JOB_ID": array,
            "ARRAY_TASK_ID": "1",
            "CLUSTER_NAME": "lab",
        }.items():
            patch.setenv(f"SLURM_{name}", value)
        assert 3500 < slurm.own_seconds_left() <= 3600 and slurm.requeue_own_job()
        assert [status(job).state for job in jobs] == [State.RUNNING, State.PENDING]


def test_the_addresses_of_hosts(monkeypatch):
    assert slurm.node_address(NODES[1]) == "node-2.interconnect.slurm-lab.test"
    monkeypatch.setenv("SINFO_PARTITION", "other")
    assert slurm.node_address(NODES[2]) == "192.168.77.13" and slurm.node_address("login") is None
    assert slurm.own_addresses()[0] == "192.168.77.10"


@pytest.mark.on_login_host(
    "MaxArraySize=0",
    "AccountingStorageEnforce=associations,limits,qos,wckeys",
    "TrackWCKey=yes",
    "SelectTypeParameters=CR_Core_Memory",
    "WaitTime=1",
)
def test_a_strict_site():
    """No job arrays, wckeys enforced, memory counted, and the tasks of a step killed a second after its first ends."""
    run("sacctmgr", "-i", "add", "user", "root", "wckey=ours")
    run("sacctmgr", "-i", "modify", "user", "root", "set", "defaultwckey=ours")
    settings = node_parameters(1, {"hold": True, "mem_gb": 1})
    with contextlib.closing(SubmititLauncher(make_run_dir("logs"), settings)) as launcher:
        assert [field(job, "%K %w") for job in launcher.start(None, [0, 1, 2], 0)] == ["N/A *ours"] * 3
    with pytest.raises(dc.LaunchError, match="(?i)wckey"), submitted({"wckey": "submitit"}):
        pass
    shell = "[ $SLURM_PROCID = 0 ] && sleep 3 && echo finished; true"
    with submitted({"tasks_per_node": 2, "mem": "1G"}, shell, main=True) as [job]:
        reaches(job, State.RUNNING)
        assert (
            str(site.allotment(job.id, None)) == "account root, partition main, QOS normal, 2 CPUs, 1024 MB of memory"
        )
        assert output(job) == ["finished"]
    with submitted({"account": "broke", "time": 1, "hold": True}) as [job]:
        notes = site.limit_notes(site.allotment(job.id, None), {}, slurm.config())
        assert [note.effect for note in notes] == ["account broke has GrpTRESMins cpu=1"]
