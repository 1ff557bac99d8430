"""All the tasks of a round or of a data set, which unlike a collector's are listed before any job is submitted."""

from __future__ import annotations

import itertools
import json
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distcollect.arguments.options import check_tasks
from distcollect.batches import checksums
from distcollect.batches.tasks import Tasks, count_tasks, own_copy
from distcollect.data import labels
from distcollect.data.group import Group

MOST_TASKS = 1_000_000
_CHECKED_AT_ONCE = 100
_MOST_SHOWN = 8


def list_tasks(tasks: Iterable[Any], *, most: int, what: str) -> Sequence[Any]:
    """`what` says what they are, for the error if there are none or more than `most`."""
    tasks = check_tasks("tasks", tasks)
    count = count_tasks(tasks) or 0
    given = () if count > most else itertools.islice(tasks, most + 1)
    # Each is copied before the next is drawn, since a generator may yield one dict again and again.
    listed = tasks if isinstance(tasks, list | tuple) else [own_copy(task, place) for place, task in enumerate(given)]
    if not 0 < max(count, len(listed)) <= most:
        found = f"more than {most:,}" if count or listed else "none"
        raise ValueError(f"tasks must hold {what}, from 1 to {most:,}, but holds {found}")
    return listed


class TaskList:
    """A data set's tasks, checked. A task's *place* is its position in this call."""

    def __init__(self, tasks: Iterable[Any], *, count: int) -> None:
        """Each task is looked at once, so the caller need not keep them all."""
        self.digests: list[str] = []
        self._entries: list[str] = []
        given_ids: list[Any] = []

        def noted() -> Iterator[Any]:
            for task in tasks:
                if isinstance(task, Mapping):  # anything else is about to be refused
                    self.digests.append(checksums.digest(task))
                    self._entries.append(json.dumps(_entries(task)))
                    given_ids.append(task.get("id", None))
                yield task

        batch = Tasks(noted(), batch_size=count).draw()
        assert batch is not None
        for first in range(0, count, _CHECKED_AT_ONCE):  # that they can be sent
            batch.group(range(first, min(first + _CHECKED_AT_ONCE, count)))
        self._batch, self.env_kwargs = batch, batch.env_kwargs
        self.ids: Sequence[int | str] = _ids(given_ids) if ("id",) in batch.inputs else range(count)
        self.known_by = "position" if isinstance(self.ids, range) else "id"

    def __len__(self) -> int:
        return len(self.ids)

    def group(self, places: Sequence[int]) -> Group:
        rows = (
            {"task_id": self.ids[place], **json.loads(self._entries[place]), "_digest": self.digests[place]}
            for place in places
        )
        return replace(self._batch.group(places), labels=tuple(map(json.dumps, rows)))

    def describe(self, places: Sequence[int]) -> str:
        """Such as "task 4: {'seed': 7}"."""
        shown = [f"task {self.ids[place]!r}: {self._batch.show(place)}".removesuffix(": {}") for place in places]
        return ", ".join(shown[:_MOST_SHOWN] + ["..."] * (len(shown) > _MOST_SHOWN))


def _entries(task: Mapping[str, Any]) -> dict[str, Any]:
    return {f"task.{name}" if labels.is_reserved(name) else name: each for name, each in labels.labels_of(task).items()}


def _ids(given: Sequence[Any]) -> list[int | str]:
    places: dict[Any, int] = {}
    for place, each in enumerate(given):
        id = labels.as_label(each)
        is_too_large = isinstance(id, str) and isinstance(each, numbers.Integral)
        if type(id) not in (int, str) or is_too_large or type(id) is not type(next(iter(places), id)):
            raise TypeError(
                f'the "id" must be text in every task, or an int64 in every task, but task {place} has '
                f"{reprlib.repr(each)}"
            )
        if places.setdefault(id, place) != place:
            raise ValueError(f'tasks {places[id]} and {place} both have the "id" {reprlib.repr(id)}: give each its own')
    return list(places)
