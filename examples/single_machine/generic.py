"""Collect on this machine, from whichever node is ready or, with --sync, from all."""

from common import drain, node_layout, parse

from distcollect import DistributedDataCollector

args = parse(__doc__, backend=True)
factories, workers = node_layout(args)
collector = DistributedDataCollector(
    factories,
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=workers,
    launcher="mp",
    backend=args.backend,
    sync=args.sync,
)
drain(collector)
