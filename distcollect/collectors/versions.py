"""The learner's side of weight pushes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from distcollect.memory import Recycler
from distcollect.policies import RandomPolicy
from distcollect.rollout.weights import Weighted
from distcollect.transport.messages import Weights

#: Given the batches delivered in all, and since the current version began: is an automatic push due?
PushRule = Callable[[int, int], bool]


class Versions:
    def __init__(self, policy: Weighted, rule: PushRule) -> None:
        self.policy, self._rule = policy, rule
        self._memory = Recycler(keep=2)
        self.version = 0
        self._current: np.ndarray | None = None
        self._pending: np.ndarray | None = None
        self._pinned = False  # the next batch's weights were given explicitly, and no automatic push displaces them
        self._age = 0
        self._sent = False

    def push(self, weights: Any) -> None:
        policy = self.policy.policy
        if not self.policy.size and weights is None and policy is not None and not isinstance(policy, RandomPolicy):
            warnings.warn(
                "the policy has no parameters or buffers, so a push changes nothing in the workers", stacklevel=3
            )
        self._pending, self._pinned = self.policy.snapshot(self._memory, weights), weights is not None

    def _upcoming(self, batches: int) -> np.ndarray | None:
        """The snapshot that the next batch would make a new version of."""
        automatic = self._rule(batches, self._age) if self._current is not None else self._pending is None
        return self.policy.snapshot(self._memory) if automatic and not self._pinned else self._pending

    def commit(self, batches: int) -> Weights | None:
        """Settle the version for the batch that is being asked for. Returns it if the workers lack it."""
        if (upcoming := self._upcoming(batches)) is not None:
            self.version += self._current is not None
            self._current, self._age, self._sent = upcoming, 0, False
        self._pending, self._pinned = None, False
        self._age += 1
        assert self._current is not None
        sent, self._sent = self._sent, True
        return None if sent else Weights(self.version, self._current)

    def state(self, batches: int) -> dict[str, Any]:
        upcoming = self._upcoming(batches)
        data = self._current if upcoming is None else upcoming
        assert data is not None
        return {
            "policy_version": self.version,
            "policy_weights": {name: view.clone() for name, view in self.policy.views(data).items()},
            "weights_are_new": upcoming is not None and self._current is not None,
            "version_age": self._age,
        }

    def load(self, state: dict[str, Any]) -> None:
        self._current = self.policy.snapshot(self._memory, state["policy_weights"])
        self._pending, self._pinned = self._current if state["weights_are_new"] else None, True
        self.version, self._age = state["policy_version"], state["version_age"]
