"""The flags, env and progress bar that the examples in this folder share."""

import argparse

import gym
from tqdm import tqdm

from distcollect import EnvCreator, GymEnv, set_gym_backend


def _parser(description, *flags):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, short, options in (
        ("num_workers", (), {"type": int, "default": 1, "help": "worker processes on each node"}),
        ("frames_per_batch", (), {"type": int, "default": 800, "help": "frames in each batch"}),
        ("total_frames", (), {"type": int, "default": 2_000_000, "help": "frames in all"}),
        ("env", (), {"default": "ALE/Pong-v5", "help": "a gym id"}),
        *flags,
    ):
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *short]), **options)
    return parser


SYNC = ("sync", (), {"action": "store_true", "help": "put every node in each batch"})
BACKEND = ("backend", (), {"default": "gloo", "choices": ["gloo", "nccl"], "help": "torch.distributed's backend"})


def parse_submitit(description, *flags):
    """The arguments of an example that submits its nodes itself, with `slurm_kwargs` filled in."""
    args = _parser(
        description,
        ("num_nodes", (), {"type": int, "default": 4, "help": "SLURM jobs that collect"}),
        ("slurm_partition", (), {"help": "the partition of those jobs"}),
        ("slurm_cpus_per_gpu", (), {"type": int, "help": "CPUs for each GPU"}),
        ("slurm_gpus_per_task", (), {"type": int, "help": "GPUs for each job"}),
        *flags,
    ).parse_args()
    args.slurm_kwargs = {name: value for name, value in vars(args).items() if name.startswith("slurm_")}
    return args


def parse_delayed(description):
    """The arguments of an example under the delayed launcher, with `main_conf` and `node_conf` filled in."""
    args = _parser(
        description,
        ("partition", ("-p",), {"help": "the partition of all jobs"}),
        ("num_jobs", (), {"type": int, "default": 4, "help": "SLURM jobs that collect"}),
        ("tcp_port", (), {"type": int, "help": "the learner's port; any free one if unset"}),
        ("gpus_per_node", ("-G",), {"type": int, "default": 0, "help": "GPUs for each job that collects"}),
        ("cpus_per_task", ("-c",), {"type": int, "help": "CPUs for each job; one for each process if unset"}),
        ("time", ("-t",), {"default": "1:00:00", "help": "the time limit of all jobs"}),
        SYNC,
    ).parse_args()
    args.main_conf = {"slurm_partition": args.partition, "slurm_time": args.time, "cpus_per_task": args.cpus_per_task}
    args.node_conf = {**args.main_conf, "gpus_per_node": args.gpus_per_node}
    return args


def env_creator(name):
    with set_gym_backend(gym):
        return EnvCreator(GymEnv, name=name)


def drain(collector):
    """Stand in for a training loop."""
    with collector, tqdm(total=collector.total_frames, unit="frame") as bar:
        for batch in collector:
            bar.update(batch.numel())
    stats = collector.stats()
    print(f"collected {stats['frames']} frames at {stats['frames_per_second']:.0f} frames per second")
