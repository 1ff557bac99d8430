"""What every data link offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from distcollect.transport.control import Control
from distcollect.transport.links.streams import Streams
from distcollect.transport.messages import LinkSpec
from distcollect.transport.seal import BrokenSeal
from distcollect.util.memory import Recycler

#: The time limit given to torch. Silence is judged on the control connection, where a pause can be told from a loss.
FOREVER = timedelta(days=365)


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    """What one end of a link needs to know."""

    spec: LinkSpec
    #: Seconds that a transfer may take, on top of the time that its size calls for.
    timeout: float
    #: The device of the node's first worker.
    node_device: torch.device
    is_supervisor: bool
    streams: Streams

    @property
    def connect_timeout(self) -> float:
        """Seconds for the two ends to connect."""
        return min(max(self.timeout, 30), 120)


class Link:
    """Carries byte arrays both ways, in order. One thread at a time sends, and one at a time takes."""

    #: Whether it stays on one host, and `send_each` and `take_into` never need a buffer of more than a few MB.
    is_direct = False

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        """Meet the other end, which does the same at the same time, over `control`."""
        self._memory = Recycler()

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        """Get the learner ready, once for a run. Returns the options for both ends, and a function that undoes it."""
        return options, lambda: None

    def allocate(self, size: int) -> np.ndarray:
        """An array that is cheap to send."""
        return self._memory.take(size)

    def send(self, data: np.ndarray) -> Any:
        """Start sending `data`, which nobody may edit any more. Returns a note for the other end's `take`."""
        raise NotImplementedError

    def send_each(self, arrays: Sequence[np.ndarray]) -> Any:
        """Like `send`, for the other end's `take_into`. A link that can do so sends them from where they lie."""
        if len(arrays) == 1:
            return self.send(arrays[0])
        return self.send(np.concatenate(arrays, out=self.allocate(sum(map(len, arrays)))))

    def take_into(self, places: Sequence[np.ndarray], note: Any) -> None:
        """Wait for the arrays of a `send_each`, and write them into `places`, which have their sizes."""
        data, start = self.take(sum(map(len, places)), note), 0
        for place in places:
            place[:] = data[start : (start := start + len(place))]

    def is_sending(self) -> bool:
        """Whether the data of the supervisor's last `send` may still be on its way. This never waits."""
        return False

    def awaits_its_turn(self) -> bool:
        """Whether a call waits for other links, so that its delay says nothing about this one."""
        return False

    def broken_seal(self) -> BrokenSeal | None:
        """The reason for which its calls fail, if that is a message which was not the other end's."""
        return None

    def take(self, size: int, note: Any) -> np.ndarray:
        """Wait for the next array, which the other end has announced with its size and note."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make waiting and later calls raise. Any thread may call this."""

    def close(self) -> None:
        """Free the link once no other thread uses it."""
