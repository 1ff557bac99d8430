"""What has happened to the nodes: it is logged, and the latest of it is kept for the run's status."""

from __future__ import annotations

import collections
import logging
import time
from dataclasses import dataclass
from typing import Literal

from distcollect.process.warning_relay import SeenWarnings
from distcollect.transport.messages import Lost, Notice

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
            log.warning("%s; replacing it%s", text, f"\n{lost.traceback.rstrip()}" if lost.traceback else "")
        self.latest.append(Entry(time=time.time(), kind="handover" if lost.handed_over else "loss", text=text))
