"""Check a cluster before a long run, with one small job."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import resource
import shutil
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict

import distcollect
from distcollect.cli import arguments, site
from distcollect.launch import parameters, slurm
from distcollect.launch.base import make_run_dir
from distcollect.process.hardware import PYTHON_VERSION
from distcollect.transport.listener import Credentials
from distcollect.util.errors import LaunchError, WorkerError, summary

_FRAME_BYTES, _FRAMES_PER_BATCH = 1 << 20, 16
_JOB_MINUTES = 5
_COMMANDS = ("sbatch", "srun", "squeue", "sinfo", "scancel", "scontrol")
# Apart from the first, each check is named after the `stage` of the errors that fail it.
_REMEDIES = {
    "SLURM commands": "run this on the cluster's login host, or load its SLURM module, or bind its commands into your "
    "container; launcher='mp' needs no SLURM",
    "log folder": "pass --log-dir (log_dir in Python) a folder that you can write in and that the nodes share",
    "job": "check --partition against `sinfo`, pass what the site demands, such as --slurm account=NAME, "
    "and see that this Python environment exists on the nodes, or that --slurm python=COMMAND ends in one",
    "control plane": "pass --master-addr an address that nodes can reach, and --tcp-port a port that any firewall "
    "opens from the nodes to this host",
    "data plane": "the data link calls the same port as the control connection: open that on the network which "
    "GLOO_SOCKET_IFNAME names, or unset it",
    "versions": "use one Python environment, on a shared file system or in one image, for the learner and the nodes",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cluster_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    """Print a line for each check, up to the first that fails, and a note on each setting that will affect a run."""
    options = arguments.cluster_options(args)
    settings = parameters.node_parameters(1, options["slurm_kwargs"])  # those of a real run with these flags
    cluster = parameters.cluster(settings)
    options["slurm_kwargs"] = {"timeout_min": _JOB_MINUTES, **options["slurm_kwargs"]}
    if missing := [name for name in _COMMANDS if not shutil.which(name)]:
        return _failed("SLURM commands", f"{', '.join(missing)} not found")
    try:
        partitions = ", ".join(slurm.run("sinfo", "--noheader", "--format=%P", cluster=cluster).split())
        config = slurm.config(cluster)
        version = config.get("SLURM_VERSION") or slurm.run("sinfo", "--version").strip()
    except LaunchError as error:
        return _failed("SLURM commands", summary(error))
    _passed("SLURM commands", f"SLURM {version}, partitions {partitions}")
    _note([*site.environment_notes(), *site.container_notes(settings), *site.config_notes(config)])
    try:
        shutil.rmtree(make_run_dir(args.log_dir))
        addresses = " and then at ".join([args.master_addr] if args.master_addr else slurm.own_addresses(cluster))
        _passed("address", f"nodes will look for this host at {addresses}")
        with distcollect.DistributedDataCollector(
            [_Probe],
            frames_per_batch=_FRAMES_PER_BATCH,
            compression=None,
            max_restarts=0,
            startup_timeout=120,
            **options,
        ) as collector:
            _examine_job(collector, settings, config)
            _passed("log folder", f"{os.path.abspath(args.log_dir)} is shared with the node")
            _passed("control plane", "the node connected to this host and answered a call")
            return _examine_link(collector)
    except (LaunchError, WorkerError) as error:
        # The probe is our own code, so if it raises, the node has other libraries than we do.
        return _failed("versions" if error.stage == "user code" else error.stage or "job", summary(error))


def _examine_job(
    collector: distcollect.DistributedDataCollector, settings: Mapping[str, Any], config: Mapping[str, str]
) -> None:
    [memory_used_mb] = collector.call_env("memory_mb")
    [node] = collector.stats()["nodes"]
    cluster = parameters.cluster(settings)
    got = site.allotment(node["job_id"], cluster)
    _passed("job", f"{node['job_id']} runs on {node['host']}" + (f", with {got}" if got else ""))
    if got is None:
        return
    partition = slurm.partitions(cluster).get(got.partition, {})
    _note(
        site.size_notes(
            got,
            cpus_asked=int(settings["cpus_per_task"]) if "cpus_per_task" in settings else None,
            memory_asked=not settings.keys().isdisjoint(["mem", "mem_per_cpu", "mem_per_gpu"]),
            memory_used_mb=memory_used_mb,
        )
    )
    _note(site.partition_notes(partition, seconds_asked=slurm.parse_duration(str(settings.get("time")))))
    _note(site.limit_notes(got, partition, config))


def _examine_link(collector: distcollect.DistributedDataCollector) -> int:
    assert collector.run_dir is not None
    if not next(collector)["observation"].all():
        return _failed("data plane", "a batch arrived damaged")
    _passed("data plane", "a batch arrived intact over gloo")
    port = Credentials.load(collector.run_dir).port
    _passed("firewall", f"the node called only TCP port {port} of this host, which --tcp-port (tcp_port) fixes")
    _passed("security", "each connection proved the run's secret, and was encrypted")
    ours, [theirs] = _versions(), collector.call_env("versions")
    if differing := [name for name in ours if ours[name] != theirs.get(name)]:
        details = (f"{name} {ours[name]} here and {theirs.get(name)} there" for name in differing)
        return _failed("versions", "; ".join(details))
    _passed("versions", ", ".join(f"{name} {version}" for name, version in ours.items()))
    began, before = time.perf_counter(), collector.stats()["bytes_received"]
    while time.perf_counter() - began < 2:
        next(collector)
    rate = (collector.stats()["bytes_received"] - before) / (time.perf_counter() - began)
    _passed("link speed", f"{rate * 8 / 1e9:.2f} Gbit/s of uncompressed batches from one node")
    return 0


def _passed(check: str, detail: str) -> None:
    print(f"ok    {check}: {detail}", flush=True)


def _note(notes: Iterable[site.Note]) -> None:
    for note in notes:
        print(f"note  {note.topic}: {note.effect}\n      remedy: {note.remedy}", flush=True)


def _failed(check: str, detail: str) -> int:
    print(f"FAIL  {check}: {detail}\nremedy: {_REMEDIES[check]}", flush=True)
    return 1


def _versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("torch", "tensordict", "numpy", "cloudpickle")}
    return {"python": PYTHON_VERSION, "distcollect": distcollect.__version__, **found}


class _Probe(distcollect.EnvBase):
    """Gives a megabyte a step, at no cost, and reports on its process."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = distcollect.BoundedTensorSpec(0, 255, (_FRAME_BYTES,), dtype=torch.uint8)
        self.action_spec = distcollect.DiscreteTensorSpec(1)
        self._frame = torch.ones(_FRAME_BYTES, dtype=torch.uint8)

    def _reset(self, td: Any) -> Any:
        return TensorDict(observation=self._frame)

    def _step(self, td: Any) -> Any:
        return TensorDict(observation=self._frame, reward=torch.zeros(1))

    def _set_seed(self, seed: int) -> None:
        pass

    def versions(self) -> dict[str, str]:
        return _versions()

    def memory_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
