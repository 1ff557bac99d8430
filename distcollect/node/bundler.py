"""Gathers the small fragments of a node's workers into bundles, since the learner's cost is mostly for each message."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from distcollect.transport.messages import (
    Bundle,
    Collect,
    Event,
    Fragment,
    Joined,
    LearnedLimits,
    Leaving,
    Lost,
    ServerReport,
)

#: A larger fragment travels alone. Its bytes cost the learner more than its message, and bundling would copy them.
SMALL_FRAGMENT = 128 << 10


class Bundler:
    """Passes events on in their order. Any thread may call it.

    A small fragment waits while the node still owes another for the same batch, which the learner could not deliver
    any sooner. Any other event takes all that waits along with it, and so do those that come while one is being sent.

    Args:
        send: Sends a message to the supervisor. It may block.
        allocate: Gives a buffer of so many bytes for a bundle's data.
    """

    def __init__(self, *, send: Callable[[Event | Leaving], None], allocate: Callable[[int], np.ndarray]) -> None:
        self._send, self._allocate = send, allocate
        self._lock, self._send_lock = threading.Lock(), threading.Lock()
        self._ready: list[Event | Leaving] = []
        #: For each live worker, the batch of each credit that it owes, by serial.
        self._owed: dict[int, dict[int, int]] = {}
        #: How many of those there are for each batch.
        self._missing: dict[int, int] = {}

    def expect(self, credits: Iterable[Collect]) -> None:
        """Take note of credits, before any of them reaches its worker."""
        with self._lock:
            for credit in credits:
                # The learner may have given it before it heard that the worker was lost. Nobody answers it then.
                if credit.batch is not None and credit.worker in self._owed:
                    self._owed[credit.worker][credit.serial] = credit.batch
                    self._missing[credit.batch] = self._missing.get(credit.batch, 0) + 1

    def emit(self, event: Event | Leaving) -> None:
        if isinstance(event, LearnedLimits | ServerReport):  # it may come at any moment, and its order means nothing
            self._send(event)
            return
        with self._lock:
            self._ready.append(event)
            if self._may_wait(event):
                return
        with self._send_lock:
            with self._lock:
                ready, self._ready = self._ready, []
            for message in self._messages(ready):
                self._send(message)

    def _may_wait(self, event: Event | Leaving) -> bool:
        if isinstance(event, Fragment):
            batch = self._owed.get(event.worker, {}).pop(event.serial, None)
            return batch is not None and self._count_off(batch) > 0 and _is_small(event)
        if isinstance(event, Joined):
            self._owed.setdefault(event.worker, {})
        elif isinstance(event, Lost):
            for worker in event.workers:
                for batch in self._owed.pop(worker, {}).values():
                    self._count_off(batch)
        return False

    def _count_off(self, batch: int) -> int:
        """Note that one credit of `batch` is settled, and return how many are not."""
        if missing := self._missing.pop(batch) - 1:
            self._missing[batch] = missing
        return missing

    def _messages(self, events: list[Event | Leaving]) -> Iterator[Event | Leaving]:
        small: list[Fragment] = []
        for event in [*events, None]:
            if isinstance(event, Fragment) and _is_small(event):
                small.append(event)
                continue
            if small:
                yield small[0] if len(small) == 1 else Bundle.of(small, self._allocate)
                small = []
            if event is not None:
                yield event


def _is_small(fragment: Fragment) -> bool:
    return len(fragment.data) + sum(map(len, fragment.layout.pickled.values())) <= SMALL_FRAGMENT
