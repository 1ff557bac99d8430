"""A supervisor's end of its connection to one node."""

from __future__ import annotations

import collections
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from distcollect.process.hardware import start_thread
from distcollect.transport.channel import STALLED, Channel
from distcollect.transport.control import Control, TooLarge
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.streams import AwaitedStreams, Refused
from distcollect.transport.messages import (
    Call,
    Close,
    Closed,
    CloseFiles,
    Closing,
    Collect,
    Command,
    Credits,
    Failed,
    Heartbeat,
    Joined,
    LearnedLimits,
    Leaving,
    NodeSpec,
    Notice,
    Parcel,
    Result,
    SharedWeights,
    Weights,
)
from distcollect.transport.weights import WeightsSender
from distcollect.util.errors import LaunchError

_CLOSED = "its connection closed"


class Peer:
    """Talks to one node in two threads: one for I/O, and `thread`, which never waits on the link and notices silence.

    Args:
        control: The node's connection, on which it has proved the secret.
        spec: What the node is to run.
        on_message: Gets each message from the node, in order, with its data.
        on_end: Gets the reason why the connection ended. It runs once, when nothing more will go to `on_message`.
    """

    def __init__(
        self, control: Control, spec: NodeSpec, *, on_message: Callable[[Any], None], on_end: Callable[[str], None]
    ) -> None:
        self._control, self._spec, self._on_message, self._on_end = control, spec, on_message, on_end
        #: For the I/O thread: commands to send, messages to pass on, functions to call, and None to stop.
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._version: int | None = None
        self._weights_sender = WeightsSender()
        #: The versions that the worker may not have loaded yet, each with the credit whose answer shows that it has.
        self._lent: collections.deque[tuple[int, SharedWeights]] = collections.deque()
        self._reason: str | None = None
        self._data_bytes = self._commands_queued = self._commands_sent = 0
        self._is_over = self._has_ended = self._is_set_up = self._was_asked_to_close = False
        #: Takes the streams of its link, as they arrive.
        self.streams = AwaitedStreams()
        #: Whether any of its workers has built its env.
        self.has_joined = False
        #: What it says after `ask_to_close`, and then None when its connection ends.
        self.last_answers: queue.SimpleQueue[Closing | Notice | Closed | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="distcollect-peer", daemon=True)

    @property
    def bytes_received(self) -> int:
        return self._control.bytes_received + self._data_bytes

    def send_credits(self, credits: list[Collect], weights: Weights | SharedWeights | None) -> None:
        """Send credits in one message, behind `weights` if the node lacks them. For one thread at a time."""
        if weights is not None and weights.version != self._version:
            self._version = weights.version
            if isinstance(weights, SharedWeights):
                self._lent.append((credits[0].serial, weights))
            self._queue(weights)
        message = credits[0] if len(credits) == 1 else Credits(credits)
        if any(credit.group is not None and credit.group.pickled is not None for credit in credits):
            self._queue(message)
        else:
            self._send_small(message)

    def send(self, command: Call | CloseFiles) -> None:
        self._queue(command)

    def send_limits(self, limits: LearnedLimits) -> None:
        """For any thread."""
        self._tasks.put(functools.partial(self._control.send, limits))

    def _send_small(self, command: Collect | Credits | Close) -> None:
        if self._commands_sent < self._commands_queued:
            self._queue(command)
            return
        try:  # a few credits never fill the socket's buffer, and waking the I/O thread would cost more than sending one
            self._control.send(command)
        except OSError:
            self.hang_up(_CLOSED)

    def ask_to_close(self) -> bool:
        """Begin an orderly shutdown. Returns False if the node is in no state for one."""
        if self._reason is not None or not self._is_set_up:
            return False
        self._was_asked_to_close = True
        self._send_small(Close())
        return True

    def let_go(self, reason: str) -> None:
        """After `ask_to_close`: report the end at once, though the connection stays while the node closes its envs."""
        self._reason = self._reason or reason
        self._tasks.put(self._end)

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_end(self._reason or _CLOSED)

    def _queue(self, command: Command | Credits | Close) -> None:
        self._commands_queued += 1
        self._tasks.put(command)

    def hang_up(self, reason: str) -> None:
        """End the connection, from any thread. The first reason that is given stands."""
        self._reason = self._reason or reason
        self._control.hang_up()

    def _run(self) -> None:
        timeout = self._spec.limits.heartbeat_timeout
        channel, io_thread = None, None
        try:
            channel = self._set_up()
            io_thread = threading.Thread(target=self._work, args=(channel,), name="distcollect-io", daemon=True)
            start_thread(io_thread)
            self._is_set_up = True
            while True:
                message = self._control.receive()
                if self._was_asked_to_close and isinstance(message, Closing | Notice | Closed):
                    self.last_answers.put(message)
                elif not isinstance(message, Heartbeat):
                    self._tasks.put(message)
                if isinstance(message, Joined):
                    self.has_joined = True
                    self._control.expect_traffic(timeout)
                if channel.stalled():
                    self.hang_up(STALLED)
        except TimeoutError:
            seconds = self._control.patience
            limit = f"heartbeat_timeout={timeout:g} s" if seconds == timeout else f"{seconds:g} s during its start-up"
            self.hang_up(f"it was silent for {limit}")
        except Exception as error:
            self._fail(error)
        self.last_answers.put(None)
        try:
            if channel is not None:
                if broken_seal := channel.link.broken_seal():  # all others only saw a connection close
                    self._reason = f"its link broke ({broken_seal})"
                self._take_down(channel, io_thread if io_thread and io_thread.ident else None)
        finally:
            self.streams.close()
            self._control.close()
            self._end()

    def _set_up(self) -> Channel:
        limits = self._spec.limits
        self._control.expect_traffic(max(limits.heartbeat_timeout, 30))  # heartbeats start once the link is up
        self._on_message(self._control.receive())  # its Hello
        self._control.send(self._spec)
        settings = LinkSettings(
            spec=self._spec.link,
            timeout=limits.heartbeat_timeout,
            node_device=self._spec.workers[0].device,
            is_supervisor=True,
            streams=self.streams,
        )
        channel = Channel(self._control, settings)
        # Loading an env library from a cold file system holds the GIL, and so stops the heartbeats.
        self._control.expect_traffic(max(limits.heartbeat_timeout, limits.startup_timeout))
        return channel

    def _take_down(self, channel: Channel, io_thread: threading.Thread | None) -> None:
        channel.link.interrupt()
        if io_thread is not None:
            self._tasks.put(None)
            io_thread.join(5)
            self._is_over = True
            if channel.transferring():  # the link's library is stuck for good, and is left so
                return
            io_thread.join()
        channel.link.close()

    def _work(self, channel: Channel) -> None:
        is_broken = False
        while (task := self._tasks.get()) is not None:
            try:
                # A node's last words are worth having even if its link broke before them.
                if not self._is_over and (not is_broken or isinstance(task, Failed | Leaving)):
                    self._perform(channel, task)
            except Exception as error:
                is_broken = True
                self._fail(error)
            del task  # don't hold its memory while idle

    def _perform(self, channel: Channel, task: Any) -> None:
        if callable(task):
            task()
            return
        if isinstance(task, Command | Credits | Close):
            large = channel.link.is_direct and self._spec.is_its_own_worker  # others' parts need a buffer
            for message in self._weights_sender.parts(task, large=large) if isinstance(task, Weights) else [task]:
                channel.send(message)
            self._commands_sent += 1
            return
        message = channel.unwrap(task)
        if self._lent and isinstance(message, Result) and message.serial == self._lent[0][0]:
            self._lent.popleft()
        if not self._is_over and not self._has_ended:
            self._data_bytes += task.size if isinstance(task, Parcel) else 0
            self._on_message(message)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Refused):
            self._on_message(error.args[0])
        elif isinstance(
            error, TooLarge | MemoryError | LaunchError | ImportError
        ):  # a replacement would fare no better
            self._on_message(Failed(error=type(error), message=str(error), stage="data plane"))
        is_closed = isinstance(error, ConnectionError) or "by peer" in str(error)  # gloo has one type for all errors
        self.hang_up(_CLOSED if is_closed else f"its link broke ({' '.join(str(error).split())})")
