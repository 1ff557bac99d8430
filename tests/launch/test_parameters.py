import pytest

import distcollect as dc
from distcollect.launch.submitit import node_parameters


def settings(given=None, cpus=3):
    merged = node_parameters(cpus, given)
    return {**merged.pop("additional_parameters"), **merged}


def test_defaults_ask_for_cpus_and_time_only():
    assert settings() == {"cpus_per_task": 3, "time": 60, "job_name": "distcollect", "signal_delay_s": 90}


@pytest.mark.parametrize(
    ("given", "present", "absent"),
    [
        ({"slurm_time": "2:00:00"}, {"time": "2:00:00"}, []),
        ({"slurm_time": 5, "timeout_min": 9}, {"time": 5}, []),
        ({"timeout_min": 1}, {"time": 1, "signal_delay_s": 15}, []),
        ({"slurm_cpus_per_gpu": 4, "slurm_gpus_per_task": 1}, {"cpus_per_gpu": 4}, ["cpus_per_task"]),
        ({"slurm_additional_parameters": {"cpus-per-gpu": 2, "nice": 5}}, {"nice": 5}, ["cpus_per_task"]),
        ({"slurm_cpus_per_task": 8, "mem_gb": 1.5}, {"cpus_per_task": 8, "mem": "1536MB"}, []),
        (
            {"slurm_partition": None, "slurm_cpus_per_gpu": None, "gpus_per_node": 0},
            {"cpus_per_task": 3},
            ["partition", "gpus_per_node"],
        ),
    ],
)
def test_a_users_key_displaces_any_default_of_the_same_meaning(given, present, absent):
    merged = settings(given)
    assert present.items() <= merged.items() and merged.keys().isdisjoint(absent)


def test_the_defaults_can_be_edited_in_place(monkeypatch):
    monkeypatch.setitem(dc.DEFAULT_SLURM_CONF, "slurm_time", "0:30:00")
    monkeypatch.setitem(dc.DEFAULT_SLURM_CONF, "slurm_partition", None)
    assert settings()["time"] == "0:30:00" and "partition" not in settings()
    assert settings({"timeout_min": 7})["time"] == 7
