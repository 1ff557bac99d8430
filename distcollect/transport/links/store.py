"""The store through which the two ends of a process group find each other."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from distcollect.transport.control import Control
from distcollect.transport.links.streams import hear_rendezvous
from distcollect.transport.messages import Rendezvous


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
