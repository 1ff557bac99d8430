"""Makes a gloo group of two ranks whose one connection is a stream.

gloo pairs with the first caller of its port, and ends the process at a header that it does not expect. So it never
takes a call, and never reads from the network between hosts. Of two ranks, the one with the higher address calls the
other. Each end is told that its peer has a lower one, where this process listens, and the stream then takes the place
of that connection.
"""

from __future__ import annotations

import contextlib
import re
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distcollect.compat.distributed import gloo_device, gloo_group
from distcollect.compat.versions import private_api
from distcollect.transport.links import descriptors
from distcollect.transport.links.deafness import call_deaf
from distcollect.transport.links.relay import Relay
from distcollect.transport.seal import RECORD_BYTES
from distcollect.transport.stream import SealedStream, Stream, read_exactly

_LOWER, _HIGHER = "127.0.0.1", "127.0.0.2"
_GREETING_BYTES = 8  # a counter, with which gloo begins a call
_PATIENCE = timedelta(seconds=30)  # for a call within this process


class _Mirror(dist.Store):
    """A store in which the peer's entry is this rank's own, with the address of `door`."""

    def __init__(self, door: descriptors.Address) -> None:
        super().__init__()
        self._door = door
        self._entries: dict[str, bytes] = {}
        self._peers_entry = b""
        #: The epoll in which gloo's thread waits.
        self.epoll: int | None = None

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = value = bytes(value)
        own = descriptors.pack((_HIGHER, 0))
        with private_api("torch", "the gloo link", ValueError):
            [port] = re.findall(re.escape(own[:2]) + b"(..)" + re.escape(own[4:]), value, re.DOTALL)
            address = _HIGHER, int.from_bytes(port, "big")
            self.epoll = descriptors.close_listener(address)
        self._peers_entry = value.replace(descriptors.pack(address), descriptors.pack(self._door))

    def get(self, key: str) -> bytes:
        return self._entries.get(key, self._peers_entry)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        """Nothing is ever awaited."""

    def check(self, keys: list[str]) -> bool:
        return True


class GlooPair:
    """Takes `stream` over. On one machine gloo gets its socket, and between hosts a relay seals what gloo writes."""

    def __init__(self, stream: Stream, *, rank: int) -> None:
        self.relay: Relay | None = None
        with socket.create_server((_LOWER, 0)) as door:
            door.settimeout(_PATIENCE.total_seconds())
            self._store = _Mirror(door.getsockname())  # the group holds only its C++ half
            device = call_deaf(lambda: gloo_device(_HIGHER))
            self.group = gloo_group(self._store, rank=rank, device=device, timeout=_PATIENCE)
            with contextlib.ExitStack() as stack:
                local = stack.enter_context(descriptors.accept_own(door))
                read_exactly(local, _GREETING_BYTES)
                [place] = descriptors.find(local=local.getpeername(), peer=door.getsockname())
                if not self._hand_over(stream, place):  # as under gVisor
                    self.relay = Relay(local=local, stream=stream)
                    stack.pop_all()

    def _hand_over(self, stream: Stream, place: int) -> bool:
        assert self._store.epoll is not None
        if not isinstance(stream, SealedStream):
            if is_done := descriptors.hand_over(stream.socket, descriptor=place, epoll=self._store.epoll):
                stream.close()
            return is_done
        ours, its = socket.socketpair()  # copies through these cost less than over TCP
        for end in (ours, its):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, RECORD_BYTES)
        with its:
            if not descriptors.hand_over(its, descriptor=place, epoll=self._store.epoll):
                ours.close()
                return False
        self.relay = Relay(local=ours, stream=stream)
        return True
