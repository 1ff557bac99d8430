import types

import pytest

import distcollect as dc
from distcollect.launch import delayed, watcher
from tests.fakes import Count
from tests.helpers import values
from tests.launch.fake_slurm import queue_line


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


def test_a_waiting_main_job_costs_few_listings_and_queries(fake_slurm, monkeypatch):
    """Ten minutes in the queue, on a made-up clock."""
    clock, pauses = types.SimpleNamespace(monotonic=lambda: sum(pauses)), []

    def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) > 600:
            fake_slurm.prints("squeue", queue_line(1, "CANCELLED"))

    clock.sleep = sleep
    monkeypatch.setattr(delayed, "time", clock)
    monkeypatch.setattr(watcher, "time", clock)
    fake_slurm.numbers_jobs()
    fake_slurm.prints("squeue", queue_line(1, "PENDING", "Priority"))
    with pytest.raises(dc.LaunchError, match=r"ended without a result \(CANCELLED\)") as caught:
        dc.submitit_delayed_launcher(2)(main)()
    assert caught.value.stage == "job" and len(pauses) < 330 and len(fake_slurm.calls("squeue")) < 50


def test_a_wrong_parameter_names_its_argument():
    for argument in ("submitit_main_conf", "submitit_collection_conf"):
        with pytest.raises(ValueError, match=f"{argument} has an unknown parameter 'acount'"):
            dc.submitit_delayed_launcher(2, **{argument: {"acount": "a"}})(main)()
