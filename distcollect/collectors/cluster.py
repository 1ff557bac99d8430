"""The plan for a cluster: from the arguments to a fleet of nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from distcollect.arguments.options import ClusterOptions, WorkerOptions
from distcollect.arguments.torchrl_names import collect_options, worker_devices
from distcollect.collectors.plan import Plan, entry_list
from distcollect.envs.parallel import ParallelEnv
from distcollect.launch.base import make_run_dir
from distcollect.launch.delayed import Delayed
from distcollect.launch.parameters import node_parameters
from distcollect.launch.table import LAUNCHERS
from distcollect.learner.run import Run
from distcollect.learner.versions import PushRule
from distcollect.node.served_fleet import server_device
from distcollect.process.hardware import parse_device, require_device
from distcollect.report.status import StatusWriter
from distcollect.supervise.fleet import Fleet
from distcollect.supervise.log_forwarding import LogForwarder
from distcollect.transport.links.table import prepare_link
from distcollect.transport.messages import Event, LinkSpec
from distcollect.util import checks
from distcollect.util.errors import LaunchError

_DEVICE_ARGUMENTS = ("device", "devices", "storing_device", "storing_devices")


@dataclass(frozen=True, kw_only=True)
class ClusterPlan(Plan):
    """The workers run on nodes, which a launcher starts."""

    link: LinkSpec

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> ClusterPlan:
        """The plan of a collector with these arguments."""
        entries, cluster = entry_list(arguments["create_env_fn"]), ClusterOptions.take(arguments)
        return ClusterPlan(
            entries=entries,
            collect=collect_options(arguments, workers=len(entries)),
            workers=WorkerOptions.take(arguments),
            cluster=cluster,
            devices=node_devices(cluster, nodes=len(entries), visible_devices=arguments.get("visible_devices")),
            sync=cluster.sync,
            push_rule=PushRule.of(arguments),
            link=LinkSpec(cluster.backend),
        )

    def launch(self) -> Run:
        cluster, nodes, port = self.cluster, len(self.entries), checks.port("tcp_port", self.cluster.tcp_port)
        if cluster.min_nodes is not None and cluster.min_nodes > nodes:
            raise ValueError(
                f"min_nodes={cluster.min_nodes} is more than the {nodes} nodes of create_env_fn: use 1 to {nodes}"
            )
        is_delayed = cluster.launcher == "submitit_delayed"
        delayed = _matching_delayed_launcher(nodes, self.link, port) if is_delayed else None
        job_parameters = node_parameters(
            self._cpus_per_node(),
            delayed.collection_conf if delayed else None,
            {"name": cluster.run_name},
            cluster.slurm_kwargs,
        )
        link, close_link = prepare_link(self.link)
        fleet: Fleet
        run_dir: Path

        def make_pool(emit: Callable[[Event], None], *, defers_blame: bool) -> Fleet:
            nonlocal fleet, run_dir
            run_dir = make_run_dir(cluster.log_dir, name=cluster.run_name)
            launcher = LAUNCHERS[cluster.launcher](run_dir, job_parameters)
            launcher.share_hosts(rank=self.rank, learner_hosts=self.learner_hosts)
            on_failure.callback(launcher.close)
            for device in {device for some in self.devices for device in some} if launcher.is_local else ():
                require_device("device", device)
            fleet = Fleet(
                launcher=launcher,
                emit=emit,
                of_workers=False,
                max_restarts=self.workers.max_restarts,
                startup_timeout=self.workers.startup_timeout,
                handover=cluster.handover,
                defers_blame=defers_blame,
                min_members=cluster.min_nodes and min(cluster.min_nodes, self.first_nodes),
                run_dir=run_dir,
                port=port or checks.port("tcpport", delayed and delayed.tcpport),
                address=None if launcher.is_local else cluster.master_addr,
                before_hanging_up=close_link,
            )
            return fleet

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(close_link)
            run = replace(self, link=link).new_run(make_pool)
            run.folder = run_dir
            try:
                run.launch(self.first_nodes)
            except LaunchError:
                StatusWriter(run, run_dir).close()  # or `status` would show the run before this one
                raise
            on_failure.callback(run.close)
            run.resources.callback(StatusWriter(run, run_dir).close)
            if cluster.forward_logs:
                run.resources.callback(LogForwarder(fleet.logs).close)
            on_failure.pop_all()
        return run

    def _cpus_per_node(self) -> int:
        """One for each process: workers, their ParallelEnvs' processes, servers, and a node that supervises any."""
        workers = self.cluster.num_workers_per_collector
        per_worker = max(1 + entry.num_workers if isinstance(entry, ParallelEnv) else 1 for entry in self.entries)
        servers = max(len(set(map(server_device, each))) for each in self.devices) if self.collect.is_served else 0
        return workers * per_worker + servers + (workers + servers > 1)


def _per_node(name: str, value: Any, nodes: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * nodes
    if len(value) < nodes:
        raise ValueError(
            f"{name} has {len(value)} entries for {nodes} nodes: give one for each, or a single one for all"
        )
    return list(value[:nodes])  # scripts for TorchRL often list more devices than there are nodes


def node_devices(cluster: ClusterOptions, *, nodes: int, visible_devices: Any = None) -> list[list[torch.device]]:
    """For each node, the device of each of its workers."""
    devices, workers = [], cluster.num_workers_per_collector
    all_kwargs = _per_node("collector_kwargs", cluster.collector_kwargs or {}, nodes)
    for kwargs, default in zip(all_kwargs, _per_node("visible_devices", visible_devices, nodes), strict=True):
        kwargs = kwargs or {}
        if unknown := set(kwargs) - set(_DEVICE_ARGUMENTS):
            raise ValueError(
                f"collector_kwargs takes only {', '.join(_DEVICE_ARGUMENTS)}: "
                f"pass {sorted(unknown)} to the collector itself"
            )
        if kwargs.get("device") is None and kwargs.get("devices") is None:
            devices.append([parse_device("visible_devices", default)] * workers)
        else:
            devices.append(worker_devices(kwargs, workers=workers))
    return devices


def _matching_delayed_launcher(nodes: int, link: LinkSpec, port: int) -> Delayed:
    """The delayed launcher that this collector is made under, once the two are known to agree."""
    if (delayed := Delayed.current) is None:
        raise ValueError(
            "launcher='submitit_delayed' works inside a function decorated with submitit_delayed_launcher: "
            "decorate this one, or use launcher='submitit'"
        )
    is_rpc, its_port = link.kind == "rpc", checks.port("tcpport", delayed.tcpport)
    for name, ours, its in (
        ("framework", "rpc" if is_rpc else "distributed", delayed.framework),
        ("backend", delayed.backend if is_rpc else link.kind, delayed.backend),
        ("num_jobs", nodes, delayed.num_jobs),
        ("tcpport", port or its_port, its_port or port),
    ):
        if ours != its:
            raise ValueError(f"submitit_delayed_launcher has {name}={its!r}, but this collector needs {name}={ours!r}")
    return delayed
