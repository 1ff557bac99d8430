import pytest

import distcollect as dc
from tests.fakes import Count
from tests.helpers import values


def main(cls=dc.DistributedDataCollector, **options):
    return values(next(cls([Count] * 2, frames_per_batch=3, launcher="submitit_delayed", **options)), "observation")


def test_without_slurm_the_function_runs_here(caplog):
    assert dc.submitit_delayed_launcher(2)(main)() == [1, 2, 3]
    assert caplog.text.count("SLURM was not found") == 1


@pytest.mark.parametrize(
    ("launcher", "options", "message"),
    [
        ({"framework": "rpc"}, {}, "framework='rpc', but this collector needs framework='distributed'"),
        ({}, {"cls": dc.RPCDataCollector}, "framework='distributed', but this collector needs framework='rpc'"),
        ({"backend": "nccl"}, {}, "backend='nccl', but this collector needs backend='gloo'"),
        ({}, {"backend": "nccl"}, "backend='gloo', but this collector needs backend='nccl'"),
        ({"num_jobs": 3}, {}, "num_jobs=3, but this collector needs num_jobs=2"),
        ({"tcpport": 4000}, {"tcp_port": "4001"}, "tcpport=4000, but this collector needs tcpport=4001"),
    ],
)
def test_a_disagreement_names_both_values(launcher, options, message):
    with pytest.raises(ValueError, match=message):
        dc.submitit_delayed_launcher(**{"num_jobs": 2, **launcher})(main)(**options)
