import contextlib

import pytest

from distcollect import LaunchError
from distcollect.launch.parameters import node_parameters
from distcollect.launch.srun import SrunLauncher
from tests.helpers import until


@pytest.fixture(autouse=True)
def _allocation(fake_slurm, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b,c", "SLURMD_NODENAME": "a"}.items():
        monkeypatch.setenv(name, value)
    fake_slurm.prints("scontrol", "a\nb\nc")


@pytest.mark.parametrize(("avoid", "hosts"), [("", "bca"), ("bz", "cac"), ("cab", "ccc")])
def test_steps_keep_off_hosts_but_never_the_last(tmp_path, avoid, hosts):
    with contextlib.closing(SrunLauncher(tmp_path, node_parameters(1))) as launcher:
        jobs = launcher.start(None, [0, 1, 2], 0, avoid=list(avoid))
        assert "".join(status.host for status in launcher.poll(jobs).values()) == hosts


def test_the_ranks_of_a_run_take_the_hosts_in_turn_and_their_own_last(tmp_path):
    hosts = []
    for rank in range(3):
        with contextlib.closing(SrunLauncher(tmp_path, node_parameters(1))) as launcher:
            launcher.share_hosts(rank=rank, learner_hosts=["a", "a", "b"])
            hosts += [status.host for status in launcher.poll(launcher.start(None, [0], 0)).values()]
    assert hosts == ["c", "b", "a"] and launcher.neighbours(2) == 2


def test_a_step_gets_no_token_and_nothing_that_would_narrow_it(fake_slurm, tmp_path, monkeypatch):
    names = "SLURM_JWT SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_EXACT SLURM_EXPORT_ENV"
    for name in [*names.split(), "SLURM_CONF"]:
        monkeypatch.setenv(name, "1")
    fake_slurm.runs("srun", "/usr/bin/env")
    with contextlib.closing(SrunLauncher(tmp_path, node_parameters(1))) as launcher:
        [job] = launcher.start(None, [0], 0)
        until(lambda: launcher.poll([job])[job.id].reason)
    assert [line for line in job.log.read_text().splitlines() if line.startswith(("SLURM_", "SRUN_"))] == [
        "SLURM_CONF=1"
    ]
    [call] = fake_slurm.calls("srun")
    assert "--overlap" in call and not any(word.startswith(("--exact", "--cpus-per", "--gres")) for word in call)


def test_an_allocation_on_another_cluster_is_refused(fake_slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "there")
    fake_slurm.prints("scontrol", "ClusterName = here")
    with pytest.raises(LaunchError, match="another cluster, there"):
        SrunLauncher(tmp_path, node_parameters(1))


def test_steps_go_to_every_component_of_a_heterogeneous_job(fake_slurm, tmp_path, monkeypatch):
    for number, hosts in enumerate(["a", "b,c"]):
        monkeypatch.setenv(f"SLURM_JOB_ID_HET_GROUP_{number}", str(7 + number))
        monkeypatch.setenv(f"SLURM_JOB_NODELIST_HET_GROUP_{number}", hosts)
    fake_slurm.runs("scontrol", 'IFS=,; for host in $3; do echo "$host"; done')
    with contextlib.closing(SrunLauncher(tmp_path, node_parameters(1))) as launcher:
        for node in range(3):
            launcher.start(None, [node], 0)
            until(lambda node=node: len(fake_slurm.calls("srun")) > node)
    assert [" ".join(call[:3]) for call in fake_slurm.calls("srun")] == [
        f"--jobid=7 --het-group={group} --nodelist={host}" for group, host in ("1b", "1c", "0a")
    ]
