"""Collect on this machine over torch.distributed.rpc."""

from common import drain, node_layout, parse

from distcollect import RPCDataCollector

args = parse(__doc__, backend=False)
factories, workers = node_layout(args)
collector = RPCDataCollector(
    factories,
    frames_per_batch=args.frames_per_batch,
    total_frames=args.total_frames,
    num_workers_per_collector=workers,
    launcher="mp",
    sync=args.sync,
)
drain(collector)
