import pytest

from tests.cluster.lab import Lab
from tests.helpers import until


@pytest.fixture(scope="session")
def _cluster():
    with Lab.running() as lab:
        yield lab


@pytest.fixture
def lab(_cluster):
    """The cluster. A test that leaves a job or a process in it fails."""
    yield _cluster
    try:
        until(lambda: not _cluster.queue() and not _cluster.programs(), 10)
    finally:
        _cluster.run("scancel", "--user=root")
