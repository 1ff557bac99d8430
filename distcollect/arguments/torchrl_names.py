"""Translates the arguments that have TorchRL 0.2's names, or take its classes, into our own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from distcollect.arguments.options import CollectOptions
from distcollect.envs.creator import one_each
from distcollect.process.hardware import parse_device

_COLLECTOR_CLASSES = {
    "SyncDataCollector": "single",
    "MultiSyncDataCollector": "sync",
    "MultiaSyncDataCollector": "async",
}


def collect_options(arguments: Mapping[str, Any], *, workers: int) -> CollectOptions:
    """The checked options, with `exploration_mode` and `storing_devices` under our names."""
    options = CollectOptions.take(arguments)
    options = replace(options, exploration_type=options.exploration_mode or options.exploration_type)
    if (given := arguments.get("storing_devices")) is None:
        return options
    devices = {parse_device("storing_devices", each) for each in one_each("storing_devices", given, workers)}
    if options.storing_device != CollectOptions.storing_device:
        devices.add(parse_device("storing_device", options.storing_device))
    if len(devices) > 1:
        raise ValueError(f"batches are delivered on one device, so give one, not storing_devices={given!r}")
    return replace(options, storing_device=devices.pop())


def worker_devices(arguments: Mapping[str, Any], *, workers: int) -> list[torch.device]:
    """Each worker's, from `device` or `devices`."""
    if arguments.get("device") is not None and arguments.get("devices") is not None:
        raise ValueError("device and devices mean the same: give one of them")
    name = "device" if arguments.get("devices") is None else "devices"
    return [parse_device(name, each) for each in one_each(name, arguments.get(name), workers)]


def sharing_of(collector_class: Any, *, workers: int) -> str:
    """How a node's workers share batches: "single", "sync" or "async"."""
    is_ours = isinstance(collector_class, type) and collector_class.__module__.startswith("distcollect.")
    kind = _COLLECTOR_CLASSES.get(collector_class.__name__, collector_class) if is_ours else collector_class
    kind = kind or ("single" if workers == 1 else "sync")
    if kind not in _COLLECTOR_CLASSES.values():
        choices = ", ".join(f"{cls} or {name!r}" for cls, name in _COLLECTOR_CLASSES.items())
        raise ValueError(f"collector_class must be {choices}, not {collector_class!r}")
    if kind == "single" and workers > 1:
        raise ValueError(
            f"collector_class 'single' has one worker, not num_workers_per_collector={workers}: use 'sync'"
        )
    return str(kind)
