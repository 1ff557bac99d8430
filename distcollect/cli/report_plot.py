"""Draws the means of a data set's results."""

from __future__ import annotations

import textwrap
from pathlib import Path

from distcollect.cli import figures
from distcollect.datasets.means import Mean, TaskGroup
from distcollect.util.errors import printable

_MOST_GROUPS, _MOST_COLUMNS = 200, 24
_PANELS_IN_A_ROW = 4
_LONGEST_LABEL = 40


def save(path: Path, *, title: str, everything: dict[str, Mean], groups: list[TaskGroup]) -> None:
    """A panel for each column, with a line for each group."""
    if len(groups) > _MOST_GROUPS or not 0 < len(everything) <= _MOST_COLUMNS:
        raise ValueError(
            f"--plot draws 1 to {_MOST_COLUMNS} columns of finished tasks, for up to {_MOST_GROUPS} values of --by, "
            f"but there are {len(everything)} and {len(groups):,}. --column chooses some"
        )
    labels = [*(_label(group.value) for group in groups), "(all)"]
    across, down = min(len(everything), _PANELS_IN_A_ROW), -(-len(everything) // _PANELS_IN_A_ROW)
    width = max(7, 2 + 2.6 * across)
    figure = figures.new(width=width, height=0.6 + down * (0.8 + 0.2 * len(labels)))
    lines = [line for each in title.rsplit("\n", 1) for line in textwrap.wrap(printable(each), int(12 * width))]
    figure.suptitle("\n".join(lines), parse_math=False, fontsize="medium")
    for place, (name, of_all) in enumerate(everything.items()):
        axes, means = figure.add_subplot(down, across, place + 1), [*(each.means[name] for each in groups), of_all]
        rows, colours = range(len(means)), ["tab:blue"] * len(groups) + ["black"]
        axes.hlines(rows, [each.low for each in means], [each.high for each in means], colors=colours, linewidth=1)
        axes.scatter([each.mean for each in means], rows, color=colours, s=14)
        axes.set_title(_label(name), parse_math=False, fontsize="medium")
        axes.set_yticks(rows, labels if place % across == 0 else [""] * len(rows), parse_math=False, fontsize="small")
        axes.set(ylim=(len(rows) - 0.5, -0.5), **({"xlim": (-0.05, 1.05)} if of_all.is_flag else {}))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    figures.save(figure, path)


def _label(value: object) -> str:
    text = printable(str(value))
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL // 2]}…{text[-_LONGEST_LABEL // 2 :]}"
