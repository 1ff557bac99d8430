"""Chooses the network interface of one end of a gloo link."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import logging
import os
import socket
from typing import Any

import torch.distributed as dist

from distcollect.util import compat
from distcollect.util.errors import LaunchError

log = logging.getLogger("distcollect")
_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_device(store: dist.Store, *, control_address: str, is_supervisor: bool) -> Any:
    """gloo's device for this end, agreed with the other end through `store`.

    It is the first interface in GLOO_SOCKET_IFNAME that this host has. With none listed, it is the address of the
    control connection: left alone, gloo would take whatever the host's name resolves to, 127.0.1.1 included.
    """
    if ipaddress.ip_address(control_address).is_loopback:  # a local run never listens on the network
        return compat.gloo_device(hostname=control_address)
    # "lo" is meant for the user's own process group on one host, and could never reach a node.
    names = [name for part in os.environ.get(_VARIABLE, "").split(",") if (name := part.strip()) not in ("", "lo")]
    device = _first_device(names)
    ours = {"host": socket.gethostname(), "names": names, "is_missing": bool(names) and device is None}
    store.set(f"interface/{is_supervisor}", json.dumps(ours))
    theirs = json.loads(store.get(f"interface/{not is_supervisor}"))
    supervisor, node = (ours, theirs) if is_supervisor else (theirs, ours)

    if node["is_missing"] and not supervisor["is_missing"] and node["names"] == supervisor["names"]:
        # The node only inherited the learner's variable. Both ends change, as they must be on one network.
        if is_supervisor:
            log.warning("%s, so its link uses the control connection's network", _describe_missing(node))
        device = None
    elif supervisor["is_missing"] or node["is_missing"]:
        problem = _describe_missing(supervisor if supervisor["is_missing"] else node)
        raise LaunchError(f"{problem}: list one that `ip -brief address` shows there, or unset it", stage="data plane")
    return device or compat.gloo_device(hostname=control_address)


def _first_device(names: list[str]) -> Any:
    for name in names:
        with contextlib.suppress(RuntimeError):  # there is no such interface, or it has no address
            return compat.gloo_device(interface=name)
    return None


def _describe_missing(end: dict[str, Any]) -> str:
    return f"{_VARIABLE}={','.join(end['names'])} names no interface that has an address on {end['host']}"
