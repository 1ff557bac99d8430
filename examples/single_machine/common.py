"""The flags, envs and progress bar that these examples share. sync.py shows a whole job without them."""

import argparse

from tqdm import tqdm

from distcollect import EnvCreator, GymEnv, ParallelEnv, set_gym_backend


def parse(description, *, backend):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--num_nodes", "--num-nodes", type=int, default=2, help="local processes that stand in for SLURM jobs")
    add("--num_workers", "--num-workers", type=int, default=1, help="envs on each node")
    add("--frames_per_batch", "--frames-per-batch", type=float, default=400, help="frames in each batch")
    add("--total_frames", "--total-frames", type=float, default=40_000, help="frames in all, such as 1e6")
    add("--env", default="ALE/Pong-v5", help="a gymnasium id")
    add("--gym_backend", "--gym-backend", default="gymnasium", choices=["gymnasium", "gym"], help="who makes the env")
    add(
        "--worker_parallelism",
        "--worker-parallelism",
        choices=["env", "collector"],
        default="collector",
        help="whether a node's envs form one ParallelEnv, or each has a worker with its own policy",
    )
    if backend:
        add("--backend", default="gloo", choices=["gloo", "nccl"], help="torch.distributed's backend")
    add("--sync", action="store_true", help="put every node in each batch")
    return parser.parse_args()


def node_layout(args):
    """The env factory of each node, and the number of workers on each."""
    with set_gym_backend(args.gym_backend):
        make_env = EnvCreator(GymEnv, name=args.env)
    if args.worker_parallelism == "env" and args.num_workers > 1:
        return [ParallelEnv(args.num_workers, make_env)] * args.num_nodes, 1
    return [make_env] * args.num_nodes, args.num_workers


def drain(collector):
    """Stand in for a training loop."""
    with collector:
        for _ in tqdm(collector, unit="frame", unit_scale=collector.frames_per_batch):
            pass
    print("collected {frames} frames at {frames_per_second:.0f} frames per second".format(**collector.stats()))
