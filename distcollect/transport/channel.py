"""A control connection and its link, as one stream of messages."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from distcollect.transport.control import Control, check_size
from distcollect.transport.group import GlooLink, NcclLink
from distcollect.transport.link import Link
from distcollect.transport.messages import Fragment, Job, Parcel, Weights
from distcollect.transport.rpc import LearnerRpcLink, NodeRpcLink
from distcollect.transport.shm import ShmLink

#: The limit for a policy's weights, and for one fragment, packed or unpacked.
MAX_DATA = 32 << 30
_SLOWEST = 250_000  # bytes a second, below which a link counts as stalled
STALLED = "its data link stalled"

_LINKS: dict[str, tuple[type[Link], type[Link]]] = {  # the node's end, then the supervisor's
    "gloo": (GlooLink, GlooLink),
    "nccl": (NcclLink, NcclLink),
    "rpc": (NodeRpcLink, LearnerRpcLink),
    "shm": (ShmLink, ShmLink),
}


class Channel:
    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        self.control = control
        self.link = _LINKS[job.link.kind][supervisor](control, job, supervisor)
        self._lock = threading.Lock()
        self._supervisor, self._timeout = supervisor, job.limits.heartbeat_timeout
        self._deadline = math.inf

    def transferring(self) -> bool:
        return self._deadline < math.inf

    def stalled(self) -> bool:
        """Whether a transfer is overdue. A link can go silent by itself, as when a firewall forgets it."""
        return time.monotonic() > self._deadline

    def _timed(self, size: int, transfer: Callable[..., Any], *args: Any) -> Any:
        self._deadline = time.monotonic() + self._timeout + size / _SLOWEST
        try:
            return transfer(*args)
        finally:
            self._deadline = math.inf

    def send(self, message: Any) -> None:
        if not isinstance(message, Fragment | Weights) or not len(message.data):
            self.control.send(message)
            return
        data, bare = message.data, dataclasses.replace(message, data=None)  # type: ignore[arg-type]
        check_size("a fragment or weight push", len(data), MAX_DATA)
        with self._lock:
            # A node's send may rightly wait for a paused learner.
            note = self._timed(len(data), self.link.send, data) if self._supervisor else self.link.send(data)
            self.control.send(Parcel(bare, len(data), note))

    def unwrap(self, message: Any) -> Any:
        """A message from the control connection, with its data. Parcels must be unwrapped in order."""
        if not isinstance(message, Parcel):
            return message
        check_size("a fragment or weight push", message.size, MAX_DATA)
        data = self._timed(message.size, self.link.take, message.size, message.note)
        return dataclasses.replace(message.message, data=data)
