import contextlib
import os
import shlex
import subprocess
import time

import pytest

from distcollect import LaunchError
from distcollect.launch.base import State
from distcollect.launch.parameters import node_parameters
from distcollect.launch.submitit import SubmititLauncher
from tests.helpers import until
from tests.launch.fake_slurm import queue_line

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@pytest.fixture
def launcher(fake_slurm, tmp_path):
    """Makes launchers from job parameters, and closes them."""
    fake_slurm.numbers_jobs()
    with contextlib.ExitStack() as stack:
        yield lambda **given: stack.enter_context(
            contextlib.closing(SubmititLauncher(tmp_path, node_parameters(1, given)))
        )


def scripts(fake_slurm):
    return [script.read_text() for script in fake_slurm.scripts()]


def cancelled(fake_slurm):
    return {word for call in fake_slurm.calls("scancel") for word in call if not word.startswith("-")}


def lists_the_last_script_as(fake_slurm, id):
    calls = shlex.quote(str(fake_slurm.folder / "sbatch.calls"))
    listing = f'while read -r call; do last=$call; done <{calls}; echo "3|/another.sh"; echo "{id}|${{last##* }}"'
    fake_slurm.runs("squeue", listing)


def test_the_script_has_no_wckey_unless_asked_and_repeats_the_cpus_for_srun(fake_slurm, launcher):
    launcher(cpus_per_task=3).start(None, [0], 0)
    launcher(wckey="ours").start(None, [0], 0)
    plain, keyed = scripts(fake_slurm)
    assert "wckey" not in plain.replace(str(fake_slurm.folder.parent), "") and "#SBATCH --wckey=ours" in keyed
    assert " --cpus-per-task=3 --ntasks=1 " in plain


def run_the_script(fake_slurm, **variables):
    [script] = fake_slurm.scripts()
    return subprocess.check_output(["/bin/bash", script], env=os.environ | variables, text=True).strip()


@pytest.mark.parametrize(("srun_args", "exported"), [([], "ALL"), (["--export=HOME"], "HOME")])
def test_what_setup_sets_reaches_the_node_though_the_job_exports_nothing(fake_slurm, launcher, srun_args, exported):
    launcher(export="NONE", srun_args=srun_args).start(None, [0], 0)
    # srun takes the last --export, or else SLURM_EXPORT_ENV, in which sbatch has left its own.
    choose = "for word; do case $word in --export=*) SLURM_EXPORT_ENV=${word#*=};; esac; done"
    fake_slurm.runs("srun", f"{choose}; echo $SLURM_EXPORT_ENV")
    assert run_the_script(fake_slurm, SLURM_EXPORT_ENV="NONE") == exported


def test_sbatch_and_setup_get_a_token_but_srun_does_not(fake_slurm, launcher, monkeypatch):
    monkeypatch.setenv("SLURM_JWT", "token")
    fake_slurm.runs("sbatch", '[ "$SLURM_JWT" = token ] && echo 1')
    launcher(setup="echo setup $SLURM_JWT").start(None, [0], 0)
    fake_slurm.runs("srun", "echo srun ${SLURM_JWT-none}")
    assert run_the_script(fake_slurm).splitlines() == ["setup token", "srun none"]


@pytest.mark.parametrize(
    ("config", "ids", "firsts"),
    [
        ("MaxArraySize = 1001", ["1_0", "1_1", "1_2", "1_3", "1_4"], [10]),
        ("MaxArraySize = 0", ["1", "2", "3", "4", "5"], [10, 11, 12, 13, 14]),
        ("MaxArraySize = 2", ["1_0", "1_1", "2_0", "2_1", "3"], [10, 12, 14]),
        ("MaxArraySize = 99\nSchedulerParameters = a,max_array_tasks=3", ["1_0", "1_1", "1_2", "2_0", "2_1"], [10, 13]),
    ],
)
def test_arrays_are_no_larger_than_the_site_allows(fake_slurm, launcher, config, ids, firsts):
    fake_slurm.prints("scontrol", config)
    assert [job.id for job in launcher().start(None, range(10, 15), 0)] == ids
    assert [int(script.split()[-2]) for script in scripts(fake_slurm)] == firsts


def test_a_refusal_half_way_leaves_no_job(fake_slurm, launcher):
    fake_slurm.prints("scontrol", "MaxArraySize = 0")
    fake_slurm.runs("sbatch", "if [ -e once ]; then echo QOSMaxSubmitJobPerUserLimit >&2; exit 1; fi; : >once; echo 5")
    with pytest.raises(LaunchError, match="refused the job: QOSMaxSubmitJobPerUserLimit") as caught:
        launcher().start(None, [0, 1], 0)
    assert caught.value.stage == "job" and cancelled(fake_slurm) == {"5"}


@pytest.mark.parametrize(
    "output",
    [
        "42",
        "Your last job 17 used 3 hours.\n42\nThank you.",
        "Hours left:\n900\nSubmitted batch job 42",
        "Hours left:\n900\n42",
        "",
    ],
)
def test_the_id_is_found_whatever_sbatch_prints(fake_slurm, launcher, output):
    fake_slurm.prints("sbatch", output)
    lists_the_last_script_as(fake_slurm, 42)
    assert [job.id for job in launcher().start(None, [0], 0)] == ["42"]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_job_whose_sbatch_timed_out_is_adopted(fake_slurm, launcher, monkeypatch, hangs):
    if hangs:
        monkeypatch.setattr("distcollect.launch.submitit._SBATCH_TIMEOUT", 0.5)
        fake_slurm.runs("sbatch", "exec /bin/sleep 60")
    else:
        fake_slurm.fails("sbatch", TIMED_OUT)
    lists_the_last_script_as(fake_slurm, 42)
    nodes = launcher()
    assert [job.id for job in nodes.start(None, [0, 1], 0)] == ["42_0", "42_1"]
    nodes.close()
    assert cancelled(fake_slurm) == {"42"}


def test_a_job_that_is_accepted_after_we_gave_up_is_cancelled(fake_slurm, launcher):
    fake_slurm.fails("sbatch", TIMED_OUT)
    nodes = launcher()
    with pytest.raises(LaunchError, match="did not take the job.*Socket timed out"):
        nodes.start(None, [0], 0)
    lists_the_last_script_as(fake_slurm, 42)
    nodes.close()
    assert cancelled(fake_slurm) == {"42"}


def test_the_janitor_cancels_what_a_killed_process_had_submitted_or_was_submitting(fake_slurm, launcher):
    if (pid := os.fork()) == 0:
        try:
            nodes = launcher(clusters="there")
            nodes.start(None, [0], 0)
            fake_slurm.runs("sbatch", "kill -KILL $PPID")
            nodes.start(None, [1], 0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -9
    time.sleep(0.2)  # the second job is listed only later
    lists_the_last_script_as(fake_slurm, 42)
    until(lambda: cancelled(fake_slurm) == {"1", "42"})
    assert all(call[0] == "--clusters=there" for call in fake_slurm.calls("scancel"))


@pytest.mark.parametrize("source", ["parameter", "variable", "site"])
def test_every_command_names_the_jobs_cluster(fake_slurm, launcher, monkeypatch, source):
    monkeypatch.setenv("SLURM_CLUSTERS", {"parameter": "another", "variable": "there", "site": "all"}[source])
    fake_slurm.numbers_jobs(";there")
    fake_slurm.prints("squeue", f"CLUSTER: there\n{queue_line('1_0', 'RUNNING')}")
    nodes = launcher(clusters="there" if source == "parameter" else None)
    jobs = nodes.start(None, [0, 1], 0)
    assert nodes.poll(jobs)["1_0"].state is State.RUNNING
    nodes.stop(jobs[0])
    nodes.close()
    for program in ("squeue", "scancel") if source == "site" else ("scontrol", "sbatch", "squeue", "scancel"):
        assert {call[0] for call in fake_slurm.calls(program)} == {"--clusters=there"}


def test_another_submitit_fails_loudly(launcher, monkeypatch):
    monkeypatch.delattr("submitit.slurm.slurm._make_sbatch_string")
    with pytest.raises(ImportError, match="submitit>=1.5.4,<1.6"):
        launcher().start(None, [0], 0)
