"""The flags, env and progress bar that these examples share. sync.py shows a whole job without them."""

import argparse

from tqdm import tqdm

from distcollect import EnvCreator, GymEnv, add_slurm_argument, set_gym_backend


def _parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="ALE/Pong-v5", help="a gymnasium id")
    add("--gym_backend", "--gym-backend", default="gymnasium", choices=["gymnasium", "gym"], help="who makes the env")
    add("--num_workers", "--num-workers", type=int, default=1, help="worker processes on each node")
    add("--frames_per_batch", "--frames-per-batch", type=float, default=800, help="frames in each batch")
    add("--total_frames", "--total-frames", type=float, default=2_000_000, help="frames in all, such as 1e6")
    add("--sync", action="store_true", help="put every node in each batch")
    add_slurm_argument(parser)
    return parser


def parse_submitit(description, *, backend):
    """The arguments of an example that submits its nodes itself, with every job parameter in `slurm_kwargs`."""
    parser = _parser(description)
    add = parser.add_argument
    add("--num_nodes", "--num-nodes", type=int, default=4, help="SLURM jobs that collect")
    add("--slurm_partition", "--slurm-partition", help="the partition of those jobs")
    add("--slurm_cpus_per_gpu", "--slurm-cpus-per-gpu", type=int, help="CPUs for each GPU")
    add("--slurm_gpus_per_task", "--slurm-gpus-per-task", type=int, help="GPUs for each job")
    if backend:
        add("--backend", default="gloo", choices=["gloo", "nccl"], help="torch.distributed's backend")
    args = parser.parse_args()
    args.slurm_kwargs = {
        "slurm_partition": args.slurm_partition,
        "slurm_cpus_per_gpu": args.slurm_cpus_per_gpu,
        "slurm_gpus_per_task": args.slurm_gpus_per_task,
        **args.slurm_kwargs,
    }
    return args


def parse_delayed(description):
    """The arguments of an example under the delayed launcher. --slurm goes into `main_conf` and `node_conf` alike."""
    parser = _parser(description)
    add = parser.add_argument
    add("--partition", "-p", help="the partition of all jobs")
    add("--num_jobs", "--num-jobs", type=int, default=4, help="SLURM jobs that collect")
    add("--tcp_port", "--tcp-port", type=int, help="the learner's port; any free one if unset")
    add("--gpus_per_node", "--gpus-per-node", "-G", type=int, default=0, help="GPUs for each job that collects")
    add("--cpus_per_task", "--cpus-per-task", "-c", type=int, help="CPUs for each job; one for each process if unset")
    add("--time", "-t", default="1:00:00", help="the time limit of all jobs")
    args = parser.parse_args()
    args.main_conf = {
        "slurm_partition": args.partition,
        "slurm_time": args.time,
        "cpus_per_task": args.cpus_per_task,
        **args.slurm_kwargs,
    }
    args.node_conf = {"gpus_per_node": args.gpus_per_node, **args.main_conf}
    return args


def env_creator(args):
    with set_gym_backend(args.gym_backend):
        return EnvCreator(GymEnv, name=args.env)


def drain(collector):
    """Stand in for a training loop."""
    with collector, tqdm(total=collector.total_frames, unit="frame") as bar:
        for batch in collector:
            bar.update(batch.numel())
    stats = collector.stats()
    print(f"collected {stats['frames']} frames at {stats['frames_per_second']:.0f} frames per second")
