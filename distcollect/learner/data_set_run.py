"""A run that fills a data set, as the learner sees it."""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from distcollect.batches.data_set import DataSetBatches, News
from distcollect.datasets.publisher import Publisher
from distcollect.learner.run import Run
from distcollect.util.errors import WorkerError

#: With no task finished, so many failed ones say that something is wrong with all.
_HOPELESS = 10
#: Between two looks at the news, so that short episodes do not each wake this thread.
_PAUSE_SECONDS = 0.02
_FAILURES_SECONDS = 2.0


class DataSetRun(Run):
    """Commits the files that the workers close, in the user's thread, until no task is left.

    Args:
        publisher: That of the data set.
        tasks: How many tasks this call has.
        to_run: How many of them are not finished.
        **arguments: Those of a `Run`.
    """

    _batches: DataSetBatches

    def __init__(self, *, publisher: Publisher, tasks: int, to_run: int, **arguments: Any) -> None:
        self._publisher, self._tasks = publisher, tasks
        self._left_out = len(publisher.finished) - (tasks - to_run)
        self.failed: list[dict[str, Any]] = []
        super().__init__(**arguments)

    def run_tasks(self) -> None:
        self.has_started = True
        self._batches.start(self.progress, entropy=self.seed, generation=0)
        weights, failures_due, unwritten = self.versions.choose(0), 0.0, False
        # A job's log gets a line a minute.
        pace: dict[str, Any] = {"mininterval": 0.1} if sys.stderr.isatty() else {"mininterval": 60, "maxinterval": 60}
        initial = self._counts()["finished"]
        with self._or_close(), tqdm(total=self._tasks, initial=initial, unit="task", miniters=0, **pace) as bar:
            self._statistics.begin_wait()
            while not self._has_run_out_of_tasks:
                news = self._engine.request(weights, self._batches.take_news, what="an episode")
                assert news is not None
                self._take_in(news)
                if (unwritten := unwritten or bool(news.failures)) and time.monotonic() >= failures_due:
                    self._publisher.write_failures()
                    failures_due, unwritten = time.monotonic() + _FAILURES_SECONDS, False
                counts = self._counts()
                bar.set_postfix({"failed": len(self.failed)} if self.failed else None, refresh=False)
                bar.update(counts["finished"] + counts["unsaved"] - bar.n)
                self._has_run_out_of_tasks = news.is_last
                time.sleep(_PAUSE_SECONDS)
            self._statistics.end_wait()

    def _take_in(self, news: News) -> None:
        for name in news.files:
            was_new = self._publisher.publish(name)
            assert was_new, "the ledger let a task into two files"
        for stored in news.stored:
            self._log.count(len(stored.lengths), stored.returns, stored.lengths)
        self._statistics.count_stored(news.stored)
        frames = sum(sum(stored.lengths) for stored in news.stored)
        self.progress = replace(self.progress, frames=self.progress.frames + frames)
        self.failed += news.failures
        self._publisher.failures |= {each["task_id"]: each for each in news.failures}
        if len(self.failed) >= _HOPELESS and not (self._publisher.finished or self._log.episodes or news.is_last):
            raise self._error(f"{len(self.failed)} tasks have failed and none has finished, so the others were not run")

    def raise_if_tasks_failed(self) -> None:
        if self.failed:
            raise self._error(
                f"{len(self.failed)} of {self._tasks} tasks failed, each more than max_restarts times, and "
                f"{self._tasks - len(self.failed)} are finished in {self._publisher.path}. The same call tries the "
                "failed ones again"
            )

    def _error(self, outcome: str) -> WorkerError:
        first = self.failed[0]
        return WorkerError(
            f"{outcome}. EpisodeDataset's failures has them all. The first is task {first['task_id']!r}: "
            f"{first['error']}",
            stage="user code",
            remote_traceback=None if first["traceback"] == first["error"] else first["traceback"],
        )

    def _counts(self) -> dict[str, int]:
        finished = len(self._publisher.finished) - self._left_out
        return {
            "total": self._tasks,
            "finished": finished,
            "unsaved": self._batches.unsaved,
            "failed": len(self.failed),
        }

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"tasks": self._counts()}
