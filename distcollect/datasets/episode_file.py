"""A Parquet file of episodes with the same columns. Its footer has those columns, and the episodes' summary rows."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distcollect.datasets.columns import Column
from distcollect.datasets.episode import Episode
from distcollect.datasets.staging import sync
from distcollect.datasets.summary import FIRST_ROW, ROW_GROUP, Row

SUFFIX = ".parquet"
_FOOTER_KEY = b"distcollect"
#: Short episodes share a row group, which is what a reader has to unpack, until it has this many bytes.
_ROW_GROUP_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Footer:
    #: Empty if no episode was kept.
    columns: list[Column]
    #: By column, from its spec in the env that ran the first episode: "n" and the "shape" of the indices if it is
    #: discrete, or "low" and "high" if it is a bounded action.
    spaces: dict[str, Any]
    rows: list[Row]

    @staticmethod
    def of(file: pq.ParquetFile) -> Footer:
        content = json.loads(file.metadata.metadata[_FOOTER_KEY])
        return Footer(**content | {"columns": [Column.from_json(each) for each in content["columns"]]})

    @staticmethod
    def read(path: Path) -> Footer:
        with pq.ParquetFile(path) as file:
            return Footer.of(file)


class EpisodeFile:
    """A file that is being written. It gets its suffix only once it is whole and on the disk."""

    def __init__(self, stem: Path, *, columns: tuple[Column, ...], spaces: dict[str, Any]) -> None:
        self._stem, self._columns, self._spaces = stem, columns, spaces
        self._sink = pa.OSFile(str(stem), "wb")
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._rows: list[Row] = []
        self._row_group = self._waiting_steps = self._waiting_bytes = 0

    @property
    def size(self) -> int:
        return self._sink.tell()

    def add(self, row: Row, episode: Episode | None) -> None:
        if episode is None:
            self._rows.append(row)
            return
        self._rows.append(row | {ROW_GROUP: self._row_group, FIRST_ROW: self._waiting_steps})
        self._waiting.append(steps := episode.to_rows())
        self._waiting_steps += episode.length
        self._waiting_bytes += steps.get_total_buffer_size()
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def _write_row_group(self) -> None:
        table = pa.Table.from_batches(self._waiting).combine_chunks()
        self._open(table.schema).write_table(table, row_group_size=len(table))
        self._waiting, self._waiting_steps, self._waiting_bytes = [], 0, 0
        self._row_group += 1

    def _open(self, schema: pa.Schema) -> pq.ParquetWriter:
        has_images = any(column.stored_as == "raw" for column in self._columns)
        self._writer = self._writer or pq.ParquetWriter(
            self._sink,
            schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=schema.names[:1],
            write_page_checksum=True,
            write_batch_size=32 if has_images else None,  # a page has at least that many values, and at most 2 GB
        )
        return self._writer

    def close(self) -> str:
        """Returns its name."""
        if self._waiting:
            self._write_row_group()
        writer = self._open(pa.schema([]))
        footer = {"columns": list(map(vars, self._columns)), "spaces": self._spaces, "rows": self._rows}
        writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer)})
        writer.close()
        self._sink.close()
        sync(self._stem)
        return self._stem.rename(self._stem.with_suffix(SUFFIX)).name
