"""The plans for one machine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from distcollect.arguments.options import WorkerOptions
from distcollect.arguments.torchrl_names import collect_options, worker_devices
from distcollect.collectors.plan import Plan, entry_list
from distcollect.envs.batch import as_factory
from distcollect.envs.creator import is_env, one_each
from distcollect.launch.local import LocalLauncher
from distcollect.learner.versions import PushRule
from distcollect.node.in_process import InProcessPool
from distcollect.node.served_fleet import ServedFleet
from distcollect.process.hardware import parse_device, require_device
from distcollect.supervise.fleet import Fleet
from distcollect.transport.messages import Event, LinkSpec


class InProcessPlan(Plan):
    """One worker, in the script's thread."""

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> InProcessPlan:
        options = collect_options(arguments, workers=1)
        [entry] = one_each("create_env_fn", arguments["create_env_fn"], 1)
        device = require_device("device", parse_device("device", arguments["device"]))
        is_built = is_env(as_factory(entry))
        if is_built and options.create_env_kwargs:
            raise ValueError("create_env_kwargs needs a factory as create_env_fn, not an env that is already built")
        factory = (lambda: entry) if is_built else entry
        return InProcessPlan(entries=[factory], devices=[[device]], sync=True, collect=options)

    def make_pool(self, emit: Callable[[Event], None], *, defers_blame: bool) -> InProcessPool:
        return InProcessPool(emit=emit, device=self.devices[0][0])


class LocalPlan(Plan):
    """Each worker is a node of its own, which the learner supervises directly, over shared memory."""

    @staticmethod
    def of(arguments: Mapping[str, Any], *, sync: bool) -> LocalPlan:
        entries = entry_list(arguments["create_env_fn"])
        return LocalPlan(
            entries=entries,
            collect=collect_options(arguments, workers=len(entries)),
            workers=WorkerOptions.take(arguments),
            devices=[[require_device("device", each)] for each in worker_devices(arguments, workers=len(entries))],
            sync=sync,
            push_rule=PushRule.of(arguments),
            link=LinkSpec("shm"),
        )

    def make_pool(self, emit: Callable[[Event], None], *, defers_blame: bool) -> Fleet:
        served = functools.partial(ServedFleet, max_server_restarts=self.workers.max_restarts)
        return (served if self.collect.is_served else Fleet)(
            launcher=LocalLauncher(None),
            emit=emit,
            of_workers=True,
            max_restarts=self.workers.max_restarts,
            startup_timeout=self.workers.startup_timeout,
            defers_blame=defers_blame,
        )
