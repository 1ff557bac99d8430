"""Collect over RPC on a cluster where jobs cannot submit jobs. Run this on the login host."""

from common import drain, env_creator, parse_delayed

from distcollect import RPCDataCollector, submitit_delayed_launcher

args = parse_delayed(__doc__)


@submitit_delayed_launcher(
    num_jobs=args.num_jobs,
    framework="rpc",
    tcpport=args.tcp_port,
    submitit_main_conf=args.main_conf,
    submitit_collection_conf=args.node_conf,
)
def main():
    collector = RPCDataCollector(
        [env_creator(args)] * args.num_jobs,
        frames_per_batch=args.frames_per_batch,
        total_frames=args.total_frames,
        num_workers_per_collector=args.num_workers,
        sync=args.sync,
        launcher="submitit_delayed",
    )
    drain(collector)


main()
