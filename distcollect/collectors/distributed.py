"""The collectors for a cluster."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from distcollect.collectors import checks
from distcollect.collectors.base import BaseCollector, Plan, entry_list, lag_bound, push_rule, supervision
from distcollect.collectors.engine import Engine, Topology
from distcollect.collectors.local import (
    MultiaSyncDataCollector,
    MultiSyncDataCollector,
    SyncDataCollector,
    worker_devices,
)
from distcollect.collectors.versions import PushRule
from distcollect.delayed import Delayed
from distcollect.envs.parallel import ParallelEnv
from distcollect.fleet import Fleet
from distcollect.hardware import parse_device, require_device
from distcollect.launch import slurm
from distcollect.launch.base import Launcher, make_run_dir
from distcollect.launch.local import LocalLauncher
from distcollect.launch.mailbox import MailboxLauncher
from distcollect.launch.srun import SrunLauncher
from distcollect.launch.submitit import SubmititLauncher, node_parameters
from distcollect.policies import Policy
from distcollect.specs import Device
from distcollect.transport.group import require_nccl
from distcollect.transport.messages import LinkSpec
from distcollect.transport.rpc import Hub

log = logging.getLogger("distcollect")
_CLASSES = {SyncDataCollector: "single", MultiSyncDataCollector: "sync", MultiaSyncDataCollector: "async"}
_DEVICE_ARGUMENTS = ("device", "devices", "storing_device", "storing_devices")


class _ClusterCollector(BaseCollector):
    def __init__(
        self,
        create_env_fn: Sequence[Any],
        policy: Policy | None,
        sync: bool,
        link: LinkSpec,
        rule: PushRule,
        visible_devices: Sequence[Device] | None = None,
        /,
        *,
        num_workers_per_collector: int = 1,
        collector_class: type | str | None = None,
        collector_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        launcher: str = "submitit",
        slurm_kwargs: Mapping[str, Any] | None = None,
        tcp_port: int | str | None = None,
        master_addr: str | None = None,
        log_dir: str | os.PathLike[str] = "distcollect-logs",
        max_policy_lag: int | None = None,
        compression: str | None = "auto",
        max_restarts: int = 3,
        heartbeat_timeout: float = 30,
        fragment_timeout: float | None = None,
        startup_timeout: float = 300,
        min_nodes: int | None = None,
        **options: Any,
    ) -> None:
        entries = entry_list(create_env_fn)
        nodes, workers = len(entries), checks.integer("num_workers_per_collector", num_workers_per_collector, 1)
        topology = _topology(nodes, workers, collector_class, bool(sync))
        devices = _devices(nodes, workers, collector_kwargs, visible_devices)
        if min_nodes is not None and checks.integer("min_nodes", min_nodes, 1) > nodes:
            raise ValueError(f"min_nodes={min_nodes} is more than the {nodes} nodes of create_env_fn: use 1 to {nodes}")
        checks.choice("launcher", launcher, ("submitit", "submitit_delayed", "srun", "mp"))
        port = checks.port("tcp_port", tcp_port)
        delayed = _delayed(nodes, link, port) if launcher == "submitit_delayed" else None
        if delayed:
            port = port or checks.port("tcpport", delayed.tcpport)
        if link.kind == "nccl":
            require_nccl()
            link = LinkSpec("nccl", {"device": torch.cuda.current_device()})
        processes = max(1 + entry.num_workers if isinstance(entry, ParallelEnv) else 1 for entry in entries)
        settings = node_parameters(
            workers * processes + (workers > 1), delayed.collection_conf if delayed else None, slurm_kwargs
        )
        start = _launcher(launcher, settings, delayed)
        if start is LocalLauncher:
            master_addr = None
            for device in {device for some in devices for device in some}:
                require_device("device", device)

        def make_crew(engine: Engine) -> Fleet:
            # The RPC agent goes before the nodes do, or it would print a warning for each.
            close_agent = Hub(link.options).close if link.kind == "rpc" else lambda: None
            engine.resources.callback(close_agent)
            self.run_dir = make_run_dir(log_dir)
            return Fleet(
                start(self.run_dir),
                engine.on_event,
                run_dir=self.run_dir,
                port=port,
                address=master_addr,
                before_hanging_up=close_agent,
            )

        plan = Plan(
            entries,
            devices,
            topology,
            make_crew,
            supervision(max_restarts, heartbeat_timeout, fragment_timeout, startup_timeout),
            link,
            checks.choice("compression", compression, ("auto", "zstd", None)),
            lag_bound(max_policy_lag, bool(sync)),
            rule,
            min_nodes,
        )
        super().__init__(plan, policy, **options)


class DistributedDataCollector(_ClusterCollector):
    """One node for each factory, linked by a process group.

    With `sync`, every node is in each batch. Without, a batch comes from whichever node is ready.
    """

    def __init__(
        self,
        create_env_fn: Sequence[Any],
        policy: Policy | None = None,
        *,
        sync: bool = False,
        backend: str = "gloo",
        update_after_each_batch: bool = False,
        max_weight_update_interval: int | None = -1,
        **options: Any,
    ) -> None:
        rule = push_rule(update_after_each_batch, max_weight_update_interval)
        super().__init__(create_env_fn, policy, sync, _group(backend), rule, **options)


class DistributedSyncDataCollector(_ClusterCollector):
    """A sync `DistributedDataCollector` that pushes the weights before every `update_interval`-th batch."""

    def __init__(
        self,
        create_env_fn: Sequence[Any],
        policy: Policy | None = None,
        *,
        backend: str = "gloo",
        update_interval: int = 1,
        **options: Any,
    ) -> None:
        interval = checks.integer("update_interval", update_interval, 1)
        super().__init__(
            create_env_fn, policy, True, _group(backend), lambda batches, _: batches % interval == 0, **options
        )


class RPCDataCollector(_ClusterCollector):
    """A `DistributedDataCollector` linked by torch.distributed.rpc. A process can have one at a time."""

    def __init__(
        self,
        create_env_fn: Sequence[Any],
        policy: Policy | None = None,
        *,
        sync: bool = False,
        visible_devices: Sequence[Device] | None = None,
        tensorpipe_options: Mapping[str, Any] | None = None,
        update_after_each_batch: bool = False,
        max_weight_update_interval: int | None = -1,
        **options: Any,
    ) -> None:
        rule = push_rule(update_after_each_batch, max_weight_update_interval)
        link = LinkSpec("rpc", dict(tensorpipe_options or {}))
        super().__init__(create_env_fn, policy, sync, link, rule, visible_devices, **options)


def _group(backend: str) -> LinkSpec:
    return LinkSpec(checks.choice("backend", backend, ("gloo", "nccl")))


def _topology(nodes: int, workers: int, collector_class: Any, sync: bool) -> Topology:
    kind = _CLASSES.get(collector_class, collector_class) or ("single" if workers == 1 else "sync")
    if kind not in _CLASSES.values():
        choices = ", ".join(f"{cls.__name__} or {name!r}" for cls, name in _CLASSES.items())
        raise ValueError(f"collector_class must be {choices}, not {collector_class!r}")
    if kind == "single" and workers > 1:
        raise ValueError(
            f"collector_class 'single' has one worker, not num_workers_per_collector={workers}: use 'sync'"
        )
    leading = ((nodes,) if sync else ()) + ((workers,) if kind == "sync" else ())
    return Topology(workers, sync, joint=kind != "async", leading=leading)


def _per_node(name: str, value: Any, nodes: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * nodes
    if len(value) < nodes:
        raise ValueError(
            f"{name} has {len(value)} entries for {nodes} nodes: give one for each, or a single one for all"
        )
    return list(value[:nodes])


def _devices(nodes: int, workers: int, collector_kwargs: Any, visible_devices: Any) -> list[list[torch.device]]:
    devices = []
    visible = _per_node("visible_devices", visible_devices, nodes)
    for kwargs, default in zip(_per_node("collector_kwargs", collector_kwargs or {}, nodes), visible, strict=True):
        if unknown := set(kwargs) - set(_DEVICE_ARGUMENTS):
            raise ValueError(
                f"collector_kwargs takes only {', '.join(_DEVICE_ARGUMENTS)}: "
                f"pass {sorted(unknown)} to the collector itself"
            )
        if kwargs.get("device") is None and kwargs.get("devices") is None:
            devices.append([parse_device("visible_devices", default)] * workers)
        else:
            devices.append(worker_devices(kwargs.get("device"), kwargs.get("devices"), workers))
    return devices


def _delayed(nodes: int, link: LinkSpec, port: int) -> Delayed:
    if (delayed := Delayed.current) is None:
        raise ValueError(
            "launcher='submitit_delayed' works inside a function decorated with submitit_delayed_launcher: "
            "decorate this one, or use launcher='submitit'"
        )
    rpc = link.kind == "rpc"
    theirs = checks.port("tcpport", delayed.tcpport)
    for name, ours, its in (
        ("framework", "rpc" if rpc else "distributed", delayed.framework),
        ("backend", delayed.backend if rpc else link.kind, delayed.backend),
        ("num_jobs", nodes, delayed.num_jobs),
        ("tcpport", port or theirs, theirs or port),
    ):
        if ours != its:
            raise ValueError(f"submitit_delayed_launcher has {name}={its!r}, but this collector needs {name}={ours!r}")
    return delayed


def _launcher(name: str, settings: Mapping[str, Any], delayed: Delayed | None) -> Callable[[Path], Launcher]:
    if name == "srun":
        return SrunLauncher
    if delayed and (mailbox := delayed.mailbox):
        return lambda run_dir: MailboxLauncher(mailbox, run_dir, settings)
    if name == "submitit":
        if slurm.is_installed():
            return lambda run_dir: SubmititLauncher(run_dir, settings)
        log.warning("SLURM was not found, so the nodes run on this machine; launcher='mp' does that without this note")
    return LocalLauncher
