"""Collect on SLURM, from whichever node is ready or, with --sync, from all."""

from common import drain, env_creator, parse_submitit

from distcollect import DistributedDataCollector

args = parse_submitit(__doc__, backend=True)
collector = DistributedDataCollector(
    [env_creator(args)] * args.num_nodes,
    policy=None,  # random actions
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=args.num_workers,
    slurm_kwargs=args.slurm_kwargs,
    backend=args.backend,
    sync=args.sync,
)
drain(collector)
