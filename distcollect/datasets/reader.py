"""Finds a kept episode in its file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from distcollect.datasets import folder, summary
from distcollect.datasets.columns import Column
from distcollect.datasets.episode import Episode
from distcollect.datasets.episode_file import Footer

#: Of so many files, each process keeps the footer.
_REMEMBERED_FILES = 64


class Reader:
    """Holds no open file, so it may be forked or pickled."""

    def __init__(self, found: folder.Folder) -> None:
        self._path, self._names = found.path, found.names
        kept = found.rows.filter(found.rows["kept"])
        places = (folder.FILE, summary.ROW_GROUP, summary.FIRST_ROW, "length")
        self._places = [kept[name].to_numpy() for name in places] if len(kept) else [()]

    def __len__(self) -> int:
        return len(self._places[0])

    def columns(self) -> set[Column]:
        """Those of all the files, which differ only in their info entries."""
        return {column for file in set(self._places[0]) for column in self._footer(file)[1]}

    def read(self, index: int) -> Episode:
        file, row_group, first_row, length = (int(each[index]) for each in self._places)
        metadata, columns = self._footer(file)
        options = {"metadata": metadata, "page_checksum_verification": True, "pre_buffer": False}
        with self._reading(file) as path, pq.ParquetFile(path, **options) as opened:
            rows = opened.read_row_group(row_group, use_threads=False).slice(first_row, length)
        return Episode.from_rows(rows, columns)

    def _footer(self, file: int) -> tuple[pq.FileMetaData, list[Column]]:
        with self._reading(file) as path:
            return _read_footer(path)

    @contextlib.contextmanager
    def _reading(self, file: int) -> Iterator[Path]:
        path, its_summary = (self._path / each / self._names[file] for each in (folder.EPISODES, folder.SUMMARY))
        remedy = f". Put a whole copy back, or delete it and {its_summary} so that record runs its tasks again"
        with folder.reading(path, remedy=remedy):
            yield path


@functools.lru_cache(maxsize=_REMEMBERED_FILES)
def _read_footer(path: Path) -> tuple[pq.FileMetaData, list[Column]]:
    """A published file never changes, and no other gets its name."""
    with pq.ParquetFile(path) as file:
        return file.metadata, Footer.of(file).columns
