"""What every data link offers."""

from __future__ import annotations

from typing import Any

import numpy as np

from distcollect.memory import Recycler
from distcollect.transport.control import Control
from distcollect.transport.messages import Failed, Job, Rendezvous


class Link:
    """Carries byte arrays both ways, in order. One thread at a time sends, and one at a time takes."""

    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        """Meet the other end, which does the same at the same time, over `control`."""
        self._memory = Recycler()

    def allocate(self, size: int) -> np.ndarray:
        """An array that is cheap to send."""
        return self._memory.take(size)

    def send(self, data: np.ndarray) -> Any:
        """Start sending `data`, which nobody may edit any more. Returns a note for the other end's `take`."""
        raise NotImplementedError

    def take(self, size: int, note: Any) -> np.ndarray:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make waiting and later calls raise. Any thread may call this."""

    def close(self) -> None:
        """Free the link once no other thread uses it."""


class Refused(Exception):
    """The other end could not set up its side of the link."""


def hear_rendezvous(control: Control) -> Rendezvous:
    message = control.receive()
    if isinstance(message, Failed):
        raise Refused(message)
    assert isinstance(message, Rendezvous)
    return message
