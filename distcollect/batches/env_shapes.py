"""Checks, as each worker joins, that its envs fit the batches."""

from __future__ import annotations

import math

from distcollect.batches.topology import Topology
from distcollect.data.arrays import Shape
from distcollect.transport.messages import Joined, NodeSpec
from distcollect.util import checks


class EnvShapes:
    """The batch size of each worker's env."""

    def __init__(self, *, topology: Topology, spec: NodeSpec) -> None:
        self._topology, self._spec = topology, spec
        self._sizes: dict[int, Shape] = {}

    def of(self, worker: int) -> Shape:
        return self._sizes[worker]

    @property
    def group_size(self) -> int:
        """How many envs each worker has, in a run of whole episodes. One of them must have joined."""
        return math.prod(next(iter(self._sizes.values())))

    def admit(self, joined: Joined) -> None:
        """Raises a `ValueError` if this worker's fragments could not go into batches."""
        worker, size, slots = joined.worker, joined.batch_size, self._topology.slots
        for other, its_size in self._sizes.items():
            if its_size != size and (self._spec.frames is None or self._topology.share_batches(worker, other)):
                raise ValueError(
                    f"envs that share a batch need the same batch size, but worker {other}'s has {list(its_size)} "
                    f"and worker {worker}'s has {list(size)}"
                )
        self._sizes[worker] = size
        if self._spec.frames is None:  # whole episodes need no even shares, and no reset in the middle of a fragment
            return
        checks.shares_evenly(self._spec.frames * slots, slots * math.lcm(*map(math.prod, self._sizes.values())))
        if self._spec.options.max_frames_per_traj is not None and not joined.partial_resets:
            raise ValueError(
                f"max_frames_per_traj needs envs that can be reset one by one, and worker {worker}'s vector env "
                "cannot: use -1, and give the envs a time limit of their own"
            )
