"""The collectors for one machine."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from distcollect.collectors.base import BaseCollector, Plan, entry_list, lag_bound, push_rule, supervision
from distcollect.collectors.engine import Engine, Topology
from distcollect.envs.creator import is_env, one_each
from distcollect.envs.serial import as_factory
from distcollect.errors import WorkerError
from distcollect.fleet import Fleet
from distcollect.hardware import parse_device, require_device
from distcollect.launch.local import LocalLauncher
from distcollect.memory import Recycler
from distcollect.policies import Policy
from distcollect.seeding import PrivateGenerators
from distcollect.specs import Device
from distcollect.transport.messages import Job, LinkSpec, Order
from distcollect.worker import Worker


class _InProcess:
    """A crew of one worker, which runs in the caller's thread and leaves the caller's random streams alone."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self._emit = engine.on_event
        self._generators = PrivateGenerators(device)
        self._worker: Worker | None = None

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            with self._generators:
                yield
        except Exception as error:
            raise WorkerError(f"worker 0 (in this process) failed: {traceback.format_exc()}") from error

    def add(self, jobs: list[Job]) -> None:
        with self._user_code():
            self._worker = Worker(jobs[0], self._emit, Recycler(keep=1).take)

    def send(self, order: Order) -> None:
        assert self._worker is not None
        with self._user_code():
            self._worker.send(order)

    def describe(self, busy: set[int]) -> str:
        return "the worker in this process"

    def bytes_received(self) -> int:
        return 0

    def report(self) -> list[dict[str, Any]]:
        state = "running" if self._worker else "stopped"
        return [{"host": socket.gethostname(), "pid": os.getpid(), "job_id": None, "state": state}]

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


class SyncDataCollector(BaseCollector):
    """Collects in this process. `create_env_fn` is one factory, or an env. Batches are `[B, T]`."""

    def __init__(
        self, create_env_fn: Any, policy: Policy | None = None, *, device: Device = "cpu", **options: Any
    ) -> None:
        [entry] = one_each("create_env_fn", create_env_fn, 1)
        on = require_device("device", parse_device("device", device))
        built = is_env(as_factory(entry))
        if built and options.get("create_env_kwargs"):
            raise ValueError("create_env_kwargs needs a factory as create_env_fn, not an env that is already built")
        topology = Topology(workers=1, sync=True, joint=True, leading=())
        plan = Plan([(lambda: entry) if built else entry], [[on]], topology, lambda engine: _InProcess(engine, on))
        super().__init__(plan, policy, **options)


class _MultiCollector(BaseCollector):
    _SYNC: bool

    def __init__(
        self,
        create_env_fn: Sequence[Any],
        policy: Policy | None = None,
        *,
        device: Device | Sequence[Device] = None,
        devices: Device | Sequence[Device] = None,
        storing_devices: Device | Sequence[Device] = None,
        update_after_each_batch: bool = False,
        max_weight_update_interval: int | None = -1,
        max_policy_lag: int | None = None,
        max_restarts: int = 3,
        heartbeat_timeout: float = 30,
        fragment_timeout: float | None = None,
        startup_timeout: float = 300,
        **options: Any,
    ) -> None:
        entries = entry_list(create_env_fn)
        if storing_devices is not None:
            stores = {
                parse_device("storing_devices", each)
                for each in one_each("storing_devices", storing_devices, len(entries))
            }
            if len(stores) > 1 or options.setdefault("storing_device", *stores) not in (*stores, *map(str, stores)):
                raise ValueError(
                    f"batches are delivered on one device, so give one, not storing_devices={storing_devices!r}"
                )
        plan = Plan(
            entries,
            [[require_device("device", on)] for on in worker_devices(device, devices, len(entries))],
            Topology(workers=1, sync=self._SYNC, joint=True, leading=(len(entries),) if self._SYNC else ()),
            lambda engine: Fleet(LocalLauncher(None), engine.on_event, noun="worker"),
            supervision(max_restarts, heartbeat_timeout, fragment_timeout, startup_timeout),
            LinkSpec("shm"),
            max_lag=lag_bound(max_policy_lag, self._SYNC),
            push_rule=push_rule(update_after_each_batch, max_weight_update_interval),
        )
        super().__init__(plan, policy, **options)


class MultiSyncDataCollector(_MultiCollector):
    """One worker process for each factory, all in each batch: `[W, B, T]`."""

    _SYNC = True


class MultiaSyncDataCollector(_MultiCollector):
    """One worker process for each factory. Each batch is one worker's fragment, `[B, T]`, as it is ready."""

    _SYNC = False


def worker_devices(device: Any, devices: Any, count: int) -> list[torch.device]:
    if device is not None and devices is not None:
        raise ValueError("device and devices mean the same: give one of them")
    name, value = ("device", device) if devices is None else ("devices", devices)
    return [parse_device(name, each) for each in one_each(name, value, count)]
