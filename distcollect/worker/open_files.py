"""The files that a worker is writing for a data set, and when it closes them."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distcollect.datasets.columns import Column
from distcollect.datasets.episode import Episode
from distcollect.datasets.episode_file import EpisodeFile
from distcollect.datasets.staging import explain
from distcollect.datasets.summary import Row
from distcollect.process.hardware import start_thread
from distcollect.transport.messages import Event, Failed, FilesClosed, StorageSpec, Stored

LARGEST_FILE = 256_000_000
SHORTEST_WAIT, LONGEST_WAIT = 5.0, 600.0


def longest_wait(age_of_call: float) -> float:
    """How long an episode that ends now may wait: until that is a tenth of the call's time by then."""
    return min(max(age_of_call / 9, SHORTEST_WAIT), LONGEST_WAIT)


class OpenFiles:
    """There is one, unless episodes differ in their info entries. A timer closes them even while a step is stuck."""

    def __init__(self, spec: StorageSpec, *, worker: int, emit: Callable[[Event], None]) -> None:
        self._spec, self._worker, self._emit = spec, worker, emit
        # It is held while emitting, so that the learner hears of episodes and their files in the right order.
        self._lock = threading.RLock()
        self._files: dict[tuple[Column, ...], EpisodeFile] = {}
        #: The rows of the episodes that were not kept.
        self._bare_rows: list[Row] = []
        self._timer: threading.Timer | None = None
        #: Whether a write failed or was interrupted, so that a file may hold part of an episode.
        self._is_spoilt = False
        with self._writing():
            spec.staging.stat()

    def add(
        self, episodes: Sequence[tuple[Row, Episode | None]], *, spaces: dict[str, Any], answer: Callable[[], Stored]
    ) -> None:
        """Write the episodes of one credit, and then emit its `answer`."""
        with self._lock:
            with self._writing():
                for row, episode in episodes:
                    if episode is None:
                        self._bare_rows.append(row)
                    else:
                        self._file_for(tuple(episode.columns), spaces).add(row, episode)
            if self._is_spoilt:
                return
            self._emit(answer())
            if any(file.size >= LARGEST_FILE for file in self._files.values()):
                self.close()
            elif self._timer is None:
                self._timer = threading.Timer(longest_wait(time.time() - self._spec.began_at), self.close)
                self._timer.daemon = True
                start_thread(self._timer)

    def _file_for(self, columns: tuple[Column, ...], spaces: dict[str, Any]) -> EpisodeFile:
        if columns not in self._files:
            stem = self._spec.staging / f"worker-{self._worker}-{secrets.token_hex(6)}"
            self._files[columns] = EpisodeFile(stem, columns=columns, spaces=spaces)
        return self._files[columns]

    def close(self, *, tell: bool = True) -> None:
        """The next episode opens another."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._is_spoilt or not (self._files or self._bare_rows):
                return
            with self._writing():
                for row in self._bare_rows:
                    self._file_for(next(iter(self._files), ()), {}).add(row, None)
                names = tuple(file.close() for file in self._files.values())
                self._files, self._bare_rows = {}, []
            if tell and not self._is_spoilt:
                self._emit(FilesClosed(worker=self._worker, names=names))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """An error of the file system's ends the run, from whichever thread."""
        was_spoilt, self._is_spoilt = self._is_spoilt, True
        try:
            yield
        except OSError as error:
            shown = explain(error, self._spec.staging)
            self._emit(Failed(error=OSError, errno=shown.errno, message=shown.strerror or str(shown)))
        else:
            self._is_spoilt = was_spoilt
