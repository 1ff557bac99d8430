"""A link's set-up: the wait for it, which its library cannot interrupt, and the store by which its ends meet."""

from __future__ import annotations

import concurrent.futures
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from distcollect.transport.control import Control
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.streams import hear_rendezvous
from distcollect.transport.messages import Heartbeat, Rendezvous
from distcollect.util.waiting import Countdown

Result = TypeVar("Result")
_TICK = 0.1  # seconds


def set_up(
    connect: Callable[[], Result],
    control: Control,
    settings: LinkSettings,
    *,
    seconds: float,
    advice: str = "see the node's log",
    is_waiting: Callable[[], bool] = lambda: False,
) -> Result:
    """Call `connect` in a thread, and wait for it for as long as the control connection lasts.

    The supervisor gives up after `seconds`, with `advice`. Its own pauses do not count, nor does the time in which it
    `is_waiting` for other links. A node has no limit, since it cannot tell a paused supervisor from a broken link. If
    `connect` is given up on, its thread stays blocked for as long as the library lets it.
    """
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(connect())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the library's threads and sockets
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="distcollect-link-set-up", daemon=True)
    thread.start()
    time_limit = Countdown(seconds)
    while not _ends(thread, _TICK):
        if control.has_ended():
            if _ends(thread, 5 * _TICK):  # it may be reading the other end's reason
                break
            raise ConnectionError("its connection closed")
        if not settings.is_supervisor:
            control.send(Heartbeat())  # so that the loss of the supervisor's host ends the connection
        elif not is_waiting() and time_limit.expired():
            if place := settings.streams.awaited_at:
                advice = f"the node's call to {place} did not get through, so a firewall must open that"
            control.hang_up()  # which wakes the thread, if that is what it waits on
            raise RuntimeError(f"the {settings.spec.kind} link did not connect within {seconds:g} s: {advice}")
    return outcome.result()


def _ends(thread: threading.Thread, seconds: float) -> bool:
    thread.join(seconds)
    return not thread.is_alive()


class ControlStore(dist.Store):
    """Passes torch's rendezvous keys over the control connection, in place of an open TCPStore."""

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._control: Control | None = control
        self._entries: dict[str, bytes] = {}

    def disconnect(self) -> None:
        """Leave the control connection to the protocol, whatever torch's own threads still ask of the store."""
        self._control = None

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = value.encode() if isinstance(value, str) else bytes(value)
        if (control := self._control) is not None:
            control.send(Rendezvous(key=key, value=self._entries[key]))

    def get(self, key: str) -> bytes:
        while key not in self._entries:
            if (control := self._control) is None:
                raise RuntimeError(f"torch asked for {key!r} after the link was set up")
            entry = hear_rendezvous(control)
            self._entries[entry.key] = entry.value
        return self._entries[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)
