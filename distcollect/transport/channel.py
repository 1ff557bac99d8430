"""A control connection and its link, as one stream of messages."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from distcollect.transport.control import Control, check_size
from distcollect.transport.group import GlooLink, NcclLink
from distcollect.transport.link import Link
from distcollect.transport.messages import Fragment, Job, Parcel, Weights
from distcollect.transport.rpc import LearnerRpcLink, NodeRpcLink
from distcollect.transport.shm import ShmLink

#: The limit for a policy's weights, and for one fragment, packed or unpacked.
MAX_DATA = 32 << 30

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

    def send(self, message: Any) -> None:
        if not isinstance(message, Fragment | Weights) or not len(message.data):
            self.control.send(message)
            return
        check_size("a fragment or weight push", len(message.data), MAX_DATA)
        bare: Any = dataclasses.replace(message, data=None)  # type: ignore[arg-type]
        with self._lock:
            self.control.send(Parcel(bare, len(message.data), self.link.send(message.data)))

    def unwrap(self, message: Any) -> Any:
        """A message from the control connection, with its data. Parcels must be unwrapped in order."""
        if not isinstance(message, Parcel):
            return message
        check_size("a fragment or weight push", message.size, MAX_DATA)
        return dataclasses.replace(message.message, data=self.link.take(message.size, message.note))
