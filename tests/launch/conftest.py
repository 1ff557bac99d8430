import pytest

from distcollect.util import private_folder
from tests.launch.fake_slurm import FakeSlurm


@pytest.fixture(autouse=True)
def _run_folder(tmp_path):
    """Many tests here use their own folder as a run's."""
    private_folder.mark(tmp_path)


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    fake = FakeSlurm(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(fake.folder))
    monkeypatch.delenv("SBATCH_ACCOUNT", raising=False)
    return fake
