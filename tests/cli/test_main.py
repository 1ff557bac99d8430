import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import distcollect as dc
from distcollect import cli
from distcollect.cli.run import fitting_batch_size
from distcollect.util.errors import summary
from tests.helpers import collect, streams
from tests.launch.fake_slurm import FakeSlurm


def run(capsys, line):
    try:
        code = cli.main(line.split())
    except SystemExit as ending:
        code = ending.code
    return code, *capsys.readouterr()


def test_run_saves_whole_batches_and_never_overwrites(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    line = "run CartPole-v1 --nodes 2 --workers 2 --launcher mp --total_frames 1e3 --out=~/data"
    code, out, err = run(capsys, line)
    assert code == 0 and "100%" in err
    assert re.fullmatch(r"node +host.*frames/s\n0 .* 500 +\d+\n1 .* 500 +\d+\nall +0 +1000 +\d+\n", out)
    folders = sorted(Path("data").iterdir())
    assert [folder.name for folder in folders] == [f"batch-00000{i}" for i in range(4)]
    batches = [TensorDict.load_memmap(folder).to_tensordict() for folder in folders]
    for stream in streams(batches):
        goes_on = ~stream["next", "done"][:-1, 0]
        assert torch.equal(stream["next", "observation"][:-1][goes_on], stream["observation"][1:][goes_on])
    code, _, err = run(capsys, line)
    assert code == 1 and "never overwritten" in err
    assert (TensorDict.load_memmap(folders[0]) == batches[0]).all()


@pytest.mark.parametrize(
    ("total", "workers", "size"), [(8000, 2, 400), (1000, 2, 500), (7, 2, 7), (1, 8, 1), (1009, 1, 1009)]
)
def test_the_default_batch_size_fits_the_total(total, workers, size):
    assert fitting_batch_size(total, workers) == size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("run CartPol-v1", "Did you mean: `CartPole`"),
        ("run Pong-v5", "did you mean ALE/Pong-v5"),
        ("run CartPole-v1 --slurm acount=a", "Did you mean 'account'.* partition, "),
        ("doctor --slurm time", "needs a value"),
        ("run CartPole-v1 --launcher submitit_delayed", "submitit.*srun.*mp"),
        ("run CartPole-v1 --nodes 0", "'0' is not a whole number"),
        ("run CartPole-v1 --total-frames 8,000", "such as 8000"),
        ("run CartPole-v1 --launcher srun", "needs an allocation"),
        ("run CartPole-v1 --out /proc/nowhere", "/proc/nowhere"),
        ("run no_such_module:Env-v0 --launcher mp", r"node . .*No module named 'no_such_module'.*\nLog: "),
    ],
)
def test_errors_take_one_or_two_lines(capsys, line, message):
    code, out, err = run(capsys, line)
    assert code and not out and re.search(message, err) and err.count("\n") <= 2


def test_version_and_help(capsys):
    assert run(capsys, "--version") == (0, f"distcollect {dc.__version__}\n", "")
    assert all(word in run(capsys, "--help")[1] for word in ("run", "doctor"))


def test_doctor_without_slurm(capsys):
    code, out, _ = run(capsys, "doctor")
    assert code == 1 and out.startswith("FAIL  SLURM commands: sbatch") and "remedy:" in out


@pytest.mark.parametrize("command", ["run CartPole-v1", "doctor"])
def test_job_parameters_reach_sbatch(capsys, command, tmp_path, monkeypatch):
    slurm = FakeSlurm(tmp_path / "bin")
    slurm.fails("sbatch", "not today")
    monkeypatch.setenv("PATH", str(slurm.folder))
    code, out, err = run(
        capsys, f"{command} --partition a --slurm slurm_partition=b --slurm=comment=c_d --slurm time=9"
    )
    assert code == 1 and "SLURM refused the job: not today" in out + err
    assert command != "doctor" or "FAIL  job" in out
    lines = slurm.scripts()[0].read_text().splitlines()
    assert {"#SBATCH --partition=b", "#SBATCH --comment=c_d", "#SBATCH --time=9"} <= set(lines)


def test_a_nested_error_is_summarised():
    with pytest.raises(dc.WorkerError) as caught:
        collect("dist-sync", [lambda: 1 / 0], frames=2, num_workers_per_collector=2)
    assert re.fullmatch(r"node 0 .* worker . .*: ZeroDivisionError: division by zero\nLog: \S+", summary(caught.value))
