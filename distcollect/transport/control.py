"""The control connection: pickled messages on a TCP socket whose other end has proved the run's secret."""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
import struct
import threading
from typing import Any

from distcollect.util.forks import keep_from_forks

MAX_MESSAGE = 4 << 30
_LENGTH = struct.Struct("!Q")
# Of Linux's struct tcp_info: tcpi_retransmits, tcpi_probes, tcpi_last_data_sent and tcpi_last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB40xI8xI")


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
        self._lock = threading.RLock()  # a signal handler may shut down, and so send, just as a credit is sent
        self.local_address: str = sock.getsockname()[0]
        self.bytes_received = 0
        #: The seconds of silence that `expect_traffic` last allowed. None means no limit.
        self.patience: float | None = None

    def expect_traffic(self, seconds: float) -> None:
        """Make `receive` raise `TimeoutError` after this much silence, and `send` if nothing gets through."""
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self.patience = seconds

    def seconds_out_of_reach(self) -> float:
        """How long the other host has left our packets unanswered. A paused process is no loss: its kernel answers."""
        # Not TCP_USER_TIMEOUT, which also breaks a connection whose reader is paused and has a full buffer.
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, unanswered_probes, ms_since_sent, ms_since_answer = _TCP_INFO.unpack(info)
        is_unanswered = unanswered_probes >= 2 or (retransmissions and ms_since_sent < ms_since_answer)
        return ms_since_answer / 1000 if is_unanswered else 0

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        check_size("a message", len(body), MAX_MESSAGE)
        with self._lock:
            self._write(_LENGTH.pack(len(body)) + body)

    def _write(self, data: bytes) -> None:
        # Not SO_SNDTIMEO: a call that sends a part waits out the whole limit, and the next call starts it again.
        view = memoryview(data)
        while view:
            try:
                view = view[self._socket.send(view, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                poller = select.poll()
                poller.register(self._socket, select.POLLOUT)
                if not poller.poll(None if self.patience is None else 1000 * self.patience):
                    raise TimeoutError from None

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

    def has_ended(self) -> bool:
        """Whether either end has hung up. This reads nothing, so another thread may be receiving."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def hang_up(self) -> None:
        """End the connection, waking whoever waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
