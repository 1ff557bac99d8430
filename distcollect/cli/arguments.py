"""The flags and value types that the commands share."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from distcollect import add_slurm_argument


def count(text: str) -> int:
    try:
        number = float(text)  # takes 1e6 and 100_000
    except ValueError:
        number = 0
    if not 1 <= number < 2**53 or number % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1, such as 8000")
    return int(number)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ of --out=~/data alone


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--partition", metavar="P", help="the SLURM partition")
    add_slurm_argument(parser)
    parser.add_argument(
        "--log-dir", metavar="DIR", type=path, default="distcollect-logs", help="a folder shared with the nodes"
    )
    parser.add_argument("--master-addr", metavar="HOST", help="this host's address, if the one found is wrong")
    parser.add_argument("--tcp-port", metavar="PORT", type=count, help="the one port that nodes call, for a firewall")


def cluster_options(args: argparse.Namespace) -> dict[str, Any]:
    """The collector arguments that those flags stand for."""
    return {
        "slurm_kwargs": {"slurm_partition": args.partition, **args.slurm_kwargs},
        "log_dir": args.log_dir,
        "master_addr": args.master_addr,
        "tcp_port": args.tcp_port,
    }
