"""A control connection and its link, as one stream of messages."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from distcollect.data.fragment import NO_DATA
from distcollect.transport.control import Control, check_size
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.table import open_link
from distcollect.transport.messages import Bundle, Fragment, Parcel, WeightsPart
from distcollect.transport.weights import new_places
from distcollect.util.waiting import Countdown

#: The limit for one fragment, packed or unpacked.
MAX_DATA = 32 << 30
_SLOWEST = 250_000  # bytes a second, below which a link counts as stalled
STALLED = "its data link stalled"


def _with_bytes(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array for array in arrays if len(array)]


class Channel:
    """Sends a message's `data` over the link, and the rest of it over the control connection, as a `Parcel`.

    Only the supervisor times transfers, in both directions: a node cannot tell a stalled link from a paused learner.
    """

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        self.control = control
        self.link = open_link(control, settings)
        self._settings = settings
        self._send_lock = threading.Lock()
        #: The time left for each call to the link that is under way, by the thread that makes it.
        self._calls: dict[int, Countdown] = {}
        #: The time left for the last data sent to arrive.
        self._delivery: Countdown | None = None
        self._last_size = 0

    def transferring(self) -> bool:
        """Whether a thread of the supervisor's is inside a call to the link."""
        return bool(self._calls)

    def stalled(self) -> bool:
        """Whether a transfer is overdue. A link can go silent by itself, as when a firewall forgets it.

        The supervisor calls this about once a second, or more often. Time in which it could not does not count. On a
        node the answer is always False.
        """
        if self.link.awaits_its_turn():
            return False
        if any(call.expired() for call in list(self._calls.values())):
            return True
        return (delivery := self._delivery) is not None and self.link.is_sending() and delivery.expired()

    def send(self, message: Any) -> None:
        if not isinstance(message, Fragment | Bundle | WeightsPart):
            self.control.send(message)
            return
        arrays = _with_bytes(message.data if isinstance(message, WeightsPart) else [message.data])
        size, bare = sum(map(len, arrays)), dataclasses.replace(message, data=None)  # type: ignore[arg-type]
        check_size("a fragment", size, MAX_DATA)
        with self._send_lock:
            note = None
            if size:
                # The link may first wait for the data that was sent before.
                note = self._timed(size + self._last_size, self.link.send_each, arrays)
                self._last_size = size
                self._delivery = self._time_limit(size)
            self.control.send(Parcel(message=bare, size=size, note=note))

    def unwrap(self, message: Any, places: Callable[[WeightsPart], list[np.ndarray]] = new_places) -> Any:
        """A message from the control connection, with its data. Parcels must be unwrapped in order.

        `places` says where the pieces of weights are to be written.
        """
        if not isinstance(message, Parcel):
            return message
        size, bare = message.size, message.message
        check_size("a fragment", size, MAX_DATA)
        if not isinstance(bare, WeightsPart):
            return dataclasses.replace(
                bare, data=self._timed(size, self.link.take, size, message.note) if size else NO_DATA
            )
        data = places(bare)
        if size:
            self._timed(size, self.link.take_into, _with_bytes(data), message.note)
        return dataclasses.replace(bare, data=data)

    def _time_limit(self, size: int) -> Countdown | None:
        return Countdown(self._settings.timeout + size / _SLOWEST) if self._settings.is_supervisor else None

    def _timed(self, size: int, transfer: Callable[..., Any], *args: Any) -> Any:
        if (time_limit := self._time_limit(size)) is None:
            return transfer(*args)
        self._calls[threading.get_ident()] = time_limit
        try:
            return transfer(*args)
        finally:
            del self._calls[threading.get_ident()]
