"""The link over torch.distributed.rpc.

`init_rpc` makes one group of all members, which nobody can join once a member has been killed. So we start
the agents ourselves. Each node's is a group of one that only answers, and the learner's is told of each node as
it comes. The learner makes every call, fetching fragments and depositing weights, and one node can come or go
without the others noticing.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import itertools
import logging
import os
import queue
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.rpc as rpc

from distcollect.transport.control import Control
from distcollect.transport.links.base import Link, LinkSettings, hear_rendezvous
from distcollect.transport.links.set_up import set_up
from distcollect.transport.messages import Rendezvous
from distcollect.util import compat

log = logging.getLogger("distcollect")
_NO_TIMEOUT = 0  # silence is judged on the control connection
_SIOCGIFADDR = 0x8915
# In the kernel's tables of TCP sockets: the columns with the two addresses, and two of the states.
_OUR_END, _THEIR_END = 1, 2
_LISTENING, _ESTABLISHED = "0A", "01"
_MAX_ID = 2**15 - 1


def _start_agent(name: str, address: str, options: dict[str, Any]) -> compat.RpcAgent:
    with contextlib.ExitStack() as restore:
        # Left alone, TensorPipe binds to whatever the host's name resolves to, 127.0.1.1 included.
        if "TP_SOCKET_IFNAME" not in os.environ and (interface := _interface_of(address)):
            os.environ["TP_SOCKET_IFNAME"] = interface
            restore.callback(os.environ.pop, "TP_SOCKET_IFNAME")
        return compat.RpcAgent(name, options)


def _interface_of(address: str) -> str | None:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _stop_listening(url: str) -> None:
    """Close an agent's port, on which anybody could run code. TensorPipe has no call for that."""
    try:
        descriptors = _listeners(url)
        for descriptor in descriptors:
            with socket.socket() as unused:
                os.dup2(unused.fileno(), descriptor, inheritable=False)  # the agent closes this one later
        problem = None if descriptors else "its socket was not found"
    except (OSError, ValueError) as error:
        problem = str(error)
    if problem:
        log.warning(
            "the RPC agent still listens at %s (%s), and whoever can reach that can run code as you: "
            "DistributedDataCollector has no such port",
            url,
            problem,
        )


def _disconnect_from(url: str) -> None:
    """Break our connections to an agent. If its host was cut off when it ended, they would stay open for good."""
    with contextlib.suppress(OSError, ValueError):
        for descriptor in _sockets(url, end=_THEIR_END, state=_ESTABLISHED):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                if url.endswith(f":{connection.getpeername()[1]}"):  # or the descriptor has been reused meanwhile
                    connection.shutdown(socket.SHUT_RDWR)


def _listeners(url: str) -> list[int]:
    return _sockets(url, end=_OUR_END, state=_LISTENING)


def _sockets(url: str, *, end: int, state: str) -> list[int]:
    """This process's file descriptors with an end at a URL such as "uv://10.0.0.1:4000" or "uv://[::1]:4000"."""
    scheme, _, address = url.partition("://")
    if scheme != "uv":
        raise ValueError(f"only the port of the 'uv' transport can be closed, and tensorpipe_options chose {scheme!r}")
    host, _, port = address.rpartition(":")
    ip = ipaddress.ip_address(host.strip("[]"))
    # The kernel's tables show an address as 32-bit words, in this machine's byte order.
    wanted = "".join(f"{word:08X}" for [word] in struct.iter_unpack("=I", ip.packed)) + f":{int(port):04X}"
    table = Path("/proc/self/net", "tcp" if ip.version == 4 else "tcp6").read_text()
    rows = (line.split() for line in table.splitlines())
    sockets = [f"socket:[{row[9]}]" for row in rows if row[end] == wanted and row[3] == state]
    descriptors = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            if os.readlink(path) in sockets:
                descriptors.append(int(path.name))
    return descriptors


class Hub:
    """The learner's agent."""

    current: Hub | None = None

    def __init__(self, options: dict[str, Any]) -> None:
        if compat.rpc_is_in_use():
            raise RuntimeError(
                "this process already uses torch.distributed.rpc, which allows one agent: "
                "shut the other RPCDataCollector down first, or use DistributedDataCollector"
            )
        self._agent = _start_agent("distcollect_learner", "127.0.0.1", options)
        _stop_listening(self._agent.url)
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        Hub.current = self

    def introduce(self, url: str) -> Any:
        """The `WorkerInfo` by which to call the agent at `url`."""
        with self._lock:
            self._require_open()
            if (id := next(self._ids)) > _MAX_ID:
                raise MemoryError(f"an RPC agent can meet {_MAX_ID} nodes in its life: use DistributedDataCollector")
            return self._agent.add_peer(name=f"distcollect_link_{id}", id=id, url=url)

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
    """The learner's end, which makes every call."""

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        return options, Hub(options).close

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        if Hub.current is None:
            raise ConnectionError("the run has ended")
        self._hub = Hub.current
        self._changed = threading.Condition()
        self._interrupted = False
        self._url: str | None = None
        try:
            set_up(lambda: self._connect(control), control, settings, seconds=settings.connect_timeout)
        except BaseException:
            self.interrupt()
            self.close()
            raise

    def _connect(self, control: Control) -> None:
        url = hear_rendezvous(control).value.decode()
        self._node, self._url = self._hub.introduce(url), url
        try:
            self._call(_greet)
        except RuntimeError as error:
            raise RuntimeError(f"the learner cannot reach its RPC agent: {error}") from None

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        call = self._hub.call(self._node, function, *args)
        call.add_done_callback(self._notify)
        with self._changed:  # the call's own wait cannot be interrupted
            self._changed.wait_for(lambda: self._interrupted or call.done())
        if self._interrupted:
            raise ConnectionError("the link was closed")
        return call.wait()

    def _notify(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    def send(self, data: np.ndarray) -> None:
        self._call(_deposit, torch.from_numpy(data))

    def take(self, size: int, note: None) -> np.ndarray:
        data: np.ndarray = self._call(_fetch).numpy()
        return data

    def interrupt(self) -> None:
        self._interrupted = True
        self._notify()

    def close(self) -> None:
        if self._url is None:
            return
        # The agent frees a pipe's sockets only when a call on it fails.
        with contextlib.suppress(ConnectionError):
            self._hub.call(self._node, _linger, timeout=5)
        _disconnect_from(self._url)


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
    """A node's end, whose agent only answers."""

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        super().__init__(control, settings)
        self._agent = _start_agent("distcollect_node", control.local_address, settings.spec.options)
        control.send(Rendezvous(key="url", value=self._agent.url.encode()))
        set_up(_greeted.wait, control, settings, seconds=settings.connect_timeout)
        _stop_listening(self._agent.url)

    def send(self, data: np.ndarray) -> None:
        _outgoing.put(torch.from_numpy(data))

    def take(self, size: int, note: None) -> np.ndarray:
        return _incoming.get().numpy()
