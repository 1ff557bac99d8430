"""The plan for a recording: a cluster's, whose workers write their episodes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from distcollect.batches.data_set import DataSetBatches
from distcollect.batches.task_list import TaskList
from distcollect.batches.topology import Topology
from distcollect.collectors.cluster import ClusterPlan
from distcollect.datasets.publisher import Publisher
from distcollect.learner.data_set_run import DataSetRun
from distcollect.transport.messages import NodeSpec, StorageSpec


@dataclass(frozen=True, kw_only=True)
class DataSetPlan(ClusterPlan):
    tasks: TaskList
    publisher: Publisher
    storage: StorageSpec

    @functools.cached_property
    def stages(self) -> tuple[Sequence[int], Sequence[int]]:
        """The places of the tasks to run. Those that failed in an earlier call come last."""
        ids, failures = self.tasks.ids, self.publisher.failures
        missing = [place for place, id in enumerate(ids) if id not in self.publisher.finished]
        return [each for each in missing if ids[each] not in failures], [
            each for each in missing if ids[each] in failures
        ]

    @property
    def first_nodes(self) -> int:
        """No more than can have a task."""
        return min(len(self.entries), -(-sum(map(len, self.stages)) // self.topology.workers_per_node))

    def _batches(self, topology: Topology) -> DataSetBatches:
        return DataSetBatches(
            topology=topology, options=self.collect, workers=self.workers, tasks=self.tasks, stages=self.stages
        )

    def _adapt(self, spec: NodeSpec) -> NodeSpec:
        return replace(
            spec,
            storage=self.storage,
            options=replace(spec.options, is_evaluation=True),
            compression=None,  # no frame crosses a link, and a file's images are in colour
            isolate_workers=spec.isolate_workers or self.cluster.launcher != "mp",  # a failed task costs no job
        )

    def _make_run(self, **arguments: Any) -> DataSetRun:
        to_run = sum(map(len, self.stages))
        return DataSetRun(publisher=self.publisher, tasks=len(self.tasks), to_run=to_run, **arguments)

    def _seeds_rank(self) -> int:
        return 0

    def _is_interchangeable(self) -> bool:
        return self.workers.interchangeable

    def _unlike_factories(self, count: int) -> None:
        raise ValueError(
            f"create_env_fn has {count} different factories, counting their keyword arguments, but any worker may get "
            'any task. Say which env a task needs in its "env_kwargs". If the factories make the same env, pass '
            "interchangeable=True"
        )
