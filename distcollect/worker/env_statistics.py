"""A worker's side of the running statistics that its env's wrappers keep."""

from __future__ import annotations

import pickle

from distcollect.data.running_statistics import are_equal, shared_out
from distcollect.envs.array_env import ArrayEnv


class WrapperStatistics:
    """Tells the learner what the wrappers have learnt since the factory made them."""

    def __init__(self, env: ArrayEnv, *, is_evaluation: bool) -> None:
        self._env, self._is_evaluation = env, is_evaluation
        self._as_built = env.running_statistics()

    def pickled(self) -> bytes | None:
        """None if there are no such wrappers, or if they are frozen."""
        if not self._as_built or are_equal(present := self._env.running_statistics(), self._as_built):
            return None
        if self._is_evaluation:
            raise ValueError(
                f"the env has a normalising wrapper that is still learning (it keeps {' and '.join(present)}), so the "
                "policy would be scored with other statistics than it was trained with. Use distcollect's RunningNorm "
                "in the policy instead, or give the wrapper its statistics and freeze it in the factory, as with "
                "update_running_mean = False"
            )
        return pickle.dumps(present)

    def load(self, pickled: bytes) -> None:
        [own] = shared_out(pickle.loads(pickled), like=[self._as_built])
        self._env.load_running_statistics(own)
