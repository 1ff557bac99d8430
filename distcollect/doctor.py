"""Check a cluster before a long run, with one small job."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import time
from typing import Any

import torch
from tensordict import TensorDict

import distcollect
from distcollect.errors import LaunchError, WorkerError, summary
from distcollect.launch import slurm
from distcollect.launch.base import make_run_dir

_FRAME, _FRAMES = 1 << 20, 16
_REMEDIES = {
    "SLURM commands": "run this on the cluster's login host, or load its SLURM module; launcher='mp' needs no SLURM",
    "log folder": "pass --log-dir (log_dir in Python) a folder that you can write in and that the nodes share",
    "job": "check --partition against `sinfo`, and that this Python environment exists on the nodes",
    "control plane": "pass --master-addr an address that nodes can reach, and allow TCP from nodes to this host",
    "data plane": "gloo uses a random port at each end: allow TCP both ways, or run the learner inside a job",
    "versions": "use one Python environment, on a shared file system, for the learner and the nodes",
}


def _versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("torch", "tensordict", "numpy", "cloudpickle")}
    return {"python": platform.python_version(), "distcollect": distcollect.__version__, **found}


class _Probe(distcollect.EnvBase):
    """Gives a megabyte a step, at no cost."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = distcollect.BoundedTensorSpec(0, 255, (_FRAME,), dtype=torch.uint8)
        self.action_spec = distcollect.DiscreteTensorSpec(1)
        self._frame = torch.ones(_FRAME, dtype=torch.uint8)

    def _reset(self, td: Any) -> Any:
        return TensorDict(observation=self._frame)

    def _step(self, td: Any) -> Any:
        return TensorDict(observation=self._frame, reward=torch.zeros(1))

    def _set_seed(self, seed: int) -> None:
        pass

    def versions(self) -> dict[str, str]:
        return _versions()


def _passed(check: str, detail: str) -> None:
    print(f"ok    {check}: {detail}", flush=True)


def _failed(check: str, detail: str) -> int:
    print(f"FAIL  {check}: {detail}\nremedy: {_REMEDIES[check]}", flush=True)
    return 1


def examine(where: dict[str, Any]) -> int:
    """Print a line for each check, up to the first that fails. `where` holds collector arguments."""
    if missing := [name for name in ("sbatch", "srun", "squeue", "sinfo", "scancel") if not shutil.which(name)]:
        return _failed("SLURM commands", f"{', '.join(missing)} not found")
    check = "SLURM commands"
    try:
        partitions = ", ".join(slurm.run("sinfo", "-h", "-o", "%P").split())
        _passed(check, f"{slurm.run('sinfo', '--version').strip()}, partitions {partitions}")
        check = "log folder"
        make_run_dir(where["log_dir"]).rmdir()
    except LaunchError as error:
        return _failed(check, summary(error))
    _passed("address", ", then ".join([where["master_addr"]] if where["master_addr"] else slurm.own_addresses()))
    where = {**where, "slurm_kwargs": {**where["slurm_kwargs"], "timeout_min": 5}}
    where |= {"frames_per_batch": _FRAMES, "compression": None, "max_restarts": 0, "startup_timeout": 120}
    try:
        with distcollect.DistributedDataCollector([_Probe], **where) as collector:
            return _examine_node(collector, os.path.abspath(where["log_dir"]))
    except (LaunchError, WorkerError) as error:
        return _failed(_blame(error), summary(error))


def _blame(error: Exception) -> str:
    text = str(error)
    if "is that folder shared" in text or "cannot see that folder" in text:
        return "log folder"
    if "cannot reach the learner" in text or "without connecting" in text:
        return "control plane"
    if "protocol version" in text or "Traceback" in text.splitlines()[0]:
        return "versions"
    return "job" if isinstance(error, LaunchError) else "data plane"


def _examine_node(collector: distcollect.DistributedDataCollector, log_dir: str) -> int:
    [theirs] = collector.call_env("versions")
    [node] = collector.stats()["nodes"]
    _passed("job", f"{node['job_id']} runs on {node['host']}")
    _passed("log folder", f"{log_dir} is shared with the node")
    _passed("control plane", "the node proved the run's secret and answered a call")
    if not next(collector)["observation"].all():
        return _failed("data plane", "a batch arrived damaged")
    _passed("data plane", "a batch arrived intact over gloo")
    ours = _versions()
    if differing := [
        f"{name} {ours[name]} here and {theirs.get(name)} there" for name in ours if ours[name] != theirs.get(name)
    ]:
        return _failed("versions", "; ".join(differing))
    _passed("versions", ", ".join(f"{name} {version}" for name, version in ours.items()))
    began, before = time.perf_counter(), collector.stats()["bytes_received"]
    while time.perf_counter() - began < 2:
        next(collector)
    rate = (collector.stats()["bytes_received"] - before) / (time.perf_counter() - began)
    _passed("link speed", f"{rate * 8 / 1e9:.2f} Gbit/s of uncompressed batches from one node")
    return 0
