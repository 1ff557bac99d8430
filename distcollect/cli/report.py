"""Show how far a data set is, and the means of its results."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
from typing import Any

from distcollect.cli import arguments, report_plot
from distcollect.datasets.columns import find_column
from distcollect.datasets.folder import Folder
from distcollect.datasets.means import Mean, Means, TaskGroup, numeric_columns
from distcollect.util.errors import printable

_FAILURES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, path = parser.add_argument, arguments.path
    add("dir", metavar="DIR", type=path, help="the output of record")
    add("--by", metavar="COLUMN", action="append", help="also for each of its values; `g` will do for `env_kwargs.g`")
    add("--column", metavar="COLUMN", action="append", help="only the means of this one; may be repeated")
    add("--json", action="store_true", help="print the same as JSON")
    add("--plot", metavar="FILE", type=path, help="also draw the means and intervals, as in results.png")


def execute(args: argparse.Namespace) -> int:
    if len(args.by or ()) > 1:
        raise ValueError("--by takes one column: give the tasks an entry that joins those")
    folder = Folder(args.dir)
    rows, failures = folder.summary(), folder.failures()
    total, finished = len(folder.task_ids), len(rows)
    counts = {
        "total": total,
        "finished": finished,
        "missing": total - finished - len(failures),
        "failed": len(failures),
    }
    by, columns = None, []
    if finished:  # until then the columns are not known
        by = args.by and find_column(args.by[0], rows.column_names, flag="--by")
        columns = [find_column(each, numeric_columns(rows), flag="--column") for each in args.column or ()]
        columns = columns or [name for name in numeric_columns(rows) if name != by]
    means = Means(rows, columns)
    everything, groups = means.of_all(), means.by(by) if by else []
    if args.plot:
        report_plot.save(args.plot, title=f"{args.dir}\n{_headline(counts)}", everything=everything, groups=groups)
    if args.json:
        report = {"complete": finished == total, "tasks": counts, "means": everything, "by": by, "groups": groups}
        lines = [json.dumps(_plain(report | {"failures": failures}), allow_nan=False)]
    else:
        lines = [_headline(counts), *_failure_lines(failures), *_table(everything, by, groups)]
    with contextlib.suppress(BrokenPipeError):
        print(*lines, sep="\n", flush=True)
    return 0


def _headline(counts: dict[str, int]) -> str:
    if counts["finished"] == counts["total"]:
        return f"Complete: all {counts['total']:,} tasks are finished."
    text = "INCOMPLETE: {finished:,} of {total:,} tasks are finished, {missing:,} missing and {failed:,} failed."
    return text.format(**counts) + " Means are of the finished ones." * bool(counts["finished"])


def _failure_lines(failures: list[dict[str, Any]]) -> list[str]:
    lines = [printable(f"Task {each['task_id']!r} failed: {each['error']}") for each in failures[:_FAILURES_SHOWN]]
    return lines + [f"--json has all {len(failures):,} failures."] * (len(failures) > len(lines))


def _table(everything: dict[str, Mean], by: str | None, groups: list[TaskGroup]) -> list[str]:
    """Each line stands by itself, for `grep`."""
    rows = [["column", *([by] if by else []), "tasks", "mean", "95% interval"]]
    for name, mean in everything.items():
        rows += [[name, str(group.value), *_cells(group.means[name])] for group in groups]
        rows.append([name, *(["(all)"] if by else []), *_cells(mean)])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * (len(widths) - 3) + [str.rjust, str.rjust, str.ljust]
    padded = [[pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows]
    return ["", *("  ".join(row).rstrip() for row in padded)] if everything else []


def _cells(mean: Mean) -> list[str]:
    def shown(value: float) -> str:
        return f"{value:.3f}" if mean.is_flag else f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"

    interval = "-" if math.isnan(mean.low) else f"{shown(mean.low)} to {shown(mean.high)}"
    return [f"{mean.count:,}", shown(mean.mean) if mean.count else "-", interval]


def _plain(value: Any) -> Any:
    """JSON has no numbers that are not finite."""
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        return {name: _plain(each) for name, each in (value if isinstance(value, dict) else vars(value)).items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
