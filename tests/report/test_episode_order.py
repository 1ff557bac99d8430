import functools
import time

import gymnasium

import distcollect as dc


class Late(gymnasium.vector.VectorWrapper):
    """A wrapper makes the vector env spend a dummy step on each reset, so its worker adds up its episodes."""

    def __init__(self, seconds):
        super().__init__(gymnasium.make_vec("Pendulum-v1", 1, vectorization_mode="sync", max_episode_steps=2))
        self.seconds = seconds

    def step(self, actions):
        time.sleep(self.seconds)
        return super().step(actions)


def test_episodes_that_end_on_one_step_are_logged_by_worker_whichever_fragment_came_first():
    factories = [functools.partial(Late, 0.05), functools.partial(Late, 0)]
    with dc.MultiSyncDataCollector(factories, frames_per_batch=8, interchangeable=True) as collector:
        next(collector)
        assert [episode["worker_id"] for episode in collector.pop_episodes()] == [0, 1, 0, 1]
