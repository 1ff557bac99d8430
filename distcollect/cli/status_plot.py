"""Draws a run's history."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from distcollect.cli import figures
from distcollect.cli.status_reader import Reading
from distcollect.report.status import INTERVAL_SECONDS, Sample
from distcollect.util.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNITS = {"days": 86400, "hours": 3600, "minutes": 60}


def save(reading: Reading, path: Path) -> None:
    figures.save(draw(reading), path)


def draw(reading: Reading) -> Figure:
    figure = figures.new(width=8, height=6)
    from matplotlib.ticker import EngFormatter, MaxNLocator

    status = reading.status
    histories = [each.status.history for each in reading.ranks if each] or [status.history]
    length = status.written_at - status.started_at
    unit, unit_seconds = next((each for each in _UNITS.items() if length >= 3 * each[1]), ("seconds", 1))

    def since_start(time: float) -> float:
        return (time - status.started_at) / unit_seconds

    rate, lag, returns = figure.subplots(3, sharex=True)
    figure.suptitle(printable(f"{reading.run_dir.name} ({reading.state})"), parse_math=False)
    highest_rate, highest_lag = 0.0, 0
    for history in histories:
        corners = _rate_corners(history)
        rate.plot([since_start(time) for time, _ in corners], [value for _, value in corners], drawstyle="steps-pre")
        collecting = [sample for sample in history if sample.frames]
        times, lags = [since_start(each.time) for each in collecting], [each.policy_lag for each in collecting]
        marker = "." if len(collecting) < 50 else ""
        lag.plot(times, lags, drawstyle="steps-pre", marker=marker)
        means = [math.nan if sample.mean_return is None else sample.mean_return for sample in collecting]
        returns.plot(times, means, marker=marker)
        highest_rate, highest_lag = max([highest_rate, *(value for _, value in corners)]), max([highest_lag, *lags])
    rate.yaxis.set_major_formatter(EngFormatter(sep=""))
    rate.set(ylabel="frames/s of each rank" if reading.ranks else "frames/s", ylim=(0, 1.1 * (highest_rate or 1)))
    lag.yaxis.set_major_locator(MaxNLocator(nbins=4, integer=True))
    lag.set(ylabel="policy lag (versions)", ylim=(-0.2, highest_lag + 1))
    returns.set(ylabel="mean return", xlabel=f"{unit} since the start", xlim=(0, max(length, 1) / unit_seconds))

    faults = [sample for history in histories for sample in history if sample.faults]
    fault_times = [since_start(sample.time) for sample in faults]
    for axes in (rate, lag, returns):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        # Many lines would hide the curves, so they shrink to ticks.
        height = 1 if len(fault_times) <= 20 else 0.08
        marks = axes.vlines(
            fault_times, 0, height, transform=axes.get_xaxis_transform(), color="tab:red", linewidth=1, clip_on=False
        )
    if fault_times:
        label = f"a node or worker was lost ({sum(sample.faults for sample in faults):,} in all)"
        figure.legend([marks], [label], loc="outside lower right", frameon=False)
    figure.align_ylabels()
    return figure


def _rate_corners(history: list[Sample]) -> list[tuple[float, float]]:
    """Times, each with the rate since the one before."""
    corners: list[tuple[float, float]] = []
    frames, seconds = 0, 0.0
    for sample in _ends_of_steps(history):
        rate = (sample.frames - frames) / (sample.collecting_seconds - seconds)
        if not corners:
            corners.append((sample.time - sample.collecting_seconds, rate))
        corners.append((sample.time, rate))
        frames, seconds = sample.frames, sample.collecting_seconds
    return corners


def _ends_of_steps(history: list[Sample]) -> list[Sample]:
    """The samples on which a step of the rate's curve ends.

    Samples without a batch are skipped, since batches may be slow. A sample whose batches all came just after the
    one before it joins that one's step, since the rate of such a moment would be drawn as a wide spike.
    """
    ends: list[Sample] = []
    frames, seconds = 0, 0.0
    for sample in history:
        if sample.frames > frames and sample.collecting_seconds > seconds:
            if ends and sample.collecting_seconds - seconds < INTERVAL_SECONDS / 2:
                ends.pop()
            ends.append(sample)
            frames, seconds = sample.frames, sample.collecting_seconds
    return ends
