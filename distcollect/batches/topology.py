"""Which workers share a batch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distcollect.batches.scheduler import Team
from distcollect.data.arrays import Shape


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Workers are numbered node by node: with 2 on each, node 1 has workers 2 and 3.

    The ranks of a joint run take the numbers in turn: those two are then 5 and 7 on the second of two ranks.
    """

    workers_per_node: int
    #: Whether every node is in each batch.
    nodes_share_batches: bool
    #: Whether all the workers of a node are in each of its batches. Otherwise they take turns.
    workers_share_batches: bool
    #: A batch's dimensions in front of those of one worker's fragment.
    leading_shape: Shape
    #: For each entry of `create_env_fn`, a number that it shares with those whose workers may do its work.
    kinds: tuple[int, ...] = (0,)
    #: This learner's place among those of the run.
    rank: int = 0
    world_size: int = 1

    @property
    def slots(self) -> int:
        """How many fragments make a batch."""
        return math.prod(self.leading_shape)

    def node_of(self, worker: int) -> int:
        return worker // self.world_size // self.workers_per_node

    def workers_of(self, node: int) -> range:
        span = self.workers_per_node * self.world_size
        return range(node * span + self.rank, (node + 1) * span, self.world_size)

    def kind_of(self, worker: int) -> int:
        return self.kind_in_turn(self.node_of(worker))

    def kind_in_turn(self, number: int) -> int:
        """The kind of the node, or of the group of episodes, with this number. Both take the entries in turn."""
        return self.kinds[number % len(self.kinds)]

    def share_batches(self, first: int, second: int) -> bool:
        """Whether these two workers' fragments may be in the same batch."""
        on_one_node = self.node_of(first) == self.node_of(second)
        return first == second or self.nodes_share_batches or (self.workers_share_batches and on_one_node)

    def teams(self, nodes: range) -> list[Team]:
        """The teams that these nodes form. For two nodes of two workers, each team's slots are:

        ==============  ======================  ======================
                        workers share batches   workers take turns
        ==============  ======================  ======================
        nodes share     [0] [1] [2] [3]         [0, 1] [2, 3]
        nodes do not    [0] [1], and [2] [3]    four teams of one slot
        ==============  ======================  ======================
        """
        by_node = [list(self.workers_of(node)) for node in nodes]
        everyone = [worker for workers in by_node for worker in workers]
        if self.nodes_share_batches and self.workers_share_batches:
            return [Team(slots=[[worker] for worker in everyone])]
        if self.nodes_share_batches:
            return [Team(slots=by_node)]
        if self.workers_share_batches:
            return [Team(slots=[[worker] for worker in workers]) for workers in by_node]
        return [Team(slots=[[worker]]) for worker in everyone]
