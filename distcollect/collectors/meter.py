"""The figures behind `stats()`."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterable
from typing import Any

from distcollect.collectors.engine import Engine
from distcollect.transport.messages import Fragment
from distcollect.worker import WARM_UP


class Meter:
    """Rates count from the first credit to the latest batch, so they leave out the start-up and the queue."""

    def __init__(self, workers_per_node: int, fragment_frames: int) -> None:
        self._workers, self._fragment_frames = workers_per_node, fragment_frames
        self._began: float | None = None
        self._elapsed = self._waited = 0.0
        self._lag = 0
        self._frames: collections.Counter[int] = collections.Counter()  # by node
        self._returns: collections.deque[float] = collections.deque(maxlen=100)
        self._lengths: collections.deque[int] = collections.deque(maxlen=100)

    def count(self, asked_at: float, version: int, fragments: Iterable[Fragment]) -> None:
        now = time.perf_counter()
        self._began = asked_at if self._began is None else self._began
        self._elapsed, self._waited, self._lag = now - self._began, self._waited + now - asked_at, 0
        for fragment in fragments:
            self._frames[fragment.worker // self._workers] += self._fragment_frames
            self._returns.extend(fragment.returns)
            self._lengths.extend(fragment.lengths)
            if fragment.version != WARM_UP:
                self._lag = max(self._lag, version - fragment.version)

    def _rate(self, frames: int) -> float:
        return frames / self._elapsed if self._elapsed else 0.0

    def report(self, frames: int, engine: Engine) -> dict[str, Any]:
        nodes = [
            {
                "node": i,
                **node,
                "frames": self._frames[i],
                "frames_per_second": self._rate(self._frames[i]),
                "restarts": engine.restarts[i],
            }
            for i, node in enumerate(engine.crew.report())
        ]
        return {
            "frames": frames,
            "frames_per_second": self._rate(self._frames.total()),
            "bytes_received": engine.crew.bytes_received(),
            "wait_seconds": self._waited,
            "policy_lag": self._lag,
            "restarts": sum(node["restarts"] for node in nodes),
            "episode_returns": list(self._returns),
            "episode_lengths": list(self._lengths),
            "nodes": nodes,
        }
