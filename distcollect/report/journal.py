"""What has happened to the nodes, for the log and the status, and what those that take long are doing."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from distcollect.process.warning_relay import SeenWarnings
from distcollect.transport.messages import Busy, Lost, Notice

_MOST_SHOWN = 3
log = logging.getLogger("distcollect")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One event, at a Unix time."""

    time: float
    kind: Literal["loss", "handover", "warning", "info"]
    text: str


class Journal:
    """The one place that tells the user of losses and notices."""

    def __init__(self) -> None:
        self.latest: collections.deque[Entry] = collections.deque(maxlen=200)
        self._warnings = SeenWarnings()
        self._last_traceback: str | None = None

    def record_notice(self, notice: Notice) -> None:
        if notice.warned is not None and not self._warnings.is_new(notice.warned):
            return
        log.log(logging.WARNING if notice.is_warning else logging.INFO, "%s", notice.text)
        self.latest.append(Entry(time=time.time(), kind="warning" if notice.is_warning else "info", text=notice.text))

    def record_loss(self, lost: Lost, *, tasks: str = "") -> None:
        """`tasks` are those that the lost workers were running."""
        text = f"{lost.reason}, while it ran {tasks}" if tasks else lost.reason
        if lost.handed_over:
            log.info("%s", text)
        else:
            is_repeat = tasks and lost.traceback == self._last_traceback  # a bug may fail task after task
            self._last_traceback = lost.traceback
            shown = f"\n{lost.traceback.rstrip()}" if lost.traceback and not is_repeat else ""
            log.warning("%s; replacing it%s", text, shown)
        self.latest.append(Entry(time=time.time(), kind="handover" if lost.handed_over else "loss", text=text))


class BusyWorkers:
    """Keeps each worker's latest `Busy`.

    Args:
        episodes_may_be_endless: Whether the run is of whole episodes, with no limit on their length.
    """

    def __init__(self, *, episodes_may_be_endless: bool) -> None:
        self._episodes_may_be_endless = episodes_may_be_endless
        #: By worker, and whether it is that worker's server: what it said, and when its long call began.
        self._latest: dict[tuple[int, bool], tuple[Busy, float]] = {}

    def record(self, busy: Busy) -> None:
        self._latest[busy.worker, busy.is_server] = busy, time.monotonic() - busy.seconds

    def lose(self, workers: Collection[int]) -> None:
        self._latest = {key: each for key, each in self._latest.items() if key[0] not in workers}

    def describe(self, tasks_of: Callable[[Collection[int]], str]) -> str:
        """Sentences to append, on the longest calls and on an episode that goes on. `tasks_of` describes workers'."""
        sentences, latest = [], sorted(self._latest.values(), key=lambda each: each[1])
        for busy, began in [each for each in latest if each[0].long_call][:_MOST_SHOWN]:
            who = f"{'The policy server of worker' if busy.is_server else 'Worker'} {busy.worker}"
            running = f", running {tasks}" if not busy.is_server and (tasks := tasks_of([busy.worker])) else ""
            sentences.append(f"{who} has spent {time.monotonic() - began:.0f} s in {busy.long_call}{running}")
        for busy, _ in latest if self._episodes_may_be_endless else ():
            if busy.goes_on and not busy.is_server and (tasks := tasks_of([busy.worker])):
                sentences.append(f"Worker {busy.worker} is still stepping {tasks}")
                sentences.append("If an episode may never end, set max_frames_per_traj")
                break
        return "".join(f". {sentence}" for sentence in sentences)
