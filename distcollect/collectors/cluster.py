"""What the collectors for a cluster share: from their arguments to a fleet of nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from distcollect.batches.topology import Topology
from distcollect.collectors.base import BaseCollector
from distcollect.collectors.local import MultiaSyncDataCollector, MultiSyncDataCollector, SyncDataCollector
from distcollect.collectors.options import ClusterOptions, CollectOptions, WorkerOptions
from distcollect.collectors.plan import Plan, entry_list, worker_devices
from distcollect.envs.parallel import ParallelEnv
from distcollect.launch.base import make_run_dir
from distcollect.launch.delayed import Delayed
from distcollect.launch.parameters import node_parameters
from distcollect.launch.table import LAUNCHERS
from distcollect.learner.versions import PushRule
from distcollect.process.hardware import parse_device, require_device
from distcollect.report.status import StatusWriter
from distcollect.supervise.fleet import Fleet, name_node
from distcollect.supervise.log_forwarding import LogForwarder
from distcollect.transport.links.table import prepare_link
from distcollect.transport.messages import Event, LinkSpec
from distcollect.util import checks
from distcollect.util.errors import LaunchError

_CLASSES = {SyncDataCollector: "single", MultiSyncDataCollector: "sync", MultiaSyncDataCollector: "async"}
_DEVICE_ARGUMENTS = ("device", "devices", "storing_device", "storing_devices")


class ClusterCollector(BaseCollector):
    """A collector whose workers run on nodes. `arguments` are those of the public class's constructor, by name."""

    def __init__(
        self,
        *,
        arguments: Mapping[str, Any],
        sync: bool,
        link: LinkSpec,
        push_rule: PushRule,
        visible_devices: Any = None,
        in_rounds: bool = False,
    ) -> None:
        entries = entry_list(arguments["create_env_fn"])
        collect, workers = CollectOptions.take(arguments), WorkerOptions.take(arguments)
        cluster, nodes = ClusterOptions.take(arguments), len(entries)
        if cluster.min_nodes is not None and cluster.min_nodes > nodes:
            raise ValueError(
                f"min_nodes={cluster.min_nodes} is more than the {nodes} nodes of create_env_fn: use 1 to {nodes}"
            )
        topology = _topology(cluster, nodes=nodes, sync=sync)
        devices = _devices(cluster, nodes=nodes, visible_devices=visible_devices)
        port = checks.port("tcp_port", cluster.tcp_port)
        delayed = _matching_delayed_launcher(nodes, link, port) if cluster.launcher == "submitit_delayed" else None
        job_parameters = node_parameters(
            _cpus_per_node(entries, cluster.num_workers_per_collector),
            delayed.collection_conf if delayed else None,
            {"name": cluster.run_name},
            cluster.slurm_kwargs,
        )
        link, close_link = prepare_link(link)
        fleet: Fleet

        def make_pool(emit: Callable[[Event], None]) -> Fleet:
            nonlocal fleet
            self.run_dir = make_run_dir(cluster.log_dir, name=cluster.run_name)
            launcher = LAUNCHERS[cluster.launcher](self.run_dir, job_parameters)
            on_failure.callback(launcher.close)
            for device in {device for some in devices for device in some} if launcher.is_local else ():
                require_device("device", device)
            fleet = Fleet(
                launcher=launcher,
                emit=emit,
                name_of=name_node,
                max_restarts=workers.max_restarts,
                startup_timeout=workers.startup_timeout,
                handover=cluster.handover,
                min_members=cluster.min_nodes,
                run_dir=self.run_dir,
                port=port or checks.port("tcpport", delayed and delayed.tcpport),
                address=None if launcher.is_local else cluster.master_addr,
                before_hanging_up=close_link,
            )
            return fleet

        plan = Plan(
            entries=entries,
            devices=devices,
            topology=topology,
            collect=collect,
            workers=workers,
            push_rule=push_rule,
            link=link,
            compression=cluster.compression,
            min_nodes=cluster.min_nodes,
            # An env's exception should not cost a wait in SLURM's queue.
            isolate_workers=workers.on_env_error == "restart" and cluster.launcher != "mp",
            in_rounds=in_rounds,
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(close_link)
            try:
                super().__init__(plan=plan, make_pool=make_pool)
            except LaunchError:
                if self.run_dir is not None and hasattr(self, "_run"):  # or `status` would show the run before this one
                    StatusWriter(self._run, self.run_dir).close()
                raise
            on_failure.callback(self.shutdown)
            assert self.run_dir is not None
            self._run.resources.callback(StatusWriter(self._run, self.run_dir).close)
            if cluster.forward_logs:
                self._run.resources.callback(LogForwarder(fleet.logs).close)
            on_failure.pop_all()


def _cpus_per_node(entries: list[Any], workers: int) -> int:
    """One for each process: the workers, those of their ParallelEnvs, and the node itself if it supervises several."""
    processes_per_worker = max(1 + entry.num_workers if isinstance(entry, ParallelEnv) else 1 for entry in entries)
    return workers * processes_per_worker + (workers > 1)


def _topology(cluster: ClusterOptions, *, nodes: int, sync: bool) -> Topology:
    given, workers = cluster.collector_class, cluster.num_workers_per_collector
    kind = (_CLASSES.get(given, given) if isinstance(given, type) else given) or ("single" if workers == 1 else "sync")
    if kind not in _CLASSES.values():
        choices = ", ".join(f"{cls.__name__} or {name!r}" for cls, name in _CLASSES.items())
        raise ValueError(f"collector_class must be {choices}, not {given!r}")
    if kind == "single" and workers > 1:
        raise ValueError(
            f"collector_class 'single' has one worker, not num_workers_per_collector={workers}: use 'sync'"
        )
    return Topology(
        workers_per_node=workers,
        nodes_share_batches=sync,
        workers_share_batches=kind != "async",
        leading_shape=((nodes,) if sync else ()) + ((workers,) if kind == "sync" else ()),
    )


def _per_node(name: str, value: Any, nodes: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * nodes
    if len(value) < nodes:
        raise ValueError(
            f"{name} has {len(value)} entries for {nodes} nodes: give one for each, or a single one for all"
        )
    return list(value[:nodes])  # scripts for TorchRL often list more devices than there are nodes


def _devices(cluster: ClusterOptions, *, nodes: int, visible_devices: Any) -> list[list[torch.device]]:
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
            devices.append(worker_devices(device=kwargs.get("device"), devices=kwargs.get("devices"), count=workers))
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
