"""Collect on this machine, with every node in each batch."""

from common import drain, node_layout, parse

from distcollect import DistributedSyncDataCollector

args = parse(__doc__, backend=True, sync=False)
factories, workers = node_layout(args)
collector = DistributedSyncDataCollector(
    factories,
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=workers,
    launcher="mp",
    backend=args.backend,
)
drain(collector)
