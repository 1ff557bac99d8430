"""Spreads a large copy over this process's cores. numpy and zstd let go of the GIL while they work."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

#: Starting a thread costs about 1% of the time that it takes to write this much.
BYTES_PER_THREAD = 16 << 20
#: More would only share the same memory bandwidth.
_MOST_THREADS = 8


def _spare_cores() -> int:
    """One is left for training, unless the script's thread is the caller.

    Threads that wait for a core only add to the cost: a third more, on two busy cores.
    """
    return len(os.sched_getaffinity(0)) - (threading.current_thread() is not threading.main_thread())


def spread(work: Callable[[int, int], None], *, count: int, size: int) -> None:
    """Call `work(start, stop)` for stretches that cover `range(count)`, where all of them write `size` bytes."""
    threads = min(count, size // BYTES_PER_THREAD, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, _spare_cores())) < 2:
        work(0, count)
        return
    own, *others = itertools.pairwise(count * number // threads for number in range(threads + 1))
    with ThreadPoolExecutor(len(others), thread_name_prefix="distcollect-copy") as pool:
        futures = [pool.submit(work, *stretch) for stretch in others]
        work(*own)
        for future in futures:
            future.result()
