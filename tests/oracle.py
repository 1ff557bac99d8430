"""Checks of delivered data against plain loops, and against what the fake envs stamp."""

import gymnasium
import numpy as np

from tests.helpers import rows


class SeedSpy(gymnasium.Wrapper):
    """Remembers its seed, so that a plain loop can replay its episodes."""

    def reset(self, *, seed=None, options=None):
        self.seed_used = getattr(self, "seed_used", None) if seed is None else seed
        return super().reset(seed=seed, options=options)


def assert_replays(stream, env, seed, key="observation"):
    """`stream` is what the plain gym env `env` gives for the same seed and actions. Returns the episodes that ended."""
    observation, _ = env.reset(seed=seed)
    actions, following = stream["action"].numpy(), stream["next"]
    if hasattr(env.action_space, "n") and actions.ndim == 2:
        actions = actions.argmax(-1)
    columns = [
        stream[key],
        following[key],
        *(following[name][:, 0] for name in ("reward", "terminated", "truncated", "done")),
    ]
    episodes = 0
    for action, before, after, *outcome in zip(actions, *(column.numpy() for column in columns), strict=True):
        assert np.array_equal(before, observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        assert np.array_equal(after, observation)
        assert outcome == [np.float32(reward), terminated, truncated, terminated or truncated]
        if terminated or truncated:
            observation, _ = env.reset()
            episodes += 1
    return episodes


class Ledger:
    """Audits batches of `Stamped`: no step twice, rows and trajectories consecutive, ids and streams never reused."""

    def __init__(self):
        self.stamps, self.draws, self.last_of, self.frames = set(), set(), {}, 0

    def add(self, batch):
        for row in rows(batch):
            before, after = row["observation"].tolist(), row["next", "observation"].tolist()
            name, first = before[0][:2]
            assert [step[:2] for step in before] == [[name, first + t] for t in range(len(before))]
            ids, done = row["collector", "traj_ids"].tolist(), row["next", "done"][:, 0].tolist()
            for now, later, id, ended in zip(before, after, ids, done, strict=True):
                assert later[:3] == [name, now[1] + 1, now[2] + 1]
                assert (name, now[1]) not in self.stamps and later[3] not in self.draws
                assert self.last_of.get(id, now) == now
                self.stamps.add((name, now[1]))
                self.draws.add(later[3])
                self.last_of[id] = None if ended else later
        self.frames += batch.numel()
