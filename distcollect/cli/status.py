"""Show how a run is doing."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.live import Live

from distcollect.cli import arguments, status_plot, status_table
from distcollect.cli.status_ranks import RunReader
from distcollect.cli.status_reader import Reading, find_run

_REDRAW_SECONDS = 1.0
#: Text for a pipe is not wrapped, so that `grep` finds a node's whole row.
_PIPE_WIDTH = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, arguments.path
    add("run_dir", metavar="RUN_DIR", nargs="?", type=path, help="a run's folder, or a log folder for its newest run")
    add("--log-dir", metavar="DIR", type=path, default="distcollect-logs", help="where to look without RUN_DIR")
    add("--watch", action="store_true", help="redraw until the run ends")
    add("--json", action="store_true", help="print the keys of stats(), and the run's state under 'run'")
    add("--plot", metavar="FILE", type=path, help="also draw rate, lag and return over time, as in run.png")


def execute(args: argparse.Namespace) -> int:
    # Neither Ctrl-C nor `| head` is an error, and the run is not affected.
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        reader = RunReader(find_run(args.run_dir or args.log_dir))
        if args.plot:
            status_plot.save(reader.read(), args.plot)
        show = _print_json if args.json else _print_table
        if args.watch:
            if sys.stdout.isatty() and not args.json:
                _redraw_until_the_end(reader)
            else:
                for reading in _changes(reader):
                    show(reading)
            if args.plot:
                status_plot.save(reader.read(), args.plot)
        show(reader.read())
    return 0


def _until_the_end(reader: RunReader) -> Iterator[Reading]:
    """A silent run has not ended, since its learner may only be paused."""
    while (reading := reader.read()).status.state == "alive":
        yield reading
        time.sleep(_REDRAW_SECONDS)


def _changes(reader: RunReader) -> Iterator[Reading]:
    shown = None
    for reading in _until_the_end(reader):
        if (latest := (reading.status.written_at, reading.state)) != shown:
            shown = latest
            yield reading


def _redraw_until_the_end(reader: RunReader) -> None:
    console = Console()
    with Live(console=console, auto_refresh=False, screen=True) as live:
        for reading in _until_the_end(reader):
            live.update(status_table.render_to_fit(reading, console), refresh=True)


def _print_table(reading: Reading) -> None:
    if sys.stdout.isatty():
        console = Console()
        console.print(status_table.render(reading, width=console.width))
        return
    page = status_table.render(reading, width=_PIPE_WIDTH)
    for line in Console(width=_PIPE_WIDTH).render_lines(page, pad=False):
        print("".join(segment.text for segment in line).rstrip())
    print(flush=True)


def _print_json(reading: Reading) -> None:
    print(json.dumps(_as_json(reading), allow_nan=False), flush=True)


def _as_json(reading: Reading) -> dict[str, Any]:
    run = dataclasses.asdict(reading.status)
    stats = run.pop("stats")
    del run["history"]
    run |= {
        "state": reading.state,
        "run_dir": str(reading.run_dir),
        "seconds_since_written": reading.seconds_since_written,
    }
    ranks = {"ranks": [each and _as_json(each) for each in reading.ranks]} if reading.ranks else {}
    return {**stats, "run": run, **ranks}
