"""Waits for a link's set-up, which its library cannot interrupt."""

from __future__ import annotations

import concurrent.futures
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

from distcollect.transport.control import Control
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.messages import Heartbeat
from distcollect.util.countdown import Countdown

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
