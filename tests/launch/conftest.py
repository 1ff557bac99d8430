import pytest

from tests.launch.fake_slurm import FakeSlurm


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    fake = FakeSlurm(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(fake.folder))
    monkeypatch.delenv("SBATCH_ACCOUNT", raising=False)
    return fake
