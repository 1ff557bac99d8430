"""Shows the nodes' logs on the learner's stderr, for `forward_logs=True`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from distcollect.process.hardware import start_thread
from distcollect.util import private_folder
from distcollect.util.errors import printable

_INTERVAL_SECONDS = 1.0
#: At each look, a node may show this many lines. Of any more, the oldest are skipped.
_MOST_LINES = 50
_MOST_BYTES = 1 << 16
_LONGEST_LINE = 1000
#: A lost node's log is followed for this many more looks, since its last words may still be on their way.
_LOOKS_AFTER_LOSS = 5


@dataclass(kw_only=True)
class _Log:
    name: str
    bytes_shown: int = 0
    looks_left: int = _LOOKS_AFTER_LOSS


class LogForwarder:
    """Follows the log files, so it also shows what C libraries print, and what a node prints before it connects.

    Args:
        present_logs: Gives the logs of the nodes' present jobs, each with its node's name.
    """

    def __init__(self, present_logs: Callable[[], dict[Path, str]]) -> None:
        self._present_logs = present_logs
        self._logs: dict[Path, _Log] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="distcollect-logs", daemon=True)
        start_thread(self._thread)

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL_SECONDS):
            self._look(is_last=False)
        self._look(is_last=True)

    def _look(self, *, is_last: bool) -> None:
        for path, name in self._present_logs().items():
            self._logs.setdefault(path, _Log(name=name)).looks_left = _LOOKS_AFTER_LOSS
        for path, log in self._logs.items():
            if log.looks_left:
                log.looks_left -= 1
                with contextlib.suppress(OSError, ValueError):  # there is no log yet, or stderr is closed
                    sys.stderr.write("".join(f"[{log.name}] {line}\n" for line in _new_lines(path, log, is_last)))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2)  # a file system that hangs must not hold up the shutdown


def _new_lines(path: Path, log: _Log, with_unfinished_line: bool) -> list[str]:
    with private_folder.open_file(path, "rb") as file:
        start = max(log.bytes_shown, file.seek(0, os.SEEK_END) - _MOST_BYTES)
        file.seek(start)
        data = file.read(_MOST_BYTES)
    if not with_unfinished_line and len(data) < _MOST_BYTES:
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
    lines = [line for line in re.split(r"[\r\n]+", data.decode(errors="replace")) if line]
    has_skipped = start > log.bytes_shown or len(lines) > _MOST_LINES
    log.bytes_shown = start + len(data)
    shown = [printable(line[:_LONGEST_LINE]) for line in lines[-_MOST_LINES:]]
    return [f"(some lines are only in {path})", *shown] if has_skipped else shown
