"""Keeps the running statistics of the envs' wrappers, for replacements, added nodes and checkpoints. No I/O."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from distcollect.batches.topology import Topology
from distcollect.data.fragment import Fragment
from distcollect.data.running_statistics import LOAD_STATISTICS
from distcollect.transport.messages import NodeSpec

#: A worker's node and its number there, which keep their factory when a resume has more or fewer workers on each node.
_Place = tuple[int, int]


class EnvStatistics:
    """Those of each worker's last delivered fragment."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._factories: dict[_Place, Any] = {}
        #: The serial of the fragment, and its pickled statistics. It is replaced, never edited: other threads read it.
        self._latest: Mapping[_Place, tuple[int, bytes]] = {}

    def _place(self, worker: int) -> _Place:
        return divmod(worker, self._topology.workers_per_node)

    def add_nodes(self, specs: Iterable[NodeSpec]) -> None:
        """Call this before their workers can join."""
        self._factories |= {self._place(worker.id): worker.factory for spec in specs for worker in spec.workers}

    def deliver(self, fragments: Iterable[Fragment]) -> None:
        if not (carriers := [fragment for fragment in fragments if fragment.env_statistics]):
            return
        latest = dict(self._latest)
        for fragment in carriers:
            place, new = self._place(fragment.worker), (fragment.serial, fragment.env_statistics or b"")
            latest[place] = max(latest.get(place, new), new)  # one that stands in may overtake its worker's others
        self._latest = latest

    def calls_for(self, worker: int) -> dict[str, bytes]:
        """By name, the call that a new worker needs before its first step, if it needs one.

        One without statistics of its own takes those of another with an equal factory.
        """
        place, latest = self._place(worker), self._latest
        alike = (other for other in sorted(latest) if self._factories.get(other) == self._factories[place])
        if (source := place if place in latest else next(alike, None)) is None:
            return {}
        return {LOAD_STATISTICS: pickle.dumps((LOAD_STATISTICS, (latest[source][1],), {}))}

    def state(self) -> dict[_Place, Any]:
        """As tensors, which `torch.load` accepts by default."""
        return {place: _converted(pickle.loads(each), torch.from_numpy) for place, (_, each) in self._latest.items()}

    def load(self, state: Mapping[_Place, Any]) -> None:
        try:
            arrays = {place: _converted(each, lambda tensor: tensor.numpy(force=True)) for place, each in state.items()}
        except (AttributeError, TypeError):
            raise ValueError("the checkpoint is damaged: its 'env_statistics' are not tensors by name") from None
        self._latest = {place: (-1, pickle.dumps(each)) for place, each in arrays.items()}


def _converted(statistics: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        kind: [{name: convert(value) for name, value in each.items()} for each in moments]
        for kind, moments in statistics.items()
    }
