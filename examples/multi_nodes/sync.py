"""Collect on SLURM, with every node in each batch."""

from common import BACKEND, drain, env_creator, parse_submitit

from distcollect import DistributedSyncDataCollector

args = parse_submitit(__doc__, BACKEND)
collector = DistributedSyncDataCollector(
    [env_creator(args.env)] * args.num_nodes,
    policy=None,  # random actions
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=args.num_workers,
    slurm_kwargs=args.slurm_kwargs,
    backend=args.backend,
)
drain(collector)
