"""A policy that plans 8 moves at a time learns to imitate an expert, on slow envs that share one copy of it."""

import argparse
import statistics
import time

import gymnasium
import numpy as np
import torch
from torch import nn

from distcollect import DistributedDataCollector, add_slurm_argument

HORIZON, SPEED = 8, 0.1


class Reach(gymnasium.Env):
    """Move a hand to its target, which is what it observes. Sleep stands in for a simulator whose steps are uneven."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.steps = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.offset, {}

    def step(self, action):
        time.sleep(0.05 if self.np_random.random() < 0.1 else 0.005)
        self.offset, self.steps = self.offset - SPEED * action, self.steps + 1
        has_arrived = bool(np.abs(self.offset).max() < SPEED)
        return self.offset, float(has_arrived), has_arrived, self.steps == 24, {}


def expert(offset):
    """The next moves of the shortest way: [rows, horizon, 2]."""
    moves = []
    for _ in range(HORIZON):
        moves.append((offset / SPEED).clamp(-1, 1))
        offset = offset - SPEED * moves[-1]
    return torch.stack(moves, -2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--launcher", default="mp")
parser.add_argument("--batches", type=int, default=12)
parser.add_argument("--num_workers", "--num-workers", type=int, default=16)
add_slurm_argument(parser)
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)
layers = [nn.Linear(2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, HORIZON * 2), nn.Tanh()]
policy = nn.Sequential(*layers, nn.Unflatten(-1, (HORIZON, 2)))
optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

with DistributedDataCollector(
    [Reach],
    policy,
    trajs_per_batch=32,
    traj_format="cat",
    inference="node",
    action_chunk=4,  # half of each plan is played
    num_workers_per_collector=args.num_workers,
    update_after_each_batch=True,
    launcher=args.launcher,
    slurm_kwargs=args.slurm_kwargs,
) as collector:
    for _ in range(args.batches):
        batch = next(collector)
        planned_from = batch["observation"][batch["collector", "chunk_step"] == 0]
        for _ in range(20):
            optimizer.zero_grad()
            nn.functional.mse_loss(policy(planned_from), expert(planned_from)).backward()
            optimizer.step()
        success = statistics.fmean(episode["return"] for episode in collector.pop_episodes())
        print(f"{success:.0%} of the episodes reached their target")
    [server] = collector.stats()["servers"]

print(f"the server was busy for {server['busy_share']:.0%} of the time, with {server['mean_rows']:.1f} rows a call")
print(f"mean return: {success:.2f}")
