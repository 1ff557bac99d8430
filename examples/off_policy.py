"""DQN on CartPole: async batches feed a replay buffer, and the nodes collect while the learner trains."""

import argparse
import copy
import statistics

import torch
from torch import nn
from tqdm import tqdm

from distcollect import DistributedDataCollector, GymEnv, add_slurm_argument


class ReplayBuffer:
    def __init__(self, capacity):
        self.capacity, self.added, self.frames = capacity, 0, None

    def extend(self, batch):
        batch = batch.reshape(-1)
        if self.frames is None:
            self.frames = batch[0].expand(self.capacity).clone()
        self.frames[torch.arange(self.added, self.added + len(batch)) % self.capacity] = batch
        self.added += len(batch)

    def sample(self, count):
        return self.frames[torch.randint(min(self.added, self.capacity), (count,))]


class EpsilonGreedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
        self.register_buffer("epsilon", torch.tensor(1.0))  # a buffer, so that pushes carry it

    def forward(self, observation):
        return torch.randint(2, ()) if torch.rand(()) < self.epsilon else self.q(observation).argmax(-1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--launcher", default="mp")
parser.add_argument("--total_frames", "--total-frames", type=float, default=40_000)
add_slurm_argument(parser)
args = parser.parse_args()

torch.set_num_threads(1)
policy = EpsilonGreedy()
target = copy.deepcopy(policy.q)
optimizer = torch.optim.Adam(policy.parameters(), 2e-3)
replay = ReplayBuffer(50_000)

with DistributedDataCollector(
    [lambda: GymEnv("CartPole-v1")] * 2,
    policy,
    frames_per_batch=250,
    total_frames=args.total_frames,
    init_random_frames=1000,
    update_after_each_batch=True,
    launcher=args.launcher,
    slurm_kwargs=args.slurm_kwargs,
) as collector:
    for batch in tqdm(collector, unit="batch"):
        replay.extend(batch)
        target.load_state_dict(policy.q.state_dict())
        for _ in range(64):
            sample = replay.sample(64)
            with torch.no_grad():
                later = target(sample["next", "observation"]).amax(-1, keepdim=True) * ~sample["next", "terminated"]
            value = policy.q(sample["observation"]).gather(-1, sample["action"][:, None])
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(value, sample["next", "reward"] + 0.99 * later).backward()
            optimizer.step()
        policy.epsilon.fill_(max(0.04, 1 - replay.added / 8000))

print(f"frames in the replay buffer: {min(replay.added, replay.capacity)}")
print(f"mean return: {statistics.fmean(collector.stats()['episode_returns'][-20:]):.1f}")
