"""Looks at jobs from time to time, and tells the user why they wait."""

from __future__ import annotations

import collections
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from distcollect.launch.base import Job, State, Status
from distcollect.util.waiting import abbreviate

log = logging.getLogger("distcollect")
_QUIET_SECONDS = 2  # a job that starts sooner than this has not really waited
_SLOWEST = 30  # the longest pause between two looks, in intervals

# The reasons of a job that waits for other jobs of the same user, account or QOS to end.
_LIMIT = re.compile(r"(Assoc|QOS)(Grp|Max)\w+|Max\w+Per(Account|User)|(Association|QOS)\w+Limit|JobArrayTaskLimit")
_BUSY = ("Resources", "Priority", "Nodes required for job are DOWN")
_REMEDY = (
    "Jobs that have started are billed while they wait for the rest: set min_nodes to start with fewer, "
    "or use launcher='srun' to run all nodes in the learner's job."
)


class JobWatcher:
    """Asks for the status of jobs no more often than is useful.

    Args:
        poll: Gives the jobs' statuses by id, as `Launcher.poll` does.
        interval: The seconds between two looks at a new job. They grow as the newest job ages: twice as many
            after 10 s, and at most 30 times as many.
        advise: Whether the jobs are nodes, so that a warning can say how to need fewer of them.
    """

    def __init__(
        self, *, poll: Callable[[Sequence[Job]], Mapping[str, Status]], interval: float, advise: bool = True
    ) -> None:
        self._poll, self._interval, self._advise = poll, interval, advise
        self._first_seen: dict[Job, float] = {}
        self._announced: dict[Job, set[str]] = {}
        self._advice_given: set[str] = set()
        self._last_look = -math.inf

    def look(self, names: Mapping[Job, str], *, unhurried: Collection[Job] = ()) -> dict[Job, Status]:
        """The statuses of these jobs, or nothing if it is too early to ask again.

        Args:
            names: The jobs that matter now, each with what to call it in a warning.
            unhurried: Those of them that nobody waits for yet, so that their time in the queue is no news.
        """
        now = time.monotonic()
        self._first_seen = {job: self._first_seen.get(job, now) for job in names}
        self._announced = {job: self._announced.get(job, set()) for job in names}
        if not names:
            return {}
        youngest_age = now - max(self._first_seen.values())
        if now - self._last_look < self._interval * min(_SLOWEST, 1 + youngest_age / 10):
            return {}
        try:
            by_id = self._poll(list(names))
        finally:
            self._last_look = time.monotonic()  # so that a controller that answers slowly gets its pause too
        statuses = {job: by_id[job.id] for job in names if job.id in by_id}
        self._announce_waits({job: status for job, status in statuses.items() if job not in unhurried}, names, now)
        return statuses

    def _announce_waits(self, statuses: Mapping[Job, Status], names: Mapping[Job, str], now: float) -> None:
        """Each reason is announced once for a job, since SLURM may alternate between two."""
        waiting = collections.defaultdict(list)
        for job, status in statuses.items():
            is_news = status.reason and status.reason not in self._announced[job]
            if status.state is State.PENDING and is_news and now - self._first_seen[job] > _QUIET_SECONDS:
                self._announced[job].add(status.reason)
                waiting[status.reason].append(names[job])
        for reason, some in waiting.items():
            log.warning("waiting in SLURM's queue (%s): %s%s", reason, abbreviate(some), self._new_advice(reason))

    def _new_advice(self, reason: str) -> str:
        if _LIMIT.fullmatch(reason):
            advice = f". The limit {reason} lets no more jobs run at once. {_REMEDY}"
        elif reason.replace("_", " ").startswith(_BUSY):
            advice = f". The cluster has no room for more. {_REMEDY}"
        else:
            return ""
        if not self._advise or advice in self._advice_given:
            return ""
        self._advice_given.add(advice)
        return advice
