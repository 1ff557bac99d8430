"""Collect on SLURM, with every node in each batch. This file is the whole job: copy it, and add a policy."""

import argparse

from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, EnvCreator, GymEnv, add_slurm_argument, set_gym_backend

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
add = parser.add_argument
add("--env", default="ALE/Pong-v5", help="a gymnasium id")
add("--gym_backend", "--gym-backend", default="gymnasium", choices=["gymnasium", "gym"], help="who makes the env")
add("--num_nodes", "--num-nodes", type=int, default=4, help="SLURM jobs that collect")
add("--num_workers", "--num-workers", type=int, default=1, help="worker processes on each node")
add("--frames_per_batch", "--frames-per-batch", type=float, default=800, help="frames in each batch")
add("--total_frames", "--total-frames", type=float, default=2_000_000, help="frames in all, such as 1e6")
add("--backend", default="gloo", choices=["gloo", "nccl"], help="torch.distributed's backend")
add("--slurm_partition", "--slurm-partition", help="the partition of the jobs")
add("--slurm_cpus_per_gpu", "--slurm-cpus-per-gpu", type=int, help="CPUs for each GPU")
add("--slurm_gpus_per_task", "--slurm-gpus-per-task", type=int, help="GPUs for each job")
add_slurm_argument(parser)
args = parser.parse_args()

with set_gym_backend(args.gym_backend):
    make_env = EnvCreator(GymEnv, name=args.env)  # each worker calls it, under this backend

collector = DistributedSyncDataCollector(
    [make_env] * args.num_nodes,  # a SLURM job for each entry
    policy=None,  # random actions
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=args.num_workers,
    backend=args.backend,
    slurm_kwargs={
        "slurm_partition": args.slurm_partition,
        "slurm_cpus_per_gpu": args.slurm_cpus_per_gpu,
        "slurm_gpus_per_task": args.slurm_gpus_per_task,
        **args.slurm_kwargs,
    },
)
with collector, tqdm(total=collector.total_frames, unit="frame") as bar:  # leaving the block cancels the jobs
    for batch in collector:
        bar.update(batch.numel())  # train on the batch here

stats = collector.stats()
print(f"collected {stats['frames']} frames at {stats['frames_per_second']:.0f} frames per second")
