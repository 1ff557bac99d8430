"""The notes on settings that the test cluster cannot have."""

import dataclasses

from distcollect.cli import site

ALLOTMENT = site.Allotment(
    account="a", partition="p", qos="q", cpus=1, memory_mb=4000, host_cpus=64, host_memory_mb=256_000
)


def effects(notes):
    return {note.topic: note.effect for note in notes}


def test_settings_that_matter_get_a_note_and_defaults_none():
    plain = {"MaxArraySize": "1001", "ProctrackType": "proctrack/pgid", "JobRequeue": "1", "JobSubmitPlugins": "(null)"}
    assert not effects(site.config_notes(plain))
    strict = {
        "MaxArraySize": "0",
        "ProctrackType": "proctrack/cgroup",
        "JobRequeue": "0",
        "JobSubmitPlugins": "lua",
        "AccountingStorageEnforce": "associations,wckeys",
    }
    notes = effects(site.config_notes(strict))
    assert notes.keys() == strict.keys() and "stay in the queue" in notes["ProctrackType"]


def test_variables_that_are_ignored_or_obeyed_are_named(monkeypatch):
    for name in ("SBATCH_ACCOUNT", "SBATCH_QOS", "SRUN_CPUS_PER_TASK", "SLURM_JOB_ID", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "ib0")
    ignored, interface = (note.effect for note in site.environment_notes())
    assert ignored.endswith("ignore SBATCH_QOS, SRUN_CPUS_PER_TASK") and "GLOO_SOCKET_IFNAME=ib0" in interface


def test_too_little_or_too_much_gets_a_note():
    def notes(**changes):
        got = dataclasses.replace(ALLOTMENT, **changes)
        return effects(site.size_notes(got, cpus_asked=1, memory_asked=False, memory_used_mb=330))

    assert notes() == notes(memory_mb=None) == {}
    assert "takes 330 MB, and its job has 500" in notes(memory_mb=500)["memory"]
    assert "no two nodes can share a host" in notes(memory_mb=256_000)["memory"]
    assert "whole cores" in notes(cpus=2)["CPUs"] and "a whole host" in notes(cpus=64)["CPUs"]
