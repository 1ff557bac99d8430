"""The released examples, and the Python blocks of the released README and manual, run against this tree.

They are taken from git as they are. `make test-released` runs this file, whose name keeps it out of the other targets.
SLURM is hidden, so programs that would submit jobs fall back to local processes.
"""

import ast
import inspect
import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import distcollect as dc
from tests.helpers import ROOT, SYSTEM_PATH, python

RELEASE = "151ea1e"

_COLLECTS = ("--total_frames=1600", r"collected 1600 frames")
_LEARNS = r"mean return: -?\d"
#: By example: its arguments, and a pattern in what it prints. `torchrun_ddp.py` has a test of its own.
EXAMPLES = {
    **{f"multi_nodes/{name}.py": _COLLECTS for name in ("sync", "generic", "rpc", "delayed_dist", "delayed_rpc")},
    **{f"single_machine/{name}.py": _COLLECTS for name in ("sync", "generic", "rpc")},
    "off_policy.py": ("--total_frames=4000", _LEARNS),
    "self_play.py": ("--batches=1 --test_games=32", r"of 32 games against a random player"),
    "train_grpo.py": ("--batches=2", _LEARNS),
    "train_mappo.py": ("--total_frames=4000", _LEARNS),
    "train_ppo.py": ("--total_frames=4096 --evaluate_every=2048", r"evaluation return: \d"),
}

_POLICY = """
import functools
import torch
from distcollect import DistributedDataCollector, GymEnv, submitit_delayed_launcher

def make_env():
    return GymEnv("CartPole-v1")

model = policy = torch.nn.Linear(4, 2)
"""
_CHECKPOINTED = f"""{_POLICY}
path = "checkpoint.pt"
collector = DistributedDataCollector([make_env] * 2, model, frames_per_batch=20, launcher="mp")
"""
_ADAPTED = f"""{_POLICY}
def load_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    model.weight.requires_grad_(False)
    return model

def train(model, batch):
    model.bias.data += 1

envs, model = [make_env] * 2, load_model()
DistributedDataCollector = functools.partial(DistributedDataCollector, total_frames=3000)  # or it would never end
"""
#: By page with Python blocks: what its fragments assume, and what holds after them. A page's blocks run in order.
PAGES = {
    "README.md": ("", "assert batch.shape == (4, 200)"),
    "docs/agents.md": ("", "assert loss.isfinite()"),
    "docs/environments.md": ("", ""),
    "docs/episodes.md": ("", "assert advantages.shape == (2, 4) and result['tag'] == 'frame 0'"),
    "docs/getting-started.md": ("", "assert checkpoint['frames'] == 2000"),
    "docs/normalisation.md": ("", "assert norm.count == 2000"),
    "docs/reliability.md": (_CHECKPOINTED, "save(); assert next(collector).numel() == 20"),
    "docs/slurm.md": (_POLICY, "assert result is None"),
    "docs/weights.md": (_ADAPTED, "assert collector.policy_version == 2 and not lag.any()"),
}
#: The pages whose blocks cannot run, with the reason.
CANNOT_RUN = {"docs/api.md": "each of its blocks is a signature, which is compared with today's instead"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the released README, manual and examples."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "README.md", "docs", "examples"]
    archive = subprocess.run(command, capture_output=True, env=os.environ | {"PATH": SYSTEM_PATH})
    assert not archive.returncode, f"a shallow clone needs `git fetch --unshallow`: {archive.stderr}"
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


def test_no_example_and_no_page_is_left_out(release):
    examples = {str(file.relative_to(release / "examples")) for file in release.glob("examples/**/*.py")}
    assert {name for name in examples if not name.endswith("/common.py")} == {*EXAMPLES, "torchrun_ddp.py"}
    assert {str(page.relative_to(release)) for page in release.glob("**/*.md") if blocks(page)} == {*PAGES, *CANNOT_RUN}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(release, name):
    arguments, pattern = EXAMPLES[name]
    assert re.search(pattern, python(release / "examples" / name, *arguments.split()).stdout)


def test_the_torchrun_example_runs(release):
    # In a network namespace of its own: torchrun's store listens on every interface.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*isolated, *torchrun, release / "examples/torchrun_ddp.py", "--total_frames=4096"]
    output = subprocess.check_output(command, env=os.environ | {"PATH": SYSTEM_PATH, "GLOO_SOCKET_IFNAME": "lo"})
    first, second = re.findall(r"mean return (.*), sum of weights (.*)", output.decode())
    assert first[1] == second[1] and first[0] != second[0]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_blocks_run(release, page):
    before, after = PAGES[page]
    Path("page.py").write_text("\n".join([before, *blocks(release / page), after]))
    python("page.py")


def test_the_released_signatures_are_still_accepted(release):
    for block in blocks(release / "docs/api.md"):
        [released] = ast.parse(f"def {block.strip()}: ...").body
        positional = [each.arg for each in released.args.args]
        today = inspect.signature(getattr(dc, released.name))
        assert list(today.parameters)[: len(positional)] == positional, block
        today.bind(*positional, **{each.arg: None for each in released.args.kwonlyargs})
