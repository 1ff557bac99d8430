"""A TCP connection whose other end has proved the run's secret. Between hosts it is sealed."""

from __future__ import annotations

import contextlib
import select
import socket
import struct

from distcollect.process.descendants import keep_from_forks
from distcollect.transport.seal import RECORD_BYTES, TAG_BYTES, Keys
from distcollect.util.memory import Recycler

_LENGTH = struct.Struct("!I")
_HEADER_BYTES = _LENGTH.size + TAG_BYTES
_NOTHING = memoryview(b"")
#: Shared, so that an idle connection holds no buffer.
_memory = Recycler(keep=8)


def _buffer(size: int) -> memoryview:
    return _memory.take(size).data


def receive_some(sock: socket.socket) -> memoryview:
    """Wait for bytes, and return those that have arrived, up to a record's worth."""
    _wait_until(sock, select.POLLIN, None)
    buffer = _buffer(RECORD_BYTES)
    if not (count := sock.recv_into(buffer)):
        raise ConnectionError("its connection closed")
    return buffer[:count]


def read_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionError("its connection closed")
        data += more
    return data


def _wait_until(sock: socket.socket, event: int, seconds: float | None) -> None:
    poller = select.poll()
    poller.register(sock, event)
    if not poller.poll(None if seconds is None else 1000 * seconds):
        raise TimeoutError


class Stream:
    """One thread at a time writes, and one at a time reads."""

    def __init__(self, sock: socket.socket, keys: Keys) -> None:
        keep_from_forks(sock)
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.keys = sock, keys
        self.peer_address: str = sock.getpeername()[0]
        #: The seconds of silence that `expect_traffic` last allowed. None means no limit.
        self.patience: float | None = None

    def expect_traffic(self, seconds: float) -> None:
        """Make `read` raise `TimeoutError` after this much silence, and `write` if nothing gets through."""
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self.patience = seconds

    def write(self, data: bytes | memoryview) -> None:
        # Not SO_SNDTIMEO: a call that sends a part waits out the whole limit, and the next call starts it again.
        view = memoryview(data)
        while view:
            try:
                view = view[self.socket.send(view, 0 if self.patience is None else socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                _wait_until(self.socket, select.POLLOUT, self.patience)

    def read(self, size: int) -> memoryview:
        return self._receive(memoryview(bytearray(size)))

    def read_some(self) -> memoryview:
        """At least one byte."""
        return receive_some(self.socket)

    def _receive(self, buffer: memoryview) -> memoryview:
        view = buffer
        while view:
            try:
                count = self.socket.recv_into(view, 0, socket.MSG_WAITALL if self.patience is None else 0)
            except BlockingIOError:
                raise TimeoutError from None
            if not count:
                raise ConnectionError("its connection closed")
            view = view[count:]
        return buffer

    def hang_up(self) -> None:
        """End the connection, waking whoever waits on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class SealedStream(Stream):
    """Sends records. The length of each is sealed by itself, and so is known to be true before it is used."""

    def __init__(self, sock: socket.socket, keys: Keys) -> None:
        super().__init__(sock, keys)
        self._outgoing, self._incoming = keys.seals("stream")
        self._unread = _NOTHING

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), RECORD_BYTES):
            plain = view[start : start + RECORD_BYTES]
            record = _buffer(_HEADER_BYTES + len(plain) + TAG_BYTES)
            self._outgoing.apply(_LENGTH.pack(len(plain)), into=record[:_HEADER_BYTES])
            self._outgoing.apply(plain, into=record[_HEADER_BYTES:])
            super().write(record)

    def read(self, size: int) -> memoryview:
        data = rest = memoryview(bytearray(size))
        while rest:
            some = self.read_some()
            count = min(len(some), len(rest))
            rest[:count] = some[:count]
            rest, self._unread = rest[count:], some[count:] or _NOTHING
        return data

    def read_some(self) -> memoryview:
        some, self._unread = self._unread, _NOTHING
        return some or self._open(*_LENGTH.unpack(self._open(_LENGTH.size)))

    def _open(self, size: int) -> memoryview:
        sealed, plain = self._receive(_buffer(size + TAG_BYTES)), _buffer(size)
        self._incoming.open(sealed, into=plain)
        return plain
