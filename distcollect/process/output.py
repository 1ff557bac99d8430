"""Keeps a log that cannot be written, as on a full disk, from breaking the code that prints to it."""

from __future__ import annotations

import io
import sys
from typing import Any, TextIO

from distcollect.process.warning_relay import Warned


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
