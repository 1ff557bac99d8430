"""The link over a private gloo process group of two ranks.

gloo pairs with the first caller of its port, and ends the process at a header that it does not expect. So it never
takes a call, and never reads from the network between hosts. Of two ranks, the one with the higher address calls the
other. Each end is told that its peer has a lower one, where this process listens, and the stream then takes the place
of that connection.
"""

from __future__ import annotations

import contextlib
import re
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distcollect.compat import private_api
from distcollect.compat.distributed import gloo_device, gloo_group, gloo_options
from distcollect.transport.control import Control
from distcollect.transport.links import descriptors
from distcollect.transport.links.base import FOREVER, Link, LinkSettings
from distcollect.transport.links.descriptors import call_deaf
from distcollect.transport.links.set_up import set_up
from distcollect.transport.links.streams import Relay
from distcollect.transport.seal import RECORD_BYTES, BrokenSeal
from distcollect.transport.stream import SealedStream, Stream, read_exactly

_LOWER, _HIGHER = "127.0.0.1", "127.0.0.2"
_GREETING_BYTES = 8  # a counter, with which gloo begins a call
_PATIENCE = timedelta(seconds=30)  # for a call within this process
_DATA, _END, _RECEIPT, _UNUSED = range(4)
_NOTHING = torch.empty(0)
_ONE_WRITE = 1 << 14  # bytes that a socket takes at once, and so are never partly sent
_WORTH_A_MESSAGE = 1 << 17  # bytes whose two copies take longer than a message does
_LARGEST_BUFFER = 8 << 20


class GlooLink(Link):
    """Sends over one stream, which gloo writes and reads.

    Nothing wakes gloo's wait for a message that is partly sent, not even the peer's death. So a receiver first waits
    for an empty message that follows the data, and a supervisor for an empty receipt. A node waits on its own sends,
    and exits from another thread if need be. No transfer has a time limit, since a timeout destroys the group.
    """

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        gloo_options(devices=[], timeout=FOREVER)  # so that a torch which lacks them is refused before any job
        return super().prepare(options)

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        super().__init__(control, settings)
        self._peer = int(settings.is_supervisor)
        self._supervisor = settings.is_supervisor
        self._sending: list[Any] = []
        self._sending_lock = threading.Lock()
        self._watcher: threading.Thread | None = None
        self._send_error: RuntimeError | None = None
        [stream] = set_up(
            lambda: settings.streams.open(control, count=1, variable="GLOO_SOCKET_IFNAME"),
            control,
            settings,
            seconds=settings.connect_timeout,
        )
        self._pair = GlooPair(stream, rank=1 - self._peer)
        self._group, self._relay = self._pair.group, self._pair.relay
        self.is_direct = self._relay is None

    def send(self, data: np.ndarray) -> None:
        self._send([data])

    def send_each(self, arrays: Sequence[np.ndarray]) -> None:
        (self._send if _go_one_by_one(arrays) else super().send_each)(arrays)

    def _send(self, arrays: Sequence[np.ndarray]) -> None:
        self._finish_sending()
        if self._send_error is not None:
            raise self._send_error
        receipt = [self._group.recv([_NOTHING], self._peer, _RECEIPT)] if self._supervisor else []
        parts = [(torch.from_numpy(data), _DATA) for data in arrays] + [(_NOTHING, _END)] * _has_an_end(arrays)
        sending = receipt + [self._group.send([part], self._peer, tag) for part, tag in parts]
        with self._sending_lock:
            self._sending = sending

    def _finish_sending(self) -> None:
        with self._sending_lock:  # a second wait for the same message would never return
            try:
                while self._sending and self._send_error is None:
                    self._sending[0].wait(FOREVER)
                    del self._sending[0]
            except RuntimeError as error:
                self._send_error = error

    def is_sending(self) -> bool:
        # gloo cannot be polled: a message counts as complete only once a thread has waited for it.
        if self._sending and self._send_error is None and not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._finish_sending, name="distcollect-receipt", daemon=True)
            self._watcher.start()
        return bool(self._sending)

    def take(self, size: int, note: None) -> np.ndarray:
        self._take([data := self._memory.take(size)])
        return data

    def take_into(self, places: Sequence[np.ndarray], note: None) -> None:
        if _go_one_by_one(places):
            self._take(places)
        else:
            super().take_into(places, note)

    def _take(self, places: Sequence[np.ndarray]) -> None:
        bodies = [self._group.recv([torch.from_numpy(place)], self._peer, _DATA) for place in places]
        if _has_an_end(places):
            self._group.recv([_NOTHING], self._peer, _END).wait(FOREVER)
        for body in bodies:
            body.wait(FOREVER)
        if not self._supervisor:
            self._group.send([_NOTHING], self._peer, _RECEIPT).wait(FOREVER)

    def interrupt(self) -> None:
        # Neither abort() nor shutdown() wakes a waiting thread, but a wait that times out does.
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, _UNUSED).wait(timedelta(milliseconds=1))
        if self._relay is not None:
            self._relay.hang_up()

    def broken_seal(self) -> BrokenSeal | None:
        return self._relay.broken_seal if self._relay else None

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.join(5)
        self._sending = []
        del self._group, self._pair
        if self._relay is not None:
            self._relay.close()


def _go_one_by_one(arrays: Sequence[np.ndarray]) -> bool:
    return sum(map(len, arrays)) >= min(len(arrays) * _WORTH_A_MESSAGE, _LARGEST_BUFFER)


def _has_an_end(arrays: Sequence[np.ndarray]) -> bool:
    return sum(map(len, arrays)) > _ONE_WRITE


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
