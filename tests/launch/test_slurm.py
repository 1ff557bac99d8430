import pytest

from distcollect.launch import slurm
from distcollect.launch.base import State


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("7_1|PENDING|Priority", State.PENDING),
        ("7_1|PENDING|QOSMaxCpuPerJobLimit", State.IMPOSSIBLE),
        ("7_1|PENDING|launch failed requeued held", State.EVICTED),
        ("7_1|NODE_FAIL|None", State.EVICTED),
        ("7_1|FAILED|NonZeroExitCode", State.ENDED),
        ("7_0|RUNNING|None", State.ENDED),
    ],
)
def test_states_that_the_test_cluster_cannot_produce(line, state, monkeypatch):
    monkeypatch.setattr(slurm, "run", lambda *_: line)
    assert slurm.statuses(["7_1"])["7_1"].state is state
