"""Collect on SLURM over torch.distributed.rpc."""

from common import drain, env_creator, parse_submitit

from distcollect import RPCDataCollector

args = parse_submitit(__doc__, backend=False)
collector = RPCDataCollector(
    [env_creator(args)] * args.num_nodes,
    policy=None,  # random actions
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=args.num_workers,
    slurm_kwargs=args.slurm_kwargs,
    sync=args.sync,
)
drain(collector)
