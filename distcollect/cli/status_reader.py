"""Finds a run's status file, reads it, and judges whether its learner still writes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import time
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from distcollect.report.status import FILE_NAME, FORMAT_VERSION, INTERVAL_SECONDS, Status
from distcollect.util.errors import printable

_SILENT_AFTER_SECONDS = 30.0
#: How long to wait for the next write when the clocks say that it is overdue, since they may just disagree.
_CONFIRMATION_SECONDS = 2.5 * INTERVAL_SECONDS
_LARGEST_SKEW_SECONDS = 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class BusySeconds:
    env: float
    policy: float
    packing: float


@dataclass(frozen=True, kw_only=True)
class NodeRow:
    """The entries of `stats()["nodes"]` that are shown."""

    node: int
    state: str
    host: str | None
    job_id: str | None
    queue_reason: str | None
    seconds_left: float | None
    log: str | None
    restarts: int
    busy_seconds: BusySeconds
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class ServerRow:
    """The entries of `stats()["servers"]` that are shown."""

    node: int
    device: str
    state: str
    restarts: int
    mean_rows: float
    busy_share: float
    is_bottleneck: bool
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class TaskCounts:
    """Those of a recording."""

    total: int
    finished: int
    unsaved: int
    failed: int


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The entries of `stats()` that are shown. A return that is not finite is None."""

    frames: int
    frames_per_second: float
    policy_lag: int
    episode_returns: list[float | None]
    nodes: list[NodeRow]
    servers: list[ServerRow] | None = None
    tasks: TaskCounts | None = None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A status, as it stands for the reader."""

    run_dir: Path
    status: Status
    figures: Figures
    is_silent: bool
    seconds_since_written: float
    #: If it joins several ranks: each one's own, or None if that cannot be read.
    ranks: Sequence[Reading | None] = ()

    @property
    def state(self) -> str:
        return "silent" if self.is_silent else self.status.state


def find_run(path: Path) -> Path:
    """The run's folder, given that folder, its status file, or a log folder, which stands for its newest run."""
    path = Path(os.path.abspath(path))
    if path.name == FILE_NAME:
        return path.parent
    if (path / FILE_NAME).exists():
        return path
    if not path.is_dir():
        raise ValueError(f"there is no folder {printable(str(path))}: name a run's folder, or the log_dir that has it")
    # Other users' runs in a shared log folder cannot be read, and do not count.
    runs = [folder for folder in path.iterdir() if os.access(folder / FILE_NAME, os.R_OK)]
    if not runs and (path / "dataset.json").exists():
        raise ValueError(f"{printable(str(path))} is a data set: give it to `report`, and its log_dir to `status`")
    if not runs:
        raise ValueError(f"no run has written a {FILE_NAME} in {printable(str(path))} or in the folders inside it")
    return max(runs, key=_start_order)


def _start_order(run_dir: Path) -> tuple[list[str], float]:
    """By the time in the folder's name, since the times of the files would flip between two runs that are alive."""
    return re.findall(r"\d{8}-\d{6}(?=-\w+$)", run_dir.name), (run_dir / FILE_NAME).stat().st_mtime


class StatusReader:
    """Follows one run. Only a file that stays unchanged is taken for silence, since the hosts' clocks may differ."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._status, self._figures = _load(run_dir / FILE_NAME)
        age = time.time() - self._status.written_at
        self._changed_at = time.monotonic() - max(0.0, age)
        self._is_overdue = False
        if self._status.state == "alive" and not -INTERVAL_SECONDS < age < _SILENT_AFTER_SECONDS:
            self._is_overdue = True
            deadline = time.monotonic() + (_CONFIRMATION_SECONDS if age < _LARGEST_SKEW_SECONDS else 0)
            while self.read().is_silent and time.monotonic() < deadline:
                time.sleep(0.1)

    def read(self) -> Reading:
        with contextlib.suppress(ValueError):  # the folder may come back, and until then the run is silent
            status, figures = _load(self._run_dir / FILE_NAME)
            if status != self._status:
                self._status, self._figures = status, figures
                self._changed_at, self._is_overdue = time.monotonic(), False
        age = time.monotonic() - self._changed_at
        return Reading(
            run_dir=self._run_dir,
            status=self._status,
            figures=self._figures,
            is_silent=self._status.state == "alive" and (self._is_overdue or age >= _SILENT_AFTER_SECONDS),
            seconds_since_written=age,
        )


def _load(path: Path) -> tuple[Status, Figures]:
    name = printable(str(path))
    try:
        content = json.loads(path.read_bytes())
        if (version := _parse(int, content["format_version"])) <= FORMAT_VERSION:
            return _parse(Status, content), parse_figures(content["stats"])
    except OSError as error:
        raise ValueError(f"cannot read {name} ({error.strerror})") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{name} is damaged, or is not a status file of distcollect") from None
    raise ValueError(f"{name} has format {version}, and this distcollect reads up to {FORMAT_VERSION}: upgrade it")


def parse_figures(stats: dict[str, Any]) -> Figures:
    figures: Figures = _parse(Figures, stats)
    return figures


_field_types = functools.cache(typing.get_type_hints)


def _parse(kind: Any, value: Any) -> Any:
    """JSON's `value` as the type `kind`. Raises `TypeError` or `KeyError` if it is something else."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in arguments:
        return None if value is None else _parse(arguments[0], value)
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], each) for each in value]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: field for name, field in _field_types(kind).items() if name in value or not hasattr(kind, name)}
        return kind(**{name: _parse(field, value[name]) for name, field in fields.items()})
    if origin is Literal:
        fits = value in arguments
    elif kind is float:
        fits = math.isfinite(value)
    else:
        fits = isinstance(value, origin or kind)
    if not fits:
        raise TypeError(f"expected {kind}")
    return value
