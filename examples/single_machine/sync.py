"""Collect on this machine, with every node in each batch. This file is the whole job: copy it, and add a policy."""

import argparse

from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, EnvCreator, GymEnv, ParallelEnv, set_gym_backend

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
add = parser.add_argument
add("--env", default="ALE/Pong-v5", help="a gymnasium id")
add("--gym_backend", "--gym-backend", default="gymnasium", choices=["gymnasium", "gym"], help="who makes the env")
add("--num_nodes", "--num-nodes", type=int, default=2, help="local processes that stand in for SLURM jobs")
add("--num_workers", "--num-workers", type=int, default=1, help="envs on each node")
add("--frames_per_batch", "--frames-per-batch", type=float, default=400, help="frames in each batch")
add("--total_frames", "--total-frames", type=float, default=40_000, help="frames in all, such as 1e6")
add("--backend", default="gloo", choices=["gloo", "nccl"], help="torch.distributed's backend")
add(
    "--worker_parallelism",
    "--worker-parallelism",
    choices=["env", "collector"],
    default="collector",
    help="whether a node's envs form one ParallelEnv, or each has a worker with its own policy",
)
args = parser.parse_args()

with set_gym_backend(args.gym_backend):
    make_env = EnvCreator(GymEnv, name=args.env)  # each worker calls it, under this backend
workers_per_node = args.num_workers
if args.worker_parallelism == "env" and args.num_workers > 1:
    make_env, workers_per_node = ParallelEnv(args.num_workers, make_env), 1

collector = DistributedSyncDataCollector(
    [make_env] * args.num_nodes,  # a node for each entry
    policy=None,  # random actions
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=workers_per_node,
    backend=args.backend,
    launcher="mp",  # "submitit" would make each node a SLURM job
)
with collector, tqdm(total=collector.total_frames, unit="frame") as bar:  # leaving the block stops the nodes
    for batch in collector:
        bar.update(batch.numel())  # train on the batch here

stats = collector.stats()
print(f"collected {stats['frames']} frames at {stats['frames_per_second']:.0f} frames per second")
