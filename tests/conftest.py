"""With several processes, the one that only hands out tests reads this file too, and is spared importing torch."""

import gc
import os
import signal
import sys

import pytest

# Not in tests/__init__.py, which every worker imports in order to unpickle the fakes.
pytest.register_assert_rewrite("tests.oracle", "tests.helpers", "tests.agents", "tests.envs.libs.plain_pettingzoo")
# Tests share the cores, and torch's idle threads would spin on them. This counts only before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_configure():
    # A shell starts background commands with SIGINT ignored, and the programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it needs a GPU")
    parser.addoption("--require-gpu", action="store_true", help="fail at once if there is no GPU")


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"the GPU tests need a CUDA device, and torch {torch.__version__} sees none")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now stays to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _session(tmp_path_factory):
    """Hide any SLURM on this machine, and keep one fork server warm, so that local nodes start at once."""
    import torch

    from distcollect.process import forkserver
    from tests.cluster.lab import is_inside
    from tests.helpers import PYTHON_PATH  # this also notes the real PATH, before it is hidden

    def warm_command(target, *args, **options):
        before = ["tests.warm_server:main"] if target.startswith(f"{forkserver.__name__}:") else []
        return python_command(*before, target, *args, **options)

    if is_inside():  # the test cluster, where SLURM is what is tested
        yield
        return
    python_command = forkserver.python_command
    empty = tmp_path_factory.mktemp("path")
    (empty / "python").symlink_to(sys.executable)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(empty))
        patch.setenv("PYTHONPATH", PYTHON_PATH)
        patch.setenv("MUJOCO_GL", "disable")
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes far longer than the few steps that follow
        for name in [name for name in os.environ if name.startswith("SLURM")]:
            patch.delenv(name)
        for name in {"script", "trace"} - set(dir(torch.jit)):
            patch.setattr(torch.jit, name, lambda *_: pytest.skip("this torch has no TorchScript"), raising=False)
        patch.setattr(forkserver, "python_command", warm_command)
        lease = forkserver.Lease()
        yield
        lease.close()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
