"""Lets a signal handler wait for other threads, even if it interrupted the holder of their lock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def released(*locks: Any) -> Iterator[None]:
    """Let go of those re-entrant `locks` that this thread holds, and take them back afterwards.

    A signal handler runs in the main thread, wherever that was, and so may hold any of its locks. The state behind them
    may be half changed: first set a flag that keeps the other threads from using it.
    """
    held = []
    for lock in locks:
        with contextlib.suppress(RuntimeError):  # this thread does not hold it, or not any more
            while True:
                lock.release()
                held.append(lock)
    try:
        yield
    finally:
        for lock in held:
            lock.acquire()
