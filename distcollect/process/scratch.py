"""Private folders on this host that go when their process does, however it ends."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

from distcollect.process import descendants

# It ignores the signals that SLURM sends to all of a job's processes. Its input closes when its owner ends. If that
# was killed, the programs that it started may write for a moment longer.
_KEEPER = """
import os, signal, sys, tempfile, time
for name in ("HUP", "INT", "TERM", "USR1", "USR2"):
    signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
with (folder := tempfile.TemporaryDirectory(prefix="distcollect-", dir=sys.argv[1], ignore_cleanup_errors=True)):
    os.write(1, os.fsencode(folder.name))
    os.close(1)
    was_killed = not os.read(0, 1)
time.sleep(was_killed)
folder.cleanup()
"""


class Scratch:
    """A folder that is made on first use, by a small process that waits to remove it. A pickled copy has its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._path: Path | None = None

    def __reduce__(self) -> tuple[type[Scratch], tuple[()]]:
        return Scratch, ()

    def folder(self, name: str) -> Path:
        with self._lock:
            self._path = self._path or self._make()
            (folder := self._path / name).mkdir(mode=0o700, exist_ok=True)
            return folder

    def _make(self) -> Path:
        command = [sys.executable, "-I", "-S", "-c", _KEEPER, tempfile.gettempdir()]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert keeper.stdout is not None
        descendants.spare(keeper.pid)
        descendants.keep_from_forks(keeper.stdin)
        self._dismiss = weakref.finalize(self, _dismiss, keeper, owner=os.getpid())
        with keeper.stdout:
            if not (path := keeper.stdout.read()):
                raise OSError(f"cannot make a scratch folder in {tempfile.gettempdir()}: set TMPDIR to another place")
        return Path(os.fsdecode(path))

    def remove(self) -> None:
        """The next use makes another."""
        with self._lock:
            if self._path is not None:
                self._path = None
                self._dismiss()


def _dismiss(keeper: subprocess.Popen[bytes], *, owner: int) -> None:
    if os.getpid() == owner:
        keeper.communicate(b"+")
