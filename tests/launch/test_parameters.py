import pytest

import distcollect as dc
from distcollect.launch.parameters import node_parameters


def settings(given=None, cpus=3):
    return node_parameters(cpus, given)


def test_defaults_ask_for_one_task_cpus_and_time_only():
    assert settings() == {
        "ntasks_per_node": 1,
        "cpus_per_task": 3,
        "time": 60,
        "job_name": "distcollect",
        "signal_delay_s": 90,
        "srun_args": ["--ntasks=1"],
    }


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


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"cpus_per_task": 2}, {"tres_per_task": "cpu=4"}),
        ({"cpus_per_gpu": 2}, {"tres_per_task": "cpu:4"}),
        ({"gpus_per_node": 1}, {"gres": "gpu"}),
        ({"gpus_per_node": 1}, {"gres": "gpu:a100:2"}),
        ({"exclusive": True}, {"oversubscribe": True}),
    ],
)
def test_of_two_options_that_sbatch_refuses_together_the_later_wins(one, other):
    for earlier, later in [(one, other), (other, one)]:
        merged = node_parameters(3, earlier, later)
        assert later.items() <= merged.items() and merged.keys().isdisjoint(earlier)


@pytest.mark.parametrize(
    ("earlier", "later", "left"),
    [
        ({"cpus_per_task": 2}, {"tres_per_task": "gres/gpu=1"}, {"cpus_per_task": 2, "tres_per_task": "gres/gpu=1"}),
        ({"gpus_per_node": 1}, {"gres": "gpumem:8G"}, {"gpus_per_node": 1, "gres": "gpumem:8G"}),
        ({"gres": "gpu:1,scratch:10"}, {"gpus_per_node": 2}, {"gpus_per_node": 2, "gres": "scratch:10"}),
        ({"tres_per_task": "license/a=1,cpu=4"}, {"cpus_per_task": 2}, {"tres_per_task": "license/a=1"}),
        ({"gres": "gpu:4"}, {"gpus_per_task": 1}, {"gres": "gpu:4", "gpus_per_task": 1}),
        ({"oversubscribe": True}, {"exclusive": False}, {"oversubscribe": True}),
    ],
)
def test_what_does_not_clash_is_kept(earlier, later, left):
    assert left.items() <= node_parameters(3, earlier, later).items()


def test_the_defaults_can_be_edited_in_place(monkeypatch):
    monkeypatch.setitem(dc.DEFAULT_SLURM_CONF, "slurm_time", "0:30:00")
    monkeypatch.setitem(dc.DEFAULT_SLURM_CONF, "slurm_partition", None)
    assert settings()["time"] == "0:30:00" and "partition" not in settings()
    assert settings({"timeout_min": 7})["time"] == 7


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"time": "30"}, {"time": 30}),
        ({"timeout_min": 1.5}, {"time": 2}),
        ({"time": "0:01:00"}, {"time": "0:01:00", "signal_delay_s": 15}),
        ({"time": "1-00"}, {"signal_delay_s": 90}),
        ({"mem_gb": "0.5"}, {"mem": "512MB"}),
        ({"setup": "module load a"}, {"setup": ["module load a"]}),
        ({"srun_args": "--cpu-bind none"}, {"srun_args": ["--ntasks=1", "--cpu-bind", "none"]}),
        ({"exclusive": "True"}, {"exclusive": True}),
        ({"exclusive": "user", "comment": "true", "nice": "1"}, {"exclusive": "user", "comment": "true", "nice": "1"}),
        ({"requeue": False}, {"no_requeue": True}),
        ({"partition": ["a", "b"], "mail-type": "END"}, {"partition": "a,b", "mail_type": "END"}),
        ({"reservation": "r", "num_gpus": 2}, {"reservation": "r", "gpus_per_node": 2}),
    ],
)
def test_values_mean_what_was_typed(given, expected):
    merged = settings(given)
    assert {name: merged[name] for name in expected} == expected


def test_what_is_switched_off_is_left_out():
    assert settings({"exclusive": "false", "gpus_per_node": "0", "hold": False, "quiet": True}) == settings()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"clusters": "a,b"}, "name only that"),
        ({"slurm_additional_parameters": {"clusters": "all"}}, "name only that"),
        ({"slurm_additional_parameters": {"array": "0-3"}}, "array_parallelism"),
        ({"slurm_additional_parameters": {"a\nb": 1}}, "not the name of an option"),
        ({"exclude": ["a\nb"]}, "line break"),
        ({"mem_gb": "4G"}, "mem_gb='4G'"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ValueError, match=message):
        settings(given)


def test_the_account_is_the_arguments_then_the_variables_then_the_learners(monkeypatch):
    for name in ("SLURM_JOB_ACCOUNT", "SLURM_JOB_PARTITION", "SLURM_JOB_QOS"):
        monkeypatch.setenv(name, "learner")
    assert settings()["account"] == "learner" and settings().keys().isdisjoint(["partition", "qos"])
    monkeypatch.setenv("SBATCH_ACCOUNT", "variable")
    assert settings()["account"] == "variable"
    assert settings({"slurm_account": "argument"})["account"] == "argument"
    assert settings({"slurm_additional_parameters": {"account": "argument"}})["account"] == "argument"
