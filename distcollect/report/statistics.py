"""The figures behind `stats()`, and the one warning about NaN in delivered frames."""

from __future__ import annotations

import collections
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from distcollect.data.fragment import BUSY_WITH, WARM_UP, Fragment
from distcollect.report.episode_log import EpisodeLog
from distcollect.transport.messages import Result, ServerReport, Stored

_NOT_BUSY = (0.0, 0.0, 0.0)


class Statistics:
    """Rates count from the first credit to the latest batch, so they leave out the start-up and the queue."""

    def __init__(self, *, node_of: Callable[[int], int], log: EpisodeLog) -> None:
        self._node_of, self._log = node_of, log
        self._first_credit_at: float | None = None
        self._waiting_since: float | None = None
        self._elapsed = self._waited = 0.0
        self._lag = 0
        self._has_warned_of_nan = False
        self._frames: collections.Counter[int] = collections.Counter()  # by node
        self._busy_seconds: dict[int, tuple[float, float, float]] = {}  # by node

    def begin_wait(self) -> None:
        self._waiting_since = time.perf_counter()
        if self._first_credit_at is None:
            self._first_credit_at = self._waiting_since

    def end_wait(self) -> None:
        self._waited, self._waiting_since = self._wait_seconds(), None

    def _wait_seconds(self) -> float:
        waited, since = self._waited, self._waiting_since
        return waited if since is None else waited + time.perf_counter() - since

    def count_batch(self, *, version: int, fragments: Iterable[Fragment]) -> None:
        lag = 0
        for fragment in fragments:
            self._count(fragment, frames=fragment.layout.rows * fragment.layout.steps)
            if fragment.version != WARM_UP:
                lag = max(lag, version - fragment.version)
        self._lag = lag
        self._note_time()

    def count_stored(self, results: Iterable[Stored]) -> None:
        for stored in results:
            self._count(stored, frames=sum(stored.lengths))
            self._note_time()

    def _note_time(self) -> None:
        assert self._first_credit_at is not None
        self._elapsed = time.perf_counter() - self._first_credit_at

    def _count(self, result: Result, *, frames: int) -> None:
        node = self._node_of(result.worker)
        self._frames[node] += frames
        (env, policy, packing), more = self._busy_seconds.get(node, _NOT_BUSY), result.busy_seconds
        self._busy_seconds[node] = env + more[0], policy + more[1], packing + more[2]
        if result.nan_warning and not self._has_warned_of_nan:
            self._has_warned_of_nan = True
            warnings.warn(result.nan_warning, RuntimeWarning, stacklevel=1)

    def _rate(self, frames: int) -> float:
        return frames / self._elapsed if self._elapsed else 0.0

    def report(
        self, *, frames: int, node_rows: list[dict[str, Any]], servers: list[ServerReport], bytes_received: int
    ) -> dict[str, Any]:
        """Any thread may call this."""
        nodes = [
            {
                "node": node,
                **row,
                "frames": self._frames[node],
                "frames_per_second": self._rate(self._frames[node]),
                "busy_seconds": dict(zip(BUSY_WITH, self._busy_seconds.get(node, _NOT_BUSY), strict=True)),
            }
            for node, row in enumerate(node_rows)
        ]
        is_closed = all(node["state"] == "stopped" for node in nodes)
        return {
            "frames": frames,
            "frames_per_second": self._rate(sum(node["frames"] for node in nodes)),
            "bytes_received": bytes_received,
            "wait_seconds": self._wait_seconds(),
            "policy_lag": self._lag,
            "restarts": sum(node["restarts"] for node in nodes) + sum(server.restarts for server in servers),
            "episodes": self._log.episodes,
            "episodes_dropped": self._log.dropped,
            "episode_returns": list(self._log.returns),
            "episode_lengths": list(self._log.lengths),
            "nodes": nodes,
            "servers": [self._server_row(server, is_closed=is_closed) for server in servers],
        }

    def _server_row(self, server: ServerReport, *, is_closed: bool) -> dict[str, Any]:
        """A server has no timer, so with many workers it is seldom idle, even if they hardly wait for it."""
        load, numbers = server.load, {self._node_of(worker) for worker in server.workers}
        spent = (self._busy_seconds.get(number, _NOT_BUSY) for number in numbers)
        env, policy, packing = map(sum, zip(*spent, strict=True))
        busy_share = load.busy_seconds / load.seconds if load.seconds else 0.0
        return {
            "node": min(numbers),
            "device": server.device,
            "workers": list(server.workers),
            "pid": server.pid,
            "state": "stopped" if is_closed else server.state,
            "restarts": server.restarts,
            "calls": load.calls,
            "mean_rows": load.rows / load.calls if load.calls else 0.0,
            "busy_share": busy_share,
            "is_bottleneck": busy_share >= 0.5 and policy > env + packing,
        }
