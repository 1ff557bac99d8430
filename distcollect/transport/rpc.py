"""The link over torch.distributed.rpc.

A process has one RPC agent, and nobody can join an RPC group whose members have met. So the learner's agent
is a group of one that only answers, and each node's agent is told that it and the learner make a group of two.
Nodes make every call: they push fragments and fetch weights. One can come or go without the others noticing.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.autograd
import torch.distributed.rpc

from distcollect.errors import LaunchError
from distcollect.transport.control import Control
from distcollect.transport.link import Link, hear_rendezvous
from distcollect.transport.messages import Job, Rendezvous

rpc: Any = dist.rpc
_LEARNER = "distcollect_learner"
_NO_TIMEOUT = 0  # silence is judged on the control connection
_SIOCGIFADDR = 0x8915


def backend_options(given: dict[str, Any]) -> Any:
    # One port, where the defaults open 18.
    defaults = {"num_worker_threads": 4, "_transports": ["uv"], "_channels": ["basic"]}
    try:
        return rpc.TensorPipeRpcBackendOptions(**(defaults | given))
    except TypeError as error:
        raise ValueError(
            f"tensorpipe_options={given} is not valid ({error}): try {{'num_worker_threads': 8}}"
        ) from None


def _start_agent(store: dist.Store, name: str, rank: int, address: str, options: dict[str, Any]) -> None:
    """What `init_rpc` does, less the barriers and the process group that would tie all members together."""
    with contextlib.suppress(RuntimeError):  # done already, under another rank
        dist.autograd._init(rank)
    with _interface_of(address):
        agent = rpc.TensorPipeAgent(store, name, rank, rank + 1, backend_options(options), {}, [])
        rpc.api._init_rpc_states(agent)


@contextlib.contextmanager
def _interface_of(address: str) -> Iterator[None]:
    """Left alone, TensorPipe binds to whatever the host's name resolves to, 127.0.1.1 included."""
    if "TP_SOCKET_IFNAME" in os.environ:
        yield
        return
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                if (
                    socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
                    == address
                ):
                    os.environ["TP_SOCKET_IFNAME"] = name
    try:
        yield
    finally:
        os.environ.pop("TP_SOCKET_IFNAME", None)


class Hub:
    """The learner's agent. It starts when the first node calls, on the interface that this node came through."""

    current: Hub | None = None

    def __init__(self, options: dict[str, Any]) -> None:
        if Hub.current is not None or rpc.api._is_current_rpc_agent_set():
            raise RuntimeError(
                "this process already uses torch.distributed.rpc, which allows one agent: "
                "shut the other RPCDataCollector down first, or use DistributedDataCollector"
            )
        backend_options(options)
        self._options = options
        self._lock = threading.Lock()
        self._entries: dict[str, bytes] = {}
        self.links: dict[str, LearnerRpcLink] = {}
        Hub.current = self

    def entries(self, address: str) -> dict[str, bytes]:
        """The store entries by which a node's agent finds this one."""
        with self._lock:
            if Hub.current is not self:
                raise ConnectionError("the run has ended")
            if not self._entries:
                store = dist.HashStore()
                _start_agent(store, _LEARNER, 0, address, self._options)
                self._entries = {key: store.get(key) for key in ("names/0", f"addrs/{_LEARNER}")}
            return self._entries

    def close(self) -> None:
        with self._lock:
            if Hub.current is self:
                if self._entries:
                    rpc.api._get_current_rpc_agent().join(shutdown=True)  # alone in its group, it waits for nobody
                    rpc.shutdown(graceful=False)
                Hub.current = None


class LearnerRpcLink(Link):
    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        assert Hub.current is not None
        self._hub = Hub.current
        self._token = secrets.token_hex(16)
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._inbox: dict[int, torch.Tensor] = {}
        self._outbox: dict[int, torch.Tensor] = {}
        self._interrupted = False
        control.send(Rendezvous(self._token, pickle.dumps(self._hub.entries(control.local_address))))
        self._hub.links[self._token] = self
        try:
            hear_rendezvous(control)
        except BaseException:
            self.close()
            raise

    def send(self, data: np.ndarray) -> int:
        number = next(self._numbers)
        self._outbox[number] = torch.from_numpy(data)
        return number

    def take(self, size: int, note: int) -> np.ndarray:
        with self._changed:
            self._changed.wait_for(lambda: note in self._inbox or self._interrupted)
            if note not in self._inbox:
                raise ConnectionError("the link was closed")
            return self._inbox.pop(note).numpy()

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        del self._hub.links[self._token]


def _link(token: str) -> LearnerRpcLink:
    assert Hub.current is not None
    return Hub.current.links[token]


def _deposit(token: str, number: int, data: torch.Tensor) -> None:
    link = _link(token)
    with link._changed:
        link._inbox[number] = data
        link._changed.notify_all()


def _fetch(token: str, number: int) -> torch.Tensor:
    return _link(token)._outbox.pop(number)


def _greet(token: str) -> None:
    _link(token)


class NodeRpcLink(Link):
    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        super().__init__(control, job, supervisor)
        self._control = control
        self._numbers = itertools.count()
        offer = hear_rendezvous(control)
        self._token = offer.key
        store = dist.HashStore()
        entries = pickle.loads(offer.value)
        for key, value in entries.items():
            store.set(key, value)
        # Nobody calls a node, so its port stays on loopback.
        _start_agent(store, f"distcollect_node_{os.getpid()}", 1, "127.0.0.1", job.link.options)
        try:
            rpc.rpc_sync(_LEARNER, _greet, (self._token,), timeout=20)
        except RuntimeError as error:
            raise LaunchError(
                f"cannot reach the learner's RPC agent at {entries[f'addrs/{_LEARNER}'].decode()} ({error}): "
                "set TP_SOCKET_IFNAME, before the learner starts, to an interface that nodes can reach"
            ) from None
        control.send(Rendezvous(self._token, b""))

    def send(self, data: np.ndarray) -> int:
        number = next(self._numbers)
        call = rpc.rpc_async(_LEARNER, _deposit, (self._token, number, torch.from_numpy(data)), timeout=_NO_TIMEOUT)
        call.add_done_callback(self._check)
        return number

    def _check(self, call: Any) -> None:
        try:
            call.wait()
        except Exception:  # or the learner would wait for this fragment for ever
            self._control.hang_up()

    def take(self, size: int, note: int) -> np.ndarray:
        data: np.ndarray = rpc.rpc_sync(_LEARNER, _fetch, (self._token, note), timeout=_NO_TIMEOUT).numpy()
        return data
