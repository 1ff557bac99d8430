"""The control connection: pickled messages on a TCP socket whose other end has proved the run's secret."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
import threading
from typing import Any

from distcollect.forks import keep_from_forks

MAX_MESSAGE = 4 << 30
_LENGTH = struct.Struct("!Q")


class TooLarge(ValueError):
    """A message or fragment is past its stated limit."""


def check_size(what: str, size: int, limit: int) -> None:
    if not 0 <= size <= limit:
        raise TooLarge(f"{what} of {size:,} bytes is past the limit of {limit >> 30} GiB")


class Control:
    """Any thread may send; one at a time receives."""

    def __init__(self, sock: socket.socket) -> None:
        keep_from_forks(sock)
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._lock = threading.Lock()
        self.local_address: str = sock.getsockname()[0]
        self.bytes_received = 0

    def expect_traffic(self, seconds: float) -> None:
        """Make `receive` raise `TimeoutError` after this much silence, and `send` if nothing gets through."""
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, limit)

    def expect_acknowledgement(self, seconds: float) -> None:
        """Break the connection once the other host has been out of reach this long. A paused process is no loss."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(seconds * 1000), 2**31 - 1))

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        check_size("a message", len(body), MAX_MESSAGE)
        with self._lock:
            self._socket.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        check_size("a message", size, MAX_MESSAGE)
        self.bytes_received += _LENGTH.size + size
        return pickle.loads(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            try:
                count = self._socket.recv_into(view)
            except BlockingIOError:
                raise TimeoutError from None
            if not count:
                raise ConnectionError("its connection closed")
            view = view[count:]
        return data

    def hang_up(self) -> None:
        """End the connection, waking whoever waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
