import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, SYSTEM_PATH, python


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("multi_nodes/sync.py", "--num_nodes 2"),
        pytest.param("single_machine/sync.py", "", marks=pytest.mark.full),
        pytest.param(
            "single_machine/generic.py", "--num_workers 2 --worker_parallelism env --sync", marks=pytest.mark.full
        ),
        pytest.param("single_machine/rpc.py", "--num_workers 2 --env CartPole-v1", marks=pytest.mark.full),
    ],
)
def test_examples_without_slurm(script, flags):
    result = python(ROOT / "examples" / script, *flags.split(), "--total_frames", 1600)
    assert re.fullmatch(r"collected 1600 frames at [1-9]\d* frames per second\n", result.stdout)
    assert "100%" in result.stderr and result.stderr.count("SLURM was not found") == script.startswith("multi")


def final_return(output):
    return float(re.fullmatch(r"mean return: (.*)", output.splitlines()[-1])[1])


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_solves_cartpole(seed):
    assert final_return(python(ROOT / "examples/train_ppo.py", "--seed", seed).stdout) >= 475
    assert Path(f"ppo-run/CartPole-v1-{seed}/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_ppo_with_continuous_actions_resumes():
    command = [ROOT / "examples/train_ppo.py", "--env", "Pendulum-v1", "--total_frames"]
    python(*command, 2048)
    output = python(*command, 6144).stdout
    assert "at frame 2048" in output and -2000 < final_return(output) < 0


@pytest.mark.full
def test_off_policy():
    output = python(ROOT / "examples/off_policy.py", "--total_frames", 3000).stdout
    assert "frames in the replay buffer: 3000" in output and final_return(output) > 8


@pytest.mark.full
def test_torchrun():
    # In a network namespace of its own: torchrun's store listens on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *torchrun]
    environment = os.environ | {"PATH": SYSTEM_PATH, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*command, ROOT / "examples/torchrun_ddp.py"], env=environment, text=True)
    first, second = re.findall(r"mean return (.*), sum of weights (.*)", output)
    assert first[1] == second[1] and first[0] != second[0] and float(first[0]) > 40
