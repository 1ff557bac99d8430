"""The status file of a run: its format, and the thread that keeps it up to date.

`status.json` in the run's folder holds a `Status`, and never the run's secret. Each is written beside the folder and
then moved into it, so a reader never sees half of one. A folder that is full, gone or hanging holds up no batch: a
failed write is logged once, writing goes on when the folder is back, and a shutdown waits 2 s at most for the last.

A run has failed if an exception left the collector's `with` block, was being handled at `shutdown()`, or ended the
script. The history merges neighbouring samples when it is full, so a week is kept in steps of 25 to 50 minutes. A
handover does not count as a fault there.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import logging
import math
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from distcollect.process.hardware import start_thread
from distcollect.report.journal import Entry
from distcollect.transport.listener import Credentials
from distcollect.util import private_folder
from distcollect.util.errors import describe_failure

log = logging.getLogger("distcollect")

FILE_NAME = "status.json"
#: It rises when a field is removed or changes its meaning. Readers ignore fields that they do not know.
FORMAT_VERSION = 1
INTERVAL_SECONDS = 3.0
MOST_SAMPLES = 400
_MOST_EVENTS = 50
_LONGEST_TEXT = 1000
_RECENT_SECONDS = 30.0
_CLOSING_SECONDS = 2.0

State = Literal["alive", "finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A stretch of the run's history. It begins where the sample before it ends."""

    #: The Unix time of its end.
    time: float
    #: All that this run had collected by then, without the frames before a resume.
    frames: int
    #: The time that those frames took, from the first credit to the latest batch.
    collecting_seconds: float
    #: The largest that was seen in the stretch.
    policy_lag: int
    mean_return: float | None
    #: How many nodes or workers were lost in the stretch.
    faults: int


@dataclass(frozen=True, kw_only=True)
class Recent:
    """The pace of the last half minute, or of the last batch if that took longer."""

    frames_per_second: float
    #: The share of the time that the learner waited for batches, from 0 to 1.
    wait_share: float
    seconds_since_batch: float
    node_frames_per_second: list[float]


@dataclass(frozen=True, kw_only=True)
class Status:
    """The content of the file. Times are Unix times by the learner's clock. A number that is not finite is null."""

    format_version: int = FORMAT_VERSION
    state: State
    failure: str | None
    host: str
    pid: int
    started_at: float
    written_at: float
    total_frames: int | None
    #: Whether the script has asked for a batch.
    has_started: bool
    #: None before the first batch.
    recent: Recent | None
    #: What `stats()` returns.
    stats: dict[str, Any]
    events: list[Entry]
    history: list[Sample]
    rank: int = 0
    #: With a process group: the folder of each rank, as seen from the one that holds this rank's.
    rank_dirs: list[str] | None = None


class History:
    """Covers the whole run with at most `MOST_SAMPLES` samples, by merging neighbours as the run grows."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._shortest_stretch = 0.0

    def add(self, sample: Sample) -> None:
        samples = self.samples
        if len(samples) >= 2 and abs(samples[-1].time - samples[-2].time) < self._shortest_stretch:
            sample = _merged(samples.pop(), sample)
        samples.append(sample)
        if len(samples) > MOST_SAMPLES:
            first, *rest = samples
            self.samples = [first, *map(_merged, rest[::2], rest[1::2])]
            self._shortest_stretch = (sample.time - first.time) / (len(self.samples) - 1)


def _merged(earlier: Sample, later: Sample) -> Sample:
    return dataclasses.replace(
        later, policy_lag=max(earlier.policy_lag, later.policy_lag), faults=earlier.faults + later.faults
    )


@dataclass(frozen=True, kw_only=True)
class _Totals:
    """What `stats()` said when a new batch was first noticed."""

    node_frames: list[int]
    collecting_seconds: float
    wait_seconds: float


class Pace:
    """Turns the totals of `stats()` into recent rates. It counts whole batches, so slow ones give a steady rate."""

    def __init__(self) -> None:
        self._totals = collections.deque([_Totals(node_frames=[], collecting_seconds=0.0, wait_seconds=0.0)])
        self._batch_noticed_at = 0.0

    def measure(self, stats: dict[str, Any], *, now: float) -> Recent | None:
        totals, node_frames = self._totals, [node["frames"] for node in stats["nodes"]]
        if sum(node_frames) > sum(totals[-1].node_frames) and (seconds := _collecting_seconds(stats)):
            self._batch_noticed_at = now
            totals.append(
                _Totals(node_frames=node_frames, collecting_seconds=seconds, wait_seconds=stats["wait_seconds"])
            )
            while len(totals) > 2 and seconds - totals[1].collecting_seconds >= _RECENT_SECONDS:
                totals.popleft()
        first, last = totals[0], totals[-1]
        if (span := last.collecting_seconds - first.collecting_seconds) <= 0:
            return None
        since_batch = now - self._batch_noticed_at
        overdue = max(0.0, since_batch - span / (len(totals) - 1))
        frames_before = collections.Counter(dict(enumerate(first.node_frames)))  # nodes may have been added since
        rates = [(frames - frames_before[node]) / (span + overdue) for node, frames in enumerate(node_frames)]
        return Recent(
            frames_per_second=sum(rates),
            wait_share=min(1.0, (stats["wait_seconds"] - first.wait_seconds) / (span + since_batch)),
            seconds_since_batch=since_batch,
            node_frames_per_second=rates,
        )


def _frames_collected(stats: dict[str, Any]) -> int:
    return sum(node["frames"] for node in stats["nodes"])


def _collecting_seconds(stats: dict[str, Any]) -> float:
    return _frames_collected(stats) / stats["frames_per_second"] if stats["frames_per_second"] else 0.0


def _mean_return(stats: dict[str, Any]) -> float | None:
    finite = [each for each in stats["episode_returns"] if math.isfinite(each)]
    return sum(finite) / len(finite) if finite else None


class ReportedRun(Protocol):
    """What the status needs of a `Run`. Any thread may read it."""

    total_frames: int | None
    has_started: bool
    failure: str | None
    folders_of_ranks: list[Path | None]

    @property
    def rank(self) -> int: ...

    def stats(self) -> dict[str, Any]: ...

    def events(self) -> list[Entry]: ...

    def is_finished(self) -> bool: ...

    def is_closed(self) -> bool: ...


class StatusWriter:
    """Writes a run's status every few seconds, and once more when it is closed. Only its thread touches the disk."""

    def __init__(self, run: ReportedRun, run_dir: Path) -> None:
        self._run, self._run_dir = run, run_dir
        self._started_at = time.time()
        self._history, self._pace = History(), Pace()
        self._last_seen_open = time.monotonic()
        self._last_event_counted: Entry | None = None
        self._state: State = "alive"
        self._failure: str | None = None
        self._has_warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="distcollect-status", daemon=True)
        start_thread(self._thread)

    def close(self) -> None:
        run = self._run
        is_complete = run.is_finished()
        # Without a `with` block nobody tells the run of an exception, but a `finally` clause is still handling it.
        error = _uncaught_exception() or (None if is_complete else sys.exc_info()[1])
        self._failure = run.failure or describe_failure(error)
        self._state = "failed" if self._failure else "finished" if is_complete else "stopped"
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)  # a file system that hangs must not hold up the shutdown

    def _keep_writing(self) -> None:
        while not self._closing.is_set():
            self._try_to_write()
            Credentials.keep_private(self._run_dir)
            self._closing.wait(INTERVAL_SECONDS)
        self._try_to_write()

    def _try_to_write(self) -> None:
        try:
            write(self._status(), self._run_dir)
        except Exception as error:
            if not self._has_warned:
                log.warning("cannot write the run's status in %s (%s); the run goes on", self._run_dir, error)
            self._has_warned = True

    def _status(self) -> Status:
        run, state, now = self._run, self._state, time.time()
        stats, events = run.stats(), run.events()
        if not run.is_closed():  # a slow shutdown is no stall
            self._last_seen_open = time.monotonic()
        self._history.add(
            Sample(
                time=now,
                frames=_frames_collected(stats),
                collecting_seconds=_collecting_seconds(stats),
                policy_lag=stats["policy_lag"],
                mean_return=_mean_return(stats),
                faults=self._count_new_faults(events),
            )
        )
        return Status(
            state=state,
            failure=self._failure,
            host=os.uname().nodename,
            pid=os.getpid(),
            started_at=self._started_at,
            written_at=now,
            total_frames=run.total_frames,
            has_started=run.has_started,
            recent=self._pace.measure(stats, now=self._last_seen_open),
            stats=stats,
            events=events[-_MOST_EVENTS:],
            history=self._history.samples,
            rank=run.rank,
            rank_dirs=[os.path.relpath(each, self._run_dir.parent) for each in run.folders_of_ranks if each] or None,
        )

    def _count_new_faults(self, events: list[Entry]) -> int:
        faults = 0
        for event in reversed(events):
            if event is self._last_event_counted:
                break
            faults += event.kind == "loss"
        self._last_event_counted = events[-1] if events else None
        return faults


def _uncaught_exception() -> BaseException | None:
    """The exception that the interpreter is exiting from, if any. At a prompt, the last one has ended nothing."""
    is_exiting = not threading.main_thread().is_alive()
    return getattr(sys, "last_value", None) if is_exiting and not hasattr(sys, "ps1") else None


def write(status: Status, run_dir: Path) -> None:
    """Replace the status file in one step."""
    text = json.dumps(_plain(status), allow_nan=False, separators=(",", ":"))
    # It is written beside the folder, so that whoever lists or copies the folder never meets a file that vanishes.
    partial = run_dir.with_name(f".{run_dir.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        with private_folder.entered(run_dir) as inside:
            partial.replace(inside / FILE_NAME)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _plain(value: Any) -> Any:
    """`value` as strict JSON can hold it, with long texts cut."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case str():
            return value[:_LONGEST_TEXT]
        case list():
            return [_plain(each) for each in value]
        case dict():
            return {key: _plain(each) for key, each in value.items()}
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value
