"""Write a data set's episodes for Minari or LeRobot, or as videos."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import tempfile
from fractions import Fraction
from pathlib import Path

from distcollect.cli import arguments
from distcollect.datasets.folder import EPISODES, SUMMARY, Folder
from distcollect.export.source import Source

#: Each is a file in `export/` and an extra. Its `write` takes these flags.
FORMATS = {"minari": (), "lerobot": ("fps", "task", "task_column"), "mp4": ("fps", "camera")}
_MOST_FPS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dir", metavar="DIR", type=arguments.path, help="the output of record")
    add("--to", required=True, type=str.lower, choices=FORMATS, help="the format, which needs the extra of that name")
    add("dest", metavar="DEST", type=arguments.path, help="a folder that does not exist yet")
    add("--without", metavar="COLUMN", action="append", default=[], help="leave this entry out; may be repeated")
    add("--fps", metavar="N", type=_frame_rate, help="steps for each second; lerobot and mp4 need it")
    add("--task", metavar="TEXT", help="for lerobot: what the robot is asked to do in every episode")
    add("--task-column", metavar="COLUMN", help="for lerobot: the summary's column, or the entry, that has that text")
    add("--camera", metavar="COLUMN", help="for mp4: which image, if there are several")


def _frame_rate(text: str) -> Fraction:
    with contextlib.suppress(ValueError):
        if 1 / _MOST_FPS <= float(text) <= _MOST_FPS:
            return Fraction(float(text)).limit_denominator(1001)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {_MOST_FPS}, such as 30")


def execute(args: argparse.Namespace) -> int:
    flags = {name: value for each in FORMATS.values() for name in each if (value := getattr(args, name)) is not None}
    for name in flags.keys() - FORMATS[args.to]:
        raise ValueError(f"--to {args.to} takes no --{name.replace('_', '-')}")
    if "fps" in FORMATS[args.to] and args.fps is None:
        raise ValueError(f"--to {args.to} needs a frame rate, which a data set does not have: pass --fps")
    folder, dest = Folder(args.dir), Path(os.path.abspath(args.dest))
    source = Source(folder, without=args.without)
    _require_free(dest, args.dir)
    try:
        writer = importlib.import_module(f"distcollect.export.{args.to}")
    except ImportError as error:
        raise ValueError(
            f"--to {args.to} needs the extra {args.to}, as in `pip install '.[{args.to}]'` ({error})"
        ) from None
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-export-", dir=dest.parent) as partial:
        writer.write(source, Path(partial, dest.name), **flags)
        _require_free(dest, args.dir)
        Path(partial, dest.name).rename(dest)
    finished, total = len(folder.rows), len(folder.task_ids)
    caution = f"INCOMPLETE: {finished:,} of {total:,} tasks are finished. " * (finished < total)
    print(f"{caution}Wrote {len(source.summary):,} episodes to {args.dest}")
    return 0


def _require_free(dest: Path, data_set: Path) -> None:
    if os.path.lexists(dest):
        raise FileExistsError(f"{dest} exists, and is never overwritten: choose another DEST")
    if any(dest.resolve().is_relative_to(data_set.resolve() / name) for name in (EPISODES, SUMMARY)):
        raise ValueError(f"{dest} would lie among the data set's own files: choose another DEST")
