"""REINFORCE under DDP, with one collector for each rank: torchrun --nproc-per-node 2 examples/torchrun_ddp.py"""

import argparse
import statistics

import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, GymEnv, SerialEnv, add_slurm_argument

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--launcher", default="mp")
parser.add_argument("--total_frames", "--total-frames", type=float, default=51_200, help="for each rank")
add_slurm_argument(parser)
args = parser.parse_args()

dist.init_process_group("gloo")  # collectors use private groups, and leave this one alone
rank = dist.get_rank()
net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
ddp = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
policy = TensorDictSequential(
    TensorDictModule(net, ["observation"], ["logits"]),  # the bare module: nodes are not part of DDP
    TensorDictModule(lambda logits: Categorical(logits=logits).sample(), ["logits"], ["action"]),
)

with DistributedSyncDataCollector(
    [SerialEnv(8, GymEnv, {"name": "CartPole-v1"})],
    policy,
    frames_per_batch=1024,
    total_frames=args.total_frames,
    seed=0,  # each rank mixes its number in
    launcher=args.launcher,
    slurm_kwargs=args.slurm_kwargs,
) as collector:
    for batch in tqdm(collector, unit="batch", disable=rank > 0):
        returns, goes_on = batch["next", "reward"][..., 0], ~batch["next", "done"][..., 0]
        for t in reversed(range(batch.shape[-1] - 1)):
            returns[..., t] += 0.97 * goes_on[..., t] * returns[..., t + 1]
        log_prob = Categorical(logits=ddp(batch["observation"])).log_prob(batch["action"])
        optimizer.zero_grad()
        (-log_prob * (returns - returns.mean()) / returns.std()).mean().backward()
        optimizer.step()

mean = statistics.fmean(collector.stats()["episode_returns"][-20:])
checksum = sum(parameter.sum().item() for parameter in net.parameters())
print(f"rank {rank}: mean return {mean:.1f}, sum of weights {checksum:.6f}\n", end="")
dist.destroy_process_group()
