"""A supervisor's end of its connection to one node."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

from distcollect.transport.channel import STALLED, Channel
from distcollect.transport.control import Control, TooLarge
from distcollect.transport.link import Refused
from distcollect.transport.messages import (
    Call,
    Credit,
    Event,
    Failed,
    Heartbeat,
    Hello,
    Job,
    Joined,
    Leaving,
    Order,
    Parcel,
    Weights,
)


class Peer:
    """Two threads: a listener, which never waits on the link and so notices silence, and a clerk for all else.

    `on_end` runs last, once nothing more will be passed to `on_event`.
    """

    def __init__(
        self, control: Control, job: Job, on_event: Callable[[Event], None], on_end: Callable[[str], None]
    ) -> None:
        self._control, self._job, self._on_event, self._on_end = control, job, on_event, on_end
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._version: int | None = None
        self._reason: str | None = None
        self._data_bytes = self._queued = self._sent = 0
        self._over = self.left_as_planned = False
        self.hello: Hello | None = None
        self.thread = threading.Thread(target=self._run, name="distcollect-listener", daemon=True)

    @property
    def bytes_received(self) -> int:
        return self._control.bytes_received + self._data_bytes

    def send(self, order: Credit | Call, weights: Weights | None) -> None:
        """Send an order, behind `weights` if the node needs them for it. For one thread at a time."""
        if isinstance(order, Credit) and weights is not None and weights.version != self._version:
            self._version = weights.version
            self._queue(weights)
        if isinstance(order, Call) or self._sent < self._queued:
            self._queue(order)
            return
        try:  # a few credits never fill the socket's buffer, and waking the clerk would cost more than sending one
            self._control.send(order)
        except OSError:
            self.hang_up("its connection closed")

    def _queue(self, order: Order) -> None:
        self._queued += 1
        self._tasks.put(order)

    def hang_up(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._control.hang_up()

    def _run(self) -> None:
        timeout = self._job.limits.heartbeat_timeout
        channel = clerk = None
        try:
            self._control.expect_traffic(max(timeout, 30))  # heartbeats start once the link is up
            self.hello = self._control.receive()
            self._control.send(self._job)
            channel = Channel(self._control, self._job, supervisor=True)
            # Loading an env library from a cold file system holds the GIL, and so stops the heartbeats.
            self._control.expect_traffic(max(timeout, self._job.limits.startup_timeout))
            clerk = threading.Thread(target=self._work, args=(channel,), name="distcollect-clerk", daemon=True)
            clerk.start()
            while True:
                if not isinstance(message := self._control.receive(), Heartbeat):
                    self._tasks.put(message)
                if isinstance(message, Joined):
                    self._control.expect_traffic(timeout)
                if channel.stalled():
                    self.hang_up(STALLED)
        except TimeoutError:
            self.hang_up(f"it was silent for heartbeat_timeout={timeout:g} s")
        except Exception as error:
            self._fail(error)
        if channel is not None and clerk is not None:
            channel.link.interrupt()
            self._tasks.put(None)
            clerk.join(5)
            self._over = True
            if not channel.transferring():  # or else the link's library is stuck for good, and is left so
                clerk.join()
                channel.link.close()
        self._control.close()
        self._on_end(self._reason or "")

    def _work(self, channel: Channel) -> None:
        broken = False
        while (task := self._tasks.get()) is not None:
            try:
                if isinstance(task, Leaving):
                    self._reason, self.left_as_planned = task.reason, task.planned
                    self._control.hang_up()
                elif self._over or (broken and not isinstance(task, Failed)):
                    pass
                elif isinstance(task, Weights | Credit | Call):
                    channel.send(task)
                    self._sent += 1
                elif (event := channel.unwrap(task)) and not self._over:
                    self._on_event(event)
                    self._data_bytes += task.size if isinstance(task, Parcel) else 0
            except Exception as error:
                broken = True
                self._fail(error)
            task = event = None  # don't hold their memory while idle

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Refused):
            self._on_event(error.args[0])
        elif isinstance(error, TooLarge | MemoryError):  # a replacement would fare no better
            self._on_event(Failed(type(error), str(error)))
        closed = isinstance(error, ConnectionError) or "by peer" in str(error)
        self.hang_up("its connection closed" if closed else f"its link broke ({' '.join(str(error).split())})")
