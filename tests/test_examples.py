import ast
import functools
import os
import re
import resource
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import distcollect as dc
from tests.helpers import ROOT, SYSTEM_PATH, python
from tests.launch.fake_slurm import FakeSlurm


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("multi_nodes/sync.py", "--num_nodes 2 --slurm account=a"),
        pytest.param("single_machine/sync.py", "", marks=pytest.mark.full),
        pytest.param(
            "single_machine/sync.py",
            "--gym_backend gym --num_workers 2 --worker_parallelism env",
            marks=pytest.mark.full,
        ),
        pytest.param(
            "single_machine/generic.py", "--num_workers 2 --worker_parallelism env --sync", marks=pytest.mark.full
        ),
        pytest.param("single_machine/rpc.py", "--num_workers 2 --env CartPole-v1", marks=pytest.mark.full),
    ],
)
def test_examples_without_slurm(script, flags):
    result = python(ROOT / "examples" / script, *flags.split(), "--total-frames", "1.6e3")
    assert re.fullmatch(r"collected 1600 frames at [1-9]\d* frames per second\n", result.stdout)
    assert "100%" in result.stderr and result.stderr.count("SLURM was not found") == script.startswith("multi")
    output = result.stderr + "".join(log.read_text() for log in Path().glob("distcollect-logs/*/*.log"))
    assert ("Gym has been unmaintained" in output) == ("--gym_backend gym" in flags)


def test_examples_import_only_public_names():
    for script in ROOT.glob("examples/**/*.py"):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("distcollect"):
                assert node.module == "distcollect" and {alias.name for alias in node.names} <= set(dc.__all__), script


@pytest.mark.parametrize(
    "script",
    ["off_policy.py", "torchrun_ddp.py", "train_grpo.py", "train_ppo.py"]
    + [f"multi_nodes/{name}.py" for name in ("sync", "generic", "rpc", "delayed_dist", "delayed_rpc")],
)
def test_job_parameters_reach_sbatch(script, tmp_path, monkeypatch, request):
    """The example runs in this process, as far as an sbatch that refuses it."""
    if script == "torchrun_ddp.py":
        monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend: None)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
        monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", lambda net: net)
    slurm, path = FakeSlurm(tmp_path / "bin"), ROOT / "examples" / script
    slurm.fails("sbatch", "not today")
    launcher = [] if script.startswith("multi") else ["--launcher", "submitit"]
    monkeypatch.setenv("PATH", str(slurm.folder))
    monkeypatch.setattr(sys, "argv", [script, *launcher, "--slurm", "qos=two", "--slurm", "timeout_min=7"])
    monkeypatch.syspath_prepend(path.parent)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(functools.partial(sys.modules.pop, "common", None))
    with pytest.raises(dc.LaunchError, match="not today"):
        runpy.run_path(str(path), run_name="__main__")
    [submitted] = set(slurm.scripts())
    assert {"#SBATCH --qos=two", "#SBATCH --time=7"} <= set(submitted.read_text().splitlines())


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one():
    save, path = runpy.run_path(str(ROOT / "examples/train_ppo.py"))["save"], Path("checkpoint.pt")
    save(path, {"weight": torch.ones(3)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises((OSError, RuntimeError)):  # torch may replace the system's error with its own
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            save(path, {"weight": torch.zeros(100_000)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(path)["weight"].tolist() == [1, 1, 1]


def reported(name, output):
    return float(re.search(rf"(?m)^{name} return: (.*)", output)[1])


def final_return(output):
    return float(re.fullmatch(r"mean return: (.*)", output.splitlines()[-1])[1])


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_solves_cartpole(seed):
    flags = ["--evaluate_every", 0] if seed else []  # one seed is enough for the evaluator
    output = python(ROOT / "examples/train_ppo.py", "--seed", seed, *flags).stdout
    assert final_return(output) >= 475
    assert "evaluation" not in output if seed else reported("evaluation", output) >= 475
    assert Path(f"ppo-run/CartPole-v1-{seed}/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_ppo_with_continuous_actions_resumes_and_learns(tmp_path, monkeypatch):
    """Random actions keep this pendulum up for about 6 steps."""
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [ROOT / "examples/train_ppo.py", "--env", "InvertedPendulum-v5", "--out=~/run", "--total_frames"]
    python(*command, 2048, "--evaluate_every", 0)
    first = torch.load("run/checkpoint.pt")
    output = python(*command, 20480).stdout
    second = torch.load("run/checkpoint.pt")
    assert "at frame 2048" in output and second["episodes"][: len(first["episodes"])] == first["episodes"]
    assert final_return(output) > 30 and reported("evaluation", output) > 30
    assert first["evaluations"] == [] and [frame for frame, _ in second["evaluations"]] == [10240, 20480]
    assert second["model"]["actor.norm.count"] == second["scaler"]["statistics"]["count"] == 20480


@pytest.mark.full
def test_grpo_beats_its_untrained_policy():
    output = python(ROOT / "examples/train_grpo.py", "--batches", 10).stdout
    assert final_return(output) > 3 * reported("untrained", output) > 0
    assert Path("grpo-run/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_off_policy_learns():
    """A constant action scores about 9 on CartPole, and random ones 22."""
    output = python(ROOT / "examples/off_policy.py", "--total_frames", 20000).stdout
    assert "frames in the replay buffer: 20000" in output and final_return(output) > 50


@pytest.mark.full
def test_self_play_learns():
    """Two random players each lose 44% of their games. `benchmarks.agents` trains to the end."""
    output = python(ROOT / "examples/self_play.py", "--batches=5", "--test_games=128").stdout
    assert float(re.fullmatch(r"of 128 games against a random player: .* lost (.*)%", output.splitlines()[-1])[1]) < 30
    assert Path("self-play-run/0/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_torchrun():
    # In a network namespace of its own: torchrun's store listens on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *torchrun]
    environment = os.environ | {"PATH": SYSTEM_PATH, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*command, ROOT / "examples/torchrun_ddp.py"], env=environment, text=True)
    first, second = re.findall(r"mean return (.*), sum of weights (.*)", output)
    assert first[1] == second[1] and first[0] != second[0] and float(first[0]) > 40
