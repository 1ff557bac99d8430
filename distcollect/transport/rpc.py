"""The link over torch.distributed.rpc.

`init_rpc` makes one group of all members, which nobody can join once a member has been killed. So we start
the agents ourselves. Each node's is a group of one that only answers, and the learner's is told of each node as
it comes. The learner makes every call, fetching fragments and depositing weights, and one node can come or go
without the others noticing.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import queue
import socket
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.autograd
import torch.distributed.rpc

from distcollect.transport.control import Control
from distcollect.transport.link import Link, hear_rendezvous
from distcollect.transport.messages import Heartbeat, Job, Rendezvous

rpc: Any = dist.rpc
_NO_TIMEOUT = 0  # silence is judged on the control connection
_SIOCGIFADDR = 0x8915
_LISTENING = "0A"
_MAX_ID = 2**15 - 1


def _backend_options(given: dict[str, Any]) -> Any:
    # One port, where the defaults open 18.
    defaults = {"num_worker_threads": 2, "_transports": ["uv"], "_channels": ["basic"]}
    try:
        return rpc.TensorPipeRpcBackendOptions(**(defaults | given))
    except TypeError:
        raise ValueError(f"tensorpipe_options={given} is not valid: try {{'num_worker_threads': 8}}") from None


def _start_agent(store: dist.Store, name: str, address: str, options: dict[str, Any]) -> tuple[Any, bytes]:
    """An agent in a dynamic group of its own, and its URL."""
    with contextlib.suppress(RuntimeError):  # the user's own init_rpc did it before, under another rank
        dist.autograd._init(0)
    with contextlib.ExitStack() as restore:
        # Left alone, TensorPipe binds to whatever the host's name resolves to, 127.0.1.1 included.
        if "TP_SOCKET_IFNAME" not in os.environ and (interface := _interface_of(address)):
            os.environ["TP_SOCKET_IFNAME"] = interface
            restore.callback(os.environ.pop, "TP_SOCKET_IFNAME")
        agent = rpc.TensorPipeAgent(store, name, 0, None, _backend_options(options), {}, [])
        rpc.api._init_rpc_states(agent)
    return agent, store.get(f"addrs/{name}")


def _interface_of(address: str) -> str | None:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _stop_listening(url: bytes) -> None:
    """Close an agent's port, on which anybody could run code. TensorPipe has no call for that."""
    host, _, port = url.decode().removeprefix("uv://").rpartition(":")
    with contextlib.suppress(OSError, ValueError):  # another transport, which the user chose
        local = f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{int(port):04X}"
        table = (line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines())
        names = [f"socket:[{row[9]}]" for row in table if row[1] == local and row[3] == _LISTENING]
        for fd in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError), socket.socket() as unused:
                if os.readlink(fd) in names:
                    os.dup2(unused.fileno(), int(fd.name), inheritable=False)  # the agent closes this one later


class Hub:
    """The learner's agent."""

    current: Hub | None = None

    def __init__(self, options: dict[str, Any]) -> None:
        if rpc.api._is_current_rpc_agent_set():
            raise RuntimeError(
                "this process already uses torch.distributed.rpc, which allows one agent: "
                "shut the other RPCDataCollector down first, or use DistributedDataCollector"
            )
        self._store = dist.HashStore()
        self._agent, url = _start_agent(self._store, "distcollect_learner", "127.0.0.1", options)
        _stop_listening(url)
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        Hub.current = self

    def introduce(self, url: bytes) -> Any:
        """The `WorkerInfo` by which to call the agent at `url`."""
        with self._lock:
            self._require_open()
            if (id := next(self._ids)) > _MAX_ID:
                raise MemoryError(f"an RPC agent can meet {_MAX_ID} nodes in its life: use DistributedDataCollector")
            node = rpc.WorkerInfo(f"distcollect_link_{id}", id)
            self._store.set(f"addrs/{node.name}", url.decode())
            self._agent._update_group_membership(node, [], {}, True)
            return node

    def call(self, node: Any, function: Callable[..., Any], *args: Any, timeout: float = _NO_TIMEOUT) -> Any:
        with self._lock:
            self._require_open()
            return rpc.rpc_async(node, function, args, timeout=timeout)

    def _require_open(self) -> None:
        if Hub.current is not self:
            raise ConnectionError("the run has ended")

    def close(self) -> None:
        with self._lock:
            if Hub.current is self:
                Hub.current = None
                rpc.shutdown(graceful=False)


class LearnerRpcLink(Link):
    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        if Hub.current is None:
            raise ConnectionError("the run has ended")
        self._hub = Hub.current
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._node = self._hub.introduce(hear_rendezvous(control).value)
        try:
            self._call(_greet, timeout=min(max(job.limits.heartbeat_timeout, 10), 60))
        except RuntimeError as error:
            raise RuntimeError(f"the learner cannot reach its RPC agent: {error}") from None

    def _call(self, function: Callable[..., Any], *args: Any, timeout: float = _NO_TIMEOUT) -> Any:
        call = self._hub.call(self._node, function, *args, timeout=timeout)
        call.add_done_callback(lambda _: self._finished.put(True))
        if not self._finished.get():
            self.interrupt()
            raise ConnectionError("the link was closed")
        return call.wait()

    def send(self, data: np.ndarray) -> None:
        self._call(_deposit, torch.from_numpy(data))

    def take(self, size: int, note: None) -> np.ndarray:
        data: np.ndarray = self._call(_fetch).numpy()
        return data

    def interrupt(self) -> None:
        self._finished.put(False)

    def close(self) -> None:
        # The agent frees a pipe's sockets only when a call on it fails.
        with contextlib.suppress(ConnectionError):
            self._hub.call(self._node, _linger, timeout=5)


# A node's process has one link.
_incoming: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
_outgoing: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
_greeted = threading.Event()


def _greet() -> None:
    _greeted.set()


def _deposit(data: torch.Tensor) -> None:
    _incoming.put(data)


def _fetch() -> torch.Tensor:
    return _outgoing.get()


def _linger() -> None:
    threading.Event().wait()


class NodeRpcLink(Link):
    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        super().__init__(control, job, supervisor)
        self._store = dist.HashStore()
        _, url = _start_agent(self._store, "distcollect_node", control.local_address, job.link.options)
        control.send(Rendezvous("url", url))
        while not _greeted.wait(0.5):
            control.send(Heartbeat())  # raises once the learner has given up
        _stop_listening(url)

    def send(self, data: np.ndarray) -> None:
        _outgoing.put(torch.from_numpy(data))

    def take(self, size: int, note: None) -> np.ndarray:
        return _incoming.get().numpy()
