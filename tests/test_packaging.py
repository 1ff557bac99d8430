"""The package as a user installs it, in a venv outside the checkout that borrows this one's dependencies."""

import re
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

from tests import oldest_versions
from tests.helpers import ROOT, SYSTEM_PATH, python

pytestmark = pytest.mark.full


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_oldest_versions_are_the_lower_bounds():
    assert oldest_versions.pins("python") == ["python=3.10"] and oldest_versions.pins("torch") == ["pytorch-cpu==2.6"]
    assert {"torch==2.6", "tensordict==0.14.3", "pytest==8"} <= set(oldest_versions.pins("packages"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_collects(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", SYSTEM_PATH)
    monkeypatch.delenv("PYTHONPATH")
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "distcollect", copy / "distcollect", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "build", "--wheel", "--outdir", "dist", copy)
        [target] = Path("dist").glob("*.whl")
    else:
        for line in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            run("git", "-C", copy, *line.split())
        target = f"git+{copy.as_uri()}"
    venv.create("venv")
    python("-m", "pip", "--python", "venv/bin/python", "install", "--quiet", "--no-deps", target)
    [packages] = Path("venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    assert (packages / "distcollect/py.typed").exists()

    output = run(
        "venv/bin/distcollect", "run", "ALE/Pong-v5", "--nodes", "2", "--launcher", "mp", "--total-frames", "800"
    )
    assert re.search(r"all +0 +800 +[1-9]", output)
    code = """import distcollect as dc
make = lambda: dc.GymEnv("CartPole-v1")
print(dc.__file__, next(dc.DistributedSyncDataCollector([make] * 2, frames_per_batch=8, launcher="mp")).shape)"""
    assert run("venv/bin/python", "-c", code) == f"{packages.absolute()}/distcollect/__init__.py torch.Size([2, 4])\n"
