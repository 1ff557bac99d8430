"""The learner's part in writing a data set: it checks a call against the folder, and commits the workers' files.

A commit has these steps, and may be cut short after any of them:

1. The list of tasks and the manifest are replaced, if they differ.
2. The file is renamed into `episodes/`. Its tasks are finished from now on.
3. Its summary is renamed into `summary/`. A file with no kept episode is never published, so this is its commit.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcollect.datasets import columns, folder, summary
from distcollect.datasets.columns import TASK_COLUMN
from distcollect.datasets.episode_file import SUFFIX, Footer
from distcollect.datasets.folder import Folder, Manifest
from distcollect.datasets.staging import Staging, explain, sync
from distcollect.policy.supply import some_names

TaskId = int | str


class Publisher:
    """The one writer of the data set at `path`, until `close`. `timeout` is that of `Staging`."""

    def __init__(self, path: Path, *, timeout: float) -> None:
        self.path = path
        if not (path / folder.MANIFEST).exists():
            for taken in (*path.glob(f"{folder.EPISODES}/*"), *path.glob(f"{folder.SUMMARY}/*")):
                raise FileExistsError(
                    f"{path} has {taken.relative_to(path)}, but is no data set: choose another output"
                )
        path.mkdir(parents=True, exist_ok=True)
        self.staging = Staging(path, timeout=timeout)
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        found = Folder(self.path) if (self.path / folder.MANIFEST).exists() else None
        #: The digest of each finished task.
        self.finished: dict[TaskId, str] = {}
        #: By task, those that have not been finished since.
        self.failures: dict[TaskId, dict[str, Any]] = {}
        self._unkept: set[TaskId] = set()
        # These four are as on the disk.
        self._manifest: Manifest | None = found.manifest if found else None
        self._task_ids: pa.ChunkedArray | None = found.task_ids if found else None
        self._types, self._unsummarised = (found.types, found.unsummarised) if found else ({}, {})
        self._widest: summary.Types | None = None
        if found is not None:
            ids, digests = (found.rows[name].to_pylist() for name in (TASK_COLUMN, summary.DIGEST))
            self.finished = dict(zip(ids, digests, strict=True))
            self._unkept = set(found.rows[TASK_COLUMN].filter(pc.invert(found.rows["kept"])).to_pylist())
            self.failures = {each[TASK_COLUMN]: each for each in found.failures()}

    # Before the first episode. A folder with no finished task binds no call.

    @property
    def binding(self) -> Manifest | None:
        return self._manifest if self.finished else None

    def begin(
        self, *, settings: dict[str, Any], ids: Sequence[TaskId], digests: Sequence[str], keeps_all: bool
    ) -> None:
        """Raises a `ValueError` if the call with these settings and tasks disagrees with the folder."""
        for name, value in self.binding.settings.items() if self.binding else ():
            if settings[name] != value and not (name == "create_env_kwargs" and None in (value, settings[name])):
                raise self._disagreement(f"was recorded with {name}={value!r}, and this call has {settings[name]!r}")
        changed = [each for each, digest in zip(ids, digests, strict=True) if self.finished.get(each, digest) != digest]
        left_out = list(self.finished.keys() - ids) if self.finished else []
        if changed or (left_out and settings["known_by"] == "position"):
            task = (
                f"another task {changed[0]!r} than this call"
                if changed
                else f"task {min(left_out)}, which this call lacks"
            )
            more = f", and {len(changed) - 1} more differ" if len(changed) > 1 else ""
            rule = '. Tasks without an "id" can only be appended' if settings["known_by"] == "position" else ""
            raise self._disagreement(f"has finished {task}{more}{rule}")
        if keeps_all and (unkept := len(self._unkept.intersection(ids))):
            raise self._disagreement(f"has only the summaries of {unkept} tasks, whose episodes this call would keep")
        kept = set(left_out)
        self._wanted_ids = pa.chunked_array([pa.array([*ids, *(each for each in self.finished if each in kept)])])
        self._wanted = self.binding or Manifest(settings=settings, weights=None)
        if not self.finished:
            self.failures = {each: self.failures[each] for each in ids if each in self.failures}
            self.settle()

    def require_weights(self, digests: Mapping[str, str]) -> None:
        """Raises a `ValueError` if these differ from the folder's."""
        own = self._wanted.weights
        if own is not None and own != digests:
            names = [name for name in own.keys() | digests.keys() if own.get(name) != digests.get(name)]
            cause = "A new network's differ in each run, unless torch.manual_seed comes first"
            raise self._disagreement(f"was recorded with other weights, which differ in {some_names(names)}. {cause}")
        self._wanted = replace(self._wanted, weights=dict(digests))

    def _disagreement(self, difference: str) -> ValueError:
        return ValueError(f"the data set in {self.path} {difference}. Make the same call, or choose another output")

    # Writing. A call that is refused at its first file has not come this far, and so has changed nothing.

    def settle(self) -> None:
        """Bring the small files up to date, and write the summaries that an earlier call owed."""
        with self._writing():
            if self._task_ids is None or not self._wanted_ids.equals(self._task_ids):
                self._put_table(self.path / folder.TASKS, pa.table({TASK_COLUMN: self._wanted_ids}))
            self._task_ids = self._wanted_ids
            if self._wanted != self._manifest:
                for name in (folder.EPISODES, folder.SUMMARY):
                    (self.path / name).mkdir(exist_ok=True)
                self._put(self.path / folder.MANIFEST, lambda path: path.write_text(self._wanted.to_json()))
                self._manifest = self._wanted
            while self._unsummarised:
                self._summarise(*self._unsummarised.popitem())

    def publish(self, name: str) -> bool:
        """Commit a closed file of the staging folder. Returns False if one of its tasks is finished already."""
        with self._writing():
            footer = Footer.read(staged := self.staging.path / name)
        if any(row[TASK_COLUMN] in self.finished for row in footer.rows):
            return False
        self._take_in_columns(footer)
        self.settle()
        public = f"{len(self._types):06}-{self.staging.token}{SUFFIX}"
        with self._writing():
            if footer.columns:
                _move(staged, self.path / folder.EPISODES / public)
            self._summarise(public, footer.rows)
            staged.unlink(missing_ok=True)
        for row in footer.rows:
            self.finished[row[TASK_COLUMN]] = row[summary.DIGEST]  # type: ignore[index, assignment]
            self.failures.pop(row[TASK_COLUMN], None)  # type: ignore[arg-type]
        return True

    def _take_in_columns(self, footer: Footer) -> None:
        known, own = self._wanted.columns, [column for column in footer.columns if column.is_in_file]
        if known and own and (found := columns.difference(known, own)):
            (key, ours, theirs), task = found, next(row[TASK_COLUMN] for row in footer.rows if row["kept"])
            raise ValueError(
                f"the episodes in {self.path} must have the same keys and shapes, but for {key} they have {ours} and "
                f"task {task!r} gives {theirs}"
            )
        if new := [column for column in own if all(column.key != each.key for each in known)]:
            self._wanted = replace(self._wanted, columns=[*known, *new], spaces=footer.spaces | self._wanted.spaces)

    def _summarise(self, name: str, rows: list[summary.Row]) -> None:
        """A plain reader takes the columns of the first file for all, so the files are widened first, in order."""
        types = summary.widest([*([self._widest] if self._widest else self._types.values()), summary.types_of(rows)])
        if types != self._widest:
            for other, its_types in sorted(self._types.items()):
                if its_types != types and (path := self.path / folder.SUMMARY / other).exists():
                    self._put_table(path, summary.widened(folder.read_table(path), types))
                    self._types[other] = types
        self._put_table(self.path / folder.SUMMARY / name, summary.to_table(rows, types))
        self._types[name] = self._widest = types

    def write_failures(self) -> None:
        self.settle()
        text = json.dumps(list(self.failures.values()), indent=1)
        with self._writing():
            if self.failures or (self.path / folder.FAILURES).exists():
                self._put(self.path / folder.FAILURES, lambda path: path.write_text(text))

    def publish_what_is_left(self) -> None:
        """Once the workers have ended: commit the files that they closed as they went. A commit may have been cut."""
        failures = self.failures
        self._read()
        self.failures = {task_id: each for task_id, each in failures.items() if task_id not in self.finished}
        for path in sorted(self.staging.path.glob(f"*{SUFFIX}")):
            self.publish(path.name)

    def _put_table(self, destination: Path, table: pa.Table) -> None:
        options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
        self._put(destination, lambda path: pq.write_table(table, path, **options))

    def _put(self, destination: Path, write: Callable[[Path], object]) -> None:
        write(partial := self.staging.path / "partial")
        sync(partial)
        _move(partial, destination)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise explain(error, self.staging.path) from None

    def close(self) -> None:
        self.staging.close()


def _move(source: Path, destination: Path) -> None:
    source.rename(destination)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        sync(destination.parent)
