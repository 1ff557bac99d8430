"""How a worker reaches its policy server: a private socket, and shared memory for all but a few bytes of a message.

Nothing here has a name. A worker makes its own pair of sockets, and passes one end through a *door*, which is another
pair that the node has handed to its processes. So no other account can connect, and nothing outlives those processes.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import struct
import time
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays
from distcollect.data.buffer import BufferLayout
from distcollect.process.descendants import keep_from_forks
from distcollect.process.devices import dump_result
from distcollect.util.memory import Segment, attach

#: Where the message's pickle starts and ends. The path of a new segment follows.
_PLACE = struct.Struct("QQ")
_LONGEST = 256
_SHORT_SECONDS = 0.0005
#: A process that was killed gives up its memory before its sockets, and its files cannot be opened meanwhile.
_DYING_SECONDS = 30
#: What one end takes of its process's open files: its socket, its segment, and a mapping of each end's segment.
DESCRIPTORS = 4


def private(sock: socket.socket) -> socket.socket:
    """A child of an env's or a policy's that held the socket would hide this process's end."""
    sock.set_inheritable(False)
    sock.settimeout(None)
    keep_from_forks(sock)
    return sock


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return private(one), private(other)


class Waiter:
    """Waits for sockets. While the waits are short it stays awake, since a CPU that has slept is slow at first."""

    def __init__(self) -> None:
        self.poller = select.poll()
        self._was_short = False

    def wait(self, seconds: float | None) -> list[tuple[int, int]]:
        """The registered descriptors that are ready, each with its events."""
        ready, short_until = [], time.perf_counter() + _SHORT_SECONDS
        while self._was_short and not (ready := self.poller.poll(0)) and time.perf_counter() < short_until:
            os.sched_yield()
        ready = ready or self.poller.poll(None if seconds is None else 1000 * seconds)
        self._was_short = time.perf_counter() < short_until
        return ready


class Pipe:
    """The two ends take turns to send. A message counts only once it is whole, so neither can wait on half of one.

    Each method raises a `ConnectionError` if the other end is gone.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._waiter = Waiter()
        self._waiter.poller.register(sock, select.POLLIN)
        self._ours: Segment | None = None
        self._theirs = np.empty(0, np.uint8)
        #: The keys, shapes and dtypes of the last arrays that were sent, and those that were received.
        self._sent_forms: list[Any] | None = None
        self.forms: list[Any] = []
        self._layout: BufferLayout[Any] = BufferLayout({})
        self._places: Arrays = {}
        self._received: Arrays = {}

    @staticmethod
    def through(door: socket.socket) -> Pipe:
        """A worker's end. If there is no server just now, the other end waits in the door for the next one."""
        ours, theirs = socket_pair()
        with theirs:
            socket.send_fds(door, [b"+"], [theirs.fileno()])
        return Pipe(ours)

    @staticmethod
    def accept(door: socket.socket) -> Pipe:
        """A server's end, once the door is readable."""
        [descriptor] = socket.recv_fds(door, 1, 1)[1]
        return Pipe(private(socket.socket(fileno=descriptor)))

    def send(self, note: tuple[Any, ...], arrays: Arrays) -> None:
        forms = [(key, each.shape, each.dtype) for key, each in arrays.items()]
        objects = {key: each for key, each in arrays.items() if each.dtype.hasobject}
        if is_new := forms != self._sent_forms:
            self._sent_forms, self._layout = forms, _layout(forms)
        pickled = pickle.dumps((tuple(note), forms if is_new else None, objects and dump_result(objects)))
        start, path = self._layout.size, b""
        end = start + len(pickled)
        if self._ours is None or end > len(self._ours.array):
            self._ours = Segment(end + end // 8 + 4096)
            path = self._ours.path.encode()
        if is_new or path:
            self._places = self._layout.views(self._ours.array)
        for key, place in self._places.items():
            place[...] = arrays[key]
        self._ours.array.data[start:end] = pickled
        self.socket.send(_PLACE.pack(start, end) + path, socket.MSG_NOSIGNAL)

    def signal(self) -> None:
        """Send a message without content, which needs no turn."""
        self.socket.send(_PLACE.pack(0, 0), socket.MSG_NOSIGNAL)

    def wait(self) -> None:
        """Until `receive` would return or raise at once."""
        self._waiter.wait(None)

    def receive(self) -> tuple[tuple[Any, ...], Arrays] | None:
        """A note and its arrays, which are valid until the next `send`. None stands for a signal."""
        if not (message := self.socket.recv(_LONGEST)):
            raise ConnectionError("its connection closed")
        (start, end), path = _PLACE.unpack_from(message), message[_PLACE.size :]
        if not end:
            return None
        if path:
            self._attach(path.decode())
        note, forms, objects = pickle.loads(self._theirs.data[start:end])
        if forms is not None or path:
            self.forms = self.forms if forms is None else forms
            self._received = _layout(self.forms).views(self._theirs)
        if not objects:
            return note, dict(self._received)
        arrays = self._received | pickle.loads(objects)
        return note, {key: arrays[key] for key, _, _ in self.forms}

    def _attach(self, path: str) -> None:
        try:
            self._theirs = attach(path)
        except OSError:
            ending = select.poll()
            ending.register(self.socket, select.POLLRDHUP)
            if ending.poll(1000 * _DYING_SECONDS):
                raise ConnectionError("its connection closed") from None
            raise


def _layout(forms: list[Any]) -> BufferLayout[Any]:
    return BufferLayout({key: (shape, dtype) for key, shape, dtype in forms if not dtype.hasobject})
