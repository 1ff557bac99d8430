"""The control connection: pickled messages on a stream."""

from __future__ import annotations

import pickle
import select
import socket
import struct
import threading
from typing import Any

from distcollect.transport.stream import Stream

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

    def __init__(self, stream: Stream) -> None:
        self._stream, self._socket = stream, stream.socket
        self._lock = threading.RLock()  # a signal handler may shut down, and so send, just as a credit is sent
        self._sender: int | None = None
        self.local_address, self.local_port = self._socket.getsockname()
        self.peer_address = stream.peer_address
        self.bytes_received = 0

    @property
    def patience(self) -> float | None:
        return self._stream.patience

    def expect_traffic(self, seconds: float) -> None:
        """Make `receive` raise `TimeoutError` after this much silence, and `send` if nothing gets through."""
        self._stream.expect_traffic(seconds)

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
            try:
                self._sender = threading.get_ident()
                self._stream.write(_LENGTH.pack(len(body)) + body)
            finally:
                self._sender = None

    def is_sending_in_this_thread(self) -> bool:
        """For a signal handler: an exception now would lose part of a message, and no later one could be read."""
        return self._sender == threading.get_ident()

    def receive(self) -> Any:
        (size,) = _LENGTH.unpack(self._stream.read(_LENGTH.size))
        check_size("a message", size, MAX_MESSAGE)
        self.bytes_received += _LENGTH.size + size
        return pickle.loads(self._stream.read(size))

    def has_ended(self) -> bool:
        """Whether either end has hung up. This reads nothing, so another thread may be receiving."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def hang_up(self) -> None:
        """End the connection, waking whoever waits on it."""
        self._stream.hang_up()

    def close(self) -> None:
        self._stream.close()
