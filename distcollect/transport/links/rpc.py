"""The link over torch.distributed.rpc.

`init_rpc` makes one group of all members, which nobody can join once a member has been killed. So we start
the agents ourselves. Each node's is a group of one that only answers, and the learner's is told of each node as
it comes. The learner makes every call, fetching fragments and depositing weights, and one node can come or go
without the others noticing.

An agent unpickles whatever reaches its port. So that port is closed before the agent reads its first message, and the
connections between two agents each end in their own process, where a relay joins them to a stream.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed.rpc as rpc

from distcollect.compat import private_api
from distcollect.compat.distributed import RpcAgent, rpc_is_in_use
from distcollect.transport.control import Control
from distcollect.transport.links import descriptors
from distcollect.transport.links.base import Link, LinkSettings
from distcollect.transport.links.descriptors import call_deaf
from distcollect.transport.links.set_up import set_up
from distcollect.transport.links.streams import Relay, hear_rendezvous
from distcollect.transport.messages import Rendezvous
from distcollect.transport.seal import BrokenSeal
from distcollect.transport.stream import Stream, read_exactly

_NO_TIMEOUT = 0  # silence is judged on the control connection
_MAX_ID = 2**15 - 1
_INTERFACE = "TP_SOCKET_IFNAME"
#: Of one TensorPipe pipe: for descriptors, for their replies, and for tensors.
_CONNECTIONS = 3
_LENGTH = struct.Struct("=Q")  # what each of TensorPipe's messages begins with


def _start_agent(name: str, options: dict[str, Any], *, connections: int) -> tuple[RpcAgent, list[socket.socket]]:
    """An agent that nobody can call, and the only connections to it."""
    made: list[socket.socket] = []

    def close_port(address: str) -> None:
        host, _, port = address.rpartition(":")
        made.extend(descriptors.keep_own_connections((host, int(port)), connections))

    with contextlib.ExitStack() as restore:
        if _INTERFACE in os.environ:
            restore.callback(os.environ.__setitem__, _INTERFACE, os.environ[_INTERFACE])
        else:
            restore.callback(os.environ.pop, _INTERFACE)
        os.environ[_INTERFACE] = "lo"
        # Until its port is closed, an agent answers a greeting, and a false length in one ends the process. So a caller
        # who gets in costs a node a restart. The learner's agent only makes calls, and need never hear one.
        start = (lambda call: call()) if connections else call_deaf
        return RpcAgent(name, options, start=start, before_reading=close_port), made


def _pass_on_greeting(*, local: socket.socket, stream: Stream, named: str, instead: str) -> None:
    """The node's agent answers a greeting with its address, for the further connections. Ours must call `instead`."""
    local.settimeout(None)
    for _ in ("the caller's name", "its transports and channels"):
        length = read_exactly(local, _LENGTH.size)
        stream.write(length + read_exactly(local, *_LENGTH.unpack(length)))
    answer = bytes(stream.read(*_LENGTH.unpack(stream.read(_LENGTH.size))))
    old, new = (bytes([len(text)]) + text.encode() for text in (named, instead))
    with private_api("torch", "RPCDataCollector", ValueError):
        before, after = answer.split(old)
    local.sendall(_LENGTH.pack(len(answer := before + new + after)) + answer)


class _RelayedLink(Link):
    """What both ends have in common."""

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        super().__init__(control, settings)
        self._relays: list[Relay] = []

    def broken_seal(self) -> BrokenSeal | None:
        return next((relay.broken_seal for relay in self._relays if relay.broken_seal), None)


class Hub:
    """The learner's agent."""

    current: Hub | None = None

    def __init__(self, options: dict[str, Any]) -> None:
        if rpc_is_in_use():
            raise RuntimeError(
                "this process already uses torch.distributed.rpc, which allows one agent: "
                "shut the other RPCDataCollector down first, or use DistributedDataCollector"
            )
        self._agent, _ = _start_agent("distcollect_learner", options, connections=0)
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        Hub.current = self

    def introduce(self, address: str) -> Any:
        """The `WorkerInfo` by which to call the agent at `address`."""
        with self._lock:
            self._require_open()
            if (id := next(self._ids)) > _MAX_ID:
                raise MemoryError(f"an RPC agent can meet {_MAX_ID} nodes in its life: use DistributedDataCollector")
            return self._agent.add_peer(name=f"distcollect_link_{id}", id=id, address=address)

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


class LearnerRpcLink(_RelayedLink):
    """The learner's end, which makes every call."""

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        return options, Hub(options).close

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        if Hub.current is None:
            raise ConnectionError("the run has ended")
        super().__init__(control, settings)
        self._hub = Hub.current
        self._changed = threading.Condition()
        self._interrupted = False
        self._node: Any = None
        try:
            set_up(lambda: self._connect(control, settings), control, settings, seconds=settings.connect_timeout)
        except BaseException:
            self.interrupt()
            self.close()
            raise

    def _connect(self, control: Control, settings: LinkSettings) -> None:
        its_address = hear_rendezvous(control).value.decode()
        streams = settings.streams.open(control, count=_CONNECTIONS, variable=_INTERFACE)
        with socket.create_server(("127.0.0.1", 0)) as door:
            door.settimeout(settings.connect_timeout)
            address = "{}:{}".format(*door.getsockname())
            self._node = self._hub.introduce(address)
            greeting = self._hub.call(self._node, _greet)
            for stream in streams:
                with contextlib.ExitStack() as on_failure:
                    local = on_failure.enter_context(descriptors.accept_own(door))
                    if stream is streams[0]:
                        _pass_on_greeting(local=local, stream=stream, named=its_address, instead=address)
                    self._relays.append(Relay(local=local, stream=stream))
                    on_failure.pop_all()
        try:
            self._wait_for(greeting)
        except RuntimeError as error:
            raise self.broken_seal() or RuntimeError(f"the learner cannot reach its RPC agent: {error}") from None

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._wait_for(self._hub.call(self._node, function, *args))

    def _wait_for(self, call: Any) -> Any:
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
        for relay in self._relays:
            relay.close()
        if self._node is not None:
            # The agent frees a pipe's sockets only when a call on it fails.
            with contextlib.suppress(ConnectionError):
                self._hub.call(self._node, _greet, timeout=5)


# A node's process has one link.
_incoming: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
_outgoing: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()


def _greet() -> None:
    """A first call, which makes the agents connect."""


def _deposit(data: torch.Tensor) -> None:
    _incoming.put(data)


def _fetch() -> torch.Tensor:
    return _outgoing.get()


class NodeRpcLink(_RelayedLink):
    """A node's end, whose agent only answers."""

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        super().__init__(control, settings)
        self._agent, connections = _start_agent("distcollect_node", settings.spec.options, connections=_CONNECTIONS)
        control.send(Rendezvous(key="address", value=self._agent.address.encode()))
        streams = set_up(
            lambda: settings.streams.open(control, count=_CONNECTIONS, variable=_INTERFACE),
            control,
            settings,
            seconds=settings.connect_timeout,
        )
        self._relays = [Relay(local=local, stream=stream) for local, stream in zip(connections, streams, strict=True)]

    def send(self, data: np.ndarray) -> None:
        _outgoing.put(torch.from_numpy(data))

    def take(self, size: int, note: None) -> np.ndarray:
        return _incoming.get().numpy()
