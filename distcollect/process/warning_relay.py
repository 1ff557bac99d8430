"""Keeps a process's warnings for the process that the user watches, and its `print` from failing on a full disk."""

from __future__ import annotations

import io
import queue
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

#: A line of code that puts a count or a value in its warning would otherwise be new on every step.
_MOST_PER_LINE = 10


@dataclass(frozen=True, kw_only=True)
class Warned:
    """A warning, in a form that any process can unpickle."""

    text: str
    #: The nearest built-in class.
    category: type[Warning]
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.category.__name__}: {self.text}"

    def show(self) -> None:
        """Show it in this process. It has passed the filters already."""
        warnings.showwarning(self.category(self.text), self.category, self.filename, self.lineno)


class SeenWarnings:
    """Tells which warnings are new."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, int], set[str]] = {}  # by line of code

    def is_new(self, warned: Warned) -> bool:
        texts = self._texts.setdefault((warned.filename, warned.lineno), set())
        if warned.text in texts or len(texts) >= _MOST_PER_LINE:
            return False
        texts.add(warned.text)
        return True


class WarningRelay:
    """From `start` on, keeps each new warning of this process until it is taken."""

    def __init__(self) -> None:
        self._seen = SeenWarnings()
        # Nothing is sent at once, since any thread may warn, even a finalizer in the middle of another message.
        self._kept: queue.SimpleQueue[Warned] = queue.SimpleQueue()
        self._show = warnings.showwarning
        self._also_shows = False

    def start(self, *, also_show: bool) -> None:
        self._also_shows = also_show
        warnings.showwarning = self._keep

    def stop(self) -> None:
        warnings.showwarning = self._show

    def _keep(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        built_in = next(cls for cls in category.__mro__ if cls.__module__ == "builtins")
        warned = Warned(text=str(message), category=built_in, filename=filename, lineno=lineno)
        if self._seen.is_new(warned):
            self._kept.put(warned)
        if self._also_shows:
            self._show(message, category, filename, lineno, *more, **named)

    def take(self) -> Iterator[Warned]:
        """For one thread at a time."""
        while not self._kept.empty():
            yield self._kept.get()


class _Forgiving(io.FileIO):
    """Drops what it cannot write. Each write is tried, so the log goes on once there is room."""

    _has_warned = False

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True  # first, since the warning may be printed here too
                text = f"cannot write to a worker's log ({error.strerror}), so its output is dropped; the run goes on"
                Warned(text=text, category=RuntimeWarning, filename=__file__, lineno=0).show()
            return memoryview(data).nbytes


def forgive_failed_output() -> None:
    """Make `print` never raise in this process. Its output stays unbuffered."""
    # The old streams stay in `sys.__stdout__` and `sys.__stderr__`.
    sys.stdout, sys.stderr = _forgiving(1, like=sys.stdout), _forgiving(2, like=sys.stderr)


def _forgiving(descriptor: int, *, like: TextIO) -> TextIO:
    file = _Forgiving(descriptor, "w", closefd=False)
    file.name = like.name
    stream = io.TextIOWrapper(file, encoding=like.encoding, errors=like.errors, write_through=True)
    vars(stream)["mode"] = "w"  # as Python's own streams have
    return stream
