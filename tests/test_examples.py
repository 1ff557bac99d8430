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


@pytest.mark.full
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("multi_nodes/sync.py", "--num_nodes 2 --slurm account=a"),
        ("single_machine/sync.py", ""),
        ("single_machine/sync.py", "--gym_backend gym --num_workers 2 --worker_parallelism env"),
        ("single_machine/generic.py", "--num_workers 2 --worker_parallelism env --sync"),
        ("single_machine/rpc.py", "--num_workers 2 --env CartPole-v1"),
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
    ["action_chunks.py", "off_policy.py", "train_grpo.py", "train_impala.py", "train_ppo.py"]
    + [f"multi_nodes/{name}.py" for name in ("sync", "generic", "rpc", "delayed_dist", "delayed_rpc")],
)
def test_job_parameters_reach_sbatch(script, tmp_path, monkeypatch, request):
    """The example runs in this process, as far as an sbatch that refuses it."""
    if script == "train_impala.py":
        store, start = torch.distributed.HashStore(), torch.distributed.init_process_group
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(
            torch.distributed, "init_process_group", functools.partial(start, store=store, rank=0, world_size=1)
        )
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        request.addfinalizer(torch.distributed.destroy_process_group)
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


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_solves_cartpole(seed):
    flags = ["--evaluate_every", 0] if seed else []  # one seed is enough for the evaluator
    output = python(ROOT / "examples/train_ppo.py", "--seed", seed, *flags).stdout
    assert final_return(output) >= 475
    assert "evaluation" not in output if seed else reported("evaluation", output) >= 475
    assert Path(f"ppo-run/CartPole-v1-{seed}/learning_curve.png").read_bytes().startswith(b"\x89PNG")


def short_and_long(names, short, long):
    """A short run for the gate, and one that is long enough to learn."""
    cases = [pytest.param(*short, marks=pytest.mark.full), pytest.param(*long, marks=pytest.mark.long)]
    return pytest.mark.parametrize(names, cases, ids=["short", "learns"])


@short_and_long(("frames", "least"), (4096, 0), (20480, 30))
def test_ppo_with_continuous_actions_resumes(frames, least, tmp_path, monkeypatch):
    """Random actions keep this pendulum up for about 6 steps."""
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [ROOT / "examples/train_ppo.py", "--env", "InvertedPendulum-v5", "--out=~/run", "--total_frames"]
    python(*command, 2048, "--evaluate_every", 0)
    first = torch.load("run/checkpoint.pt")
    output = python(*command, frames).stdout
    second = torch.load("run/checkpoint.pt")
    assert "at frame 2048" in output and second["episodes"][: len(first["episodes"])] == first["episodes"]
    assert final_return(output) > least and reported("evaluation", output) > least
    assert first["evaluations"] == []
    assert [frame for frame, _ in second["evaluations"]] == ([10240, 20480] if least else [4096])
    assert second["model"]["actor.norm.count"] == second["scaler"]["statistics"]["count"] == frames
    assert Path("run/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@short_and_long(("batches", "gain"), (1, 0), (10, 3))
def test_grpo_beside_its_untrained_policy(batches, gain):
    output = python(ROOT / "examples/train_grpo.py", "--batches", batches).stdout
    assert final_return(output) > gain * reported("untrained", output) and reported("untrained", output) > 0
    assert Path("grpo-run/learning_curve.png").read_bytes().startswith(b"\x89PNG")


@short_and_long(("frames", "least"), (4000, 0), (20000, 50))
def test_off_policy(frames, least):
    """A constant action scores about 9 on CartPole, and random ones 22."""
    output = python(ROOT / "examples/off_policy.py", "--total_frames", frames).stdout
    assert f"frames in the replay buffer: {frames}" in output and final_return(output) > least


@short_and_long(("batches", "least"), (1, 0), (12, 0.9))
def test_action_chunks(batches, least):
    output = python(ROOT / "examples/action_chunks.py", "--batches", batches).stdout
    assert re.search(r"busy for \d+% of the time, with [1-9]", output) and final_return(output) >= least


@short_and_long(("batches", "games", "lost"), (1, 32, 100), (5, 128, 30))
def test_self_play(batches, games, lost):
    """Two random players each lose 44% of their games. `benchmarks.agents` trains to the end."""
    output = python(ROOT / "examples/self_play.py", f"--batches={batches}", f"--test_games={games}").stdout
    score = re.fullmatch(rf"of {games} games against a random player: .* lost (.*)%", output.splitlines()[-1])
    assert float(score[1]) < lost
    assert Path("self-play-run/0/learning_curve.png").read_bytes().startswith(b"\x89PNG")


def impala(ranks, *flags):
    # In a network namespace of its own: torchrun's store listens on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *torchrun]
    environment = os.environ | {"PATH": SYSTEM_PATH, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output([*command, ROOT / "examples/train_impala.py", *flags], env=environment, text=True)


@pytest.mark.full
def test_impala_resumes_on_another_number_of_ranks():
    assert "frames: 2048\n" in impala(2, "--total_frames=2e3")
    output = impala(1, "--total_frames=2.2e3")
    assert "at frame 2048\n" in output and "frames: 2304\n" in output and final_return(output) > 0
    assert torch.load("impala-run/CartPole-v1-0/checkpoint.pt")["scaler"]["statistics"]["count"] == 2304


def test_impalas_learner_recomputes_what_its_workers_did():
    example = runpy.run_path(str(ROOT / "examples/train_impala.py"))
    agent = example["Agent"](4, 2)
    envs = dc.SerialEnv(4, dc.GymEnv, {"name": "CartPole-v1", "categorical_action_encoding": True})
    *_, batch = dc.SyncDataCollector(envs, agent, frames_per_batch=160, total_frames=320, seed=0)
    logits, values, next_values = agent(batch, unroll=True)
    log_prob = torch.distributions.Categorical(logits=logits).log_prob(batch["action"])
    goes_on = ~batch["next", "done"][:, :-1, 0]
    assert not goes_on.all()
    torch.testing.assert_close(log_prob, batch["action_log_prob"])
    torch.testing.assert_close(next_values[:, :-1][goes_on], values[:, 1:][goes_on])


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_impala_solves_cartpole_on_two_ranks(seed):
    assert final_return(impala(2, f"--seed={seed}")) >= 475
