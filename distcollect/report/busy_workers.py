"""What the workers that take long are doing, for warnings about a wait."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from distcollect.transport.messages import Busy

_MOST_SHOWN = 3


class BusyWorkers:
    """Keeps each worker's latest `Busy`.

    Args:
        episodes_may_be_endless: Whether the run is of whole episodes, with no limit on their length.
    """

    def __init__(self, *, episodes_may_be_endless: bool) -> None:
        self._episodes_may_be_endless = episodes_may_be_endless
        #: By worker: what it said, and when its long call began.
        self._latest: dict[int, tuple[Busy, float]] = {}

    def record(self, busy: Busy) -> None:
        self._latest[busy.worker] = busy, time.monotonic() - busy.seconds

    def lose(self, workers: Collection[int]) -> None:
        for worker in workers:
            self._latest.pop(worker, None)

    def describe(self, tasks_of: Callable[[Collection[int]], str]) -> str:
        """Sentences to append, on the longest calls and on an episode that goes on. `tasks_of` describes workers'."""
        sentences, latest = [], sorted(self._latest.values(), key=lambda each: each[1])
        for busy, began in [each for each in latest if each[0].long_call][:_MOST_SHOWN]:
            running = f", running {tasks}" if (tasks := tasks_of([busy.worker])) else ""
            sentences.append(
                f"Worker {busy.worker} has spent {time.monotonic() - began:.0f} s in {busy.long_call}{running}"
            )
        for busy, _ in latest if self._episodes_may_be_endless else ():
            if busy.goes_on and (tasks := tasks_of([busy.worker])):
                sentences.append(f"Worker {busy.worker} is still stepping {tasks}")
                sentences.append("If an episode may never end, set max_frames_per_traj")
                break
        return "".join(f". {sentence}" for sentence in sentences)
