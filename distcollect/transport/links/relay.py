"""Carries a library's connection, which ends in this process, through a stream."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable

from distcollect.process.descendants import keep_from_forks
from distcollect.process.resources import start_thread
from distcollect.transport.seal import BrokenSeal
from distcollect.transport.stream import Stream, receive_some


class Relay:
    """Copies both ways between `local` and `stream`, in a thread for each, and ends both when either ends.

    The library so reads nothing, not even its own headers, that the other end did not write.
    """

    def __init__(self, *, local: socket.socket, stream: Stream) -> None:
        keep_from_forks(local)
        local.settimeout(None)
        self._local, self._stream = local, stream
        #: Set before the library sees its connection end, if this was the reason.
        self.broken_seal: BrokenSeal | None = None
        self._threads: list[threading.Thread] = []
        try:
            self._start(lambda: stream.write(receive_some(local)))
            self._start(lambda: local.sendall(stream.read_some()))
        except BaseException:
            self.close()
            raise

    def _start(self, copy_some: Callable[[], None]) -> None:
        start_thread(
            thread := threading.Thread(target=self._run, args=[copy_some], name="distcollect-relay", daemon=True)
        )
        self._threads.append(thread)

    def _run(self, copy_some: Callable[[], None]) -> None:
        try:
            while True:
                copy_some()
        except BrokenSeal as error:
            self.broken_seal = error.with_traceback(None)
        except (OSError, ValueError):  # closed: the library reports it, at both ends
            pass
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        self._stream.hang_up()
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads:
            thread.join()
        self._stream.close()
        self._local.close()
