"""The `distcollect` command. Each subcommand is a module with a docstring, `add_arguments` and `execute`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from distcollect import LaunchError, WorkerError, __version__
from distcollect.cli import doctor, export, report, run, status
from distcollect.util.errors import summary

COMMANDS = {"run": run, "status": status, "doctor": doctor, "report": report, "export": export}


class _Parser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="distcollect", description="Collect reinforcement-learning experience on a SLURM cluster.")
    parser.add_argument("--version", action="version", version=f"distcollect {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def _with_hyphens(word: str) -> str:
    """Take --total_frames, as the examples spell it, for --total-frames."""
    flag, equals, value = word.partition("=")
    return f"{flag.replace('_', '-')}{equals}{value}" if word.startswith("--") else word


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args([_with_hyphens(word) for word in (sys.argv[1:] if argv is None else argv)])
    try:
        return COMMANDS[args.command].execute(args)
    except (LaunchError, WorkerError, MemoryError, OSError, ValueError) as error:
        print(f"distcollect: {summary(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("distcollect: interrupted", file=sys.stderr)
        return 130
