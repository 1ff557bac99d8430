"""What a data set's folder holds, as of one moment. Its files are described in docs/data-sets.md."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcollect.datasets import summary
from distcollect.datasets.columns import TASK_COLUMN, Column
from distcollect.datasets.episode_file import SUFFIX, Footer

FORMAT_VERSION = 1
MANIFEST, TASKS, FAILURES = "dataset.json", "tasks.parquet", "failures.json"
EPISODES, SUMMARY = "episodes", "summary"
#: A column that is added on reading: the place of the row's file among `Folder.names`.
FILE = "_file"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    #: The arguments that episodes depend on, such as the seed.
    settings: dict[str, Any]
    #: The SHA-256 of each, by name. None until a `policy_factory` has built them.
    weights: dict[str, str] | None
    #: Both are as in a `Footer`.
    columns: list[Column] = field(default_factory=list)
    spaces: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"columns": list(map(vars, self.columns))}, indent=1)

    @staticmethod
    def read(path: Path) -> Manifest:
        if not (path / MANIFEST).exists():
            raise FileNotFoundError(f"there is no data set in {path}: it has no {MANIFEST}")
        with reading(path / MANIFEST):
            content = json.loads((path / MANIFEST).read_bytes())
            if (version := content["format_version"]) <= FORMAT_VERSION:
                return Manifest(**content | {"columns": [Column.from_json(each) for each in content["columns"]]})
        raise ValueError(f"{path} has format {version}, and this distcollect reads up to {FORMAT_VERSION}: upgrade it")


@contextlib.contextmanager
def reading(path: Path, *, remedy: str = "") -> Iterator[None]:
    """Name the file if its content is wrong. pyarrow then raises an `OSError` that has no number."""
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} is damaged, or is not a file of a data set ({error}){remedy}") from error


def read_table(path: Path) -> pa.Table:
    with reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(use_threads=False)


def _names_in(folder: Path) -> set[str]:
    """Like Parquet readers, this passes over hidden files, such as those of a copy that is under way."""
    return {path.name for path in folder.glob(f"[!._]*{SUFFIX}")}


class Folder:
    """Reads the small files. It opens a file of episodes only if that has no summary yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # In the reverse of the order in which a writer publishes them, so that each explains the ones before it.
        summarised, stored = _names_in(path / SUMMARY), _names_in(path / EPISODES)
        self.manifest = Manifest.read(path)
        #: Of every task: those of the latest call in their order, and then the finished ones that it left out.
        self.task_ids: pa.ChunkedArray = read_table(path / TASKS)[TASK_COLUMN]
        self.names = sorted(summarised | stored)
        #: The rows of the files of episodes that have no summary.
        self.unsummarised: dict[str, list[summary.Row]] = {}
        tables = [self._read_rows(name, has_summary=name in summarised) for name in self.names]
        #: Those of each file of the summary.
        self.types = {name: summary.types_in(table) for name, table in zip(self.names, tables, strict=True)}
        #: The summary, in the order of the tasks and with the hidden columns.
        self.rows = self._joined(tables)
        kept_in = self.rows[FILE].filter(self.rows["kept"]).unique().to_pylist()
        if gone := sorted({self.names[place] for place in kept_in} - stored):
            raise FileNotFoundError(
                f"{path / EPISODES / gone[0]} is gone: put it back, or delete {path / SUMMARY / gone[0]} so that the "
                "next call of record runs its tasks again"
            )

    def _read_rows(self, name: str, *, has_summary: bool) -> pa.Table:
        if has_summary:
            return read_table(self.path / SUMMARY / name)
        with reading(path := self.path / EPISODES / name):
            rows = self.unsummarised[name] = Footer.read(path).rows
        return summary.to_table(rows, summary.types_of(rows))

    def _joined(self, tables: list[pa.Table]) -> pa.Table:
        always = summary.types_of([{"return": 0.0, "length": 0, "end": "", "kept": False, summary.DIGEST: ""}])
        types = summary.widest([{TASK_COLUMN: self.task_ids.type}, *self.types.values(), always])
        parts = [
            summary.widened(table, types).append_column(FILE, pa.repeat(place, len(table)))
            for place, table in enumerate(tables or [summary.to_table([], types)])
        ]
        rows = pa.concat_tables(parts)
        if len(rows[TASK_COLUMN].unique()) != len(rows):
            raise ValueError(f"{self.path} has a task twice, as when files of another data set are copied into it")
        return rows.take(pc.sort_indices(pc.index_in(rows[TASK_COLUMN], self.task_ids.combine_chunks())))

    def summary(self) -> pa.Table:
        """As users see it."""
        return self.rows.drop_columns([name for name in (*summary.HIDDEN, FILE) if name in self.rows.column_names])

    def failures(self) -> list[dict[str, Any]]:
        """Those of the tasks that are still to be finished, in their order."""
        if not (self.path / FAILURES).exists():
            return []
        with reading(self.path / FAILURES):
            by_id = {each[TASK_COLUMN]: each for each in json.loads((self.path / FAILURES).read_bytes())}
        unfinished = self.task_ids.filter(pc.invert(pc.is_in(self.task_ids, self.rows[TASK_COLUMN].combine_chunks())))
        return [by_id[task_id] for task_id in unfinished.to_pylist() if task_id in by_id]
