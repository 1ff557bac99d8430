"""The means of a summary's columns, with 95% intervals."""

from __future__ import annotations

import functools
import math
import statistics
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distcollect.datasets.summary import Value

_Z = statistics.NormalDist().inv_cdf(0.975)
#: Their numbers name a task, and measure nothing.
_NAMING_COLUMNS = ("task_id", "id", "seed")


@dataclass(frozen=True, kw_only=True)
class Mean:
    #: Of the tasks that have a value.
    count: int
    #: These are NaN if there are too few values.
    mean: float
    low: float
    high: float
    is_flag: bool


@dataclass(frozen=True, kw_only=True)
class TaskGroup:
    """The finished tasks that have one value in a column."""

    value: Value | None
    finished: int
    means: dict[str, Mean]


def numeric_columns(summary: pa.Table) -> list[str]:
    return [each.name for each in summary.schema if each.type != pa.string() and each.name not in _NAMING_COLUMNS]


class Means:
    def __init__(self, summary: pa.Table, columns: list[str]) -> None:
        self._summary = summary
        self._values = {name: summary[name].cast(pa.float64(), safe=False).to_numpy() for name in columns}
        self._is_given = {name: summary[name].is_valid().to_numpy() for name in columns}
        # Many envs give their success as 0.0 or 1.0.
        self._flags = {name for name in columns if np.isin(self._values[name][self._is_given[name]], (0, 1)).all()}
        self._flags.discard("length")

    def of_all(self) -> dict[str, Mean]:
        return self._of(np.arange(len(self._summary)))

    def by(self, column: str) -> list[TaskGroup]:
        """In the order of their first tasks."""
        coded = self._summary[column].combine_chunks().dictionary_encode(null_encoding="encode")
        codes = coded.indices.to_numpy()
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))[:-1]
        return [
            TaskGroup(value=value, finished=len(rows), means=self._of(rows))
            for value, rows in zip(coded.dictionary.to_pylist(), groups, strict=False)
        ]

    def _of(self, rows: np.ndarray) -> dict[str, Mean]:
        return {
            name: _mean(values[rows[self._is_given[name][rows]]], is_flag=name in self._flags)
            for name, values in self._values.items()
        }


@np.errstate(all="ignore")  # values may be infinite
def _mean(values: np.ndarray, *, is_flag: bool) -> Mean:
    count, low, high = len(values), math.nan, math.nan
    mean = float(values.mean()) if count else math.nan
    if is_flag and count:
        low, high = _wilson_low(mean, count), 1 - _wilson_low(1 - mean, count)
    elif count > 1:
        margin = _student_quantile(count - 1) * float(values.std(ddof=1)) / math.sqrt(count)
        low, high = mean - margin, mean + margin
    return Mean(count=count, mean=mean, low=low, high=high, is_flag=is_flag)


def _wilson_low(share: float, count: int) -> float:
    """In a form that is exactly 0 for a share of 0."""
    pull = _Z**2 / (2 * count)
    return share**2 / (share + pull + math.sqrt(pull**2 + 2 * pull * share * (1 - share)))


@functools.cache
def _student_quantile(degrees: int) -> float:
    """That of 0.975. With t = sqrt(degrees) * tan(angle), the angle's density is a power of its cosine."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    areas = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, edges[1:]))
