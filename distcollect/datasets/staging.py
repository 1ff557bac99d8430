"""The staging folder, whose owner is a data set's one writer.

Whatever enters the data set is renamed out of `staging/<token>/`. A rename also makes a writer: that of a folder with
its token in it to `staging`, which fails while another token is there. And renaming a writer's token away ends it.
Nothing here needs file locks, which cluster file systems often lack, or clocks that agree.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import logging
import os
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

from distcollect.process.descendants import is_alive, mark_of
from distcollect.process.hardware import start_thread

log = logging.getLogger("distcollect")
_STAGING, _CLAIM, _ENDED = "staging", ".claim-", ".ended-"
_OWNER, _PULSE = "owner.json", "pulse"
_PULSE_SECONDS = 0.5


class Staging:
    """Makes this process the writer of the data set at `path`, or raises a `RuntimeError`.

    Args:
        path: The data set's folder.
        timeout: How long another writer may give no sign of life.
    """

    def __init__(self, path: Path, *, timeout: float) -> None:
        self._root, self.token = path, secrets.token_hex(6)
        self.path = path / _STAGING / self.token
        claim = path / f"{_CLAIM}{self.token}"
        try:
            while not self._try_to_claim(claim):
                self._displace_the_dead(timeout=max(timeout, 4 * _PULSE_SECONDS))
        finally:
            shutil.rmtree(claim, ignore_errors=True)
        self._clear_away()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._pulse, name="distcollect-staging", daemon=True)
        start_thread(self._thread)

    def _try_to_claim(self, claim: Path) -> bool:
        if self._writers():  # a claim takes room, which a dead writer's files may have used up
            return False
        (claim / self.token).mkdir(parents=True, exist_ok=True)
        (claim / self.token / _OWNER).write_text(json.dumps(_this_process()))
        (claim / self.token / _PULSE).write_bytes(bytes(8))
        try:
            claim.rename(self._root / _STAGING)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def _writers(self) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):
            return list((self._root / _STAGING).iterdir())
        return []

    def _displace_the_dead(self, *, timeout: float) -> None:
        for other in self._writers():
            if not (other / _OWNER).exists() and other.exists():
                raise FileExistsError(f"{other} is not a writer's folder: move it away, or choose another output")
            with contextlib.suppress(FileNotFoundError):  # it has just ended, or been displaced
                self._await_death(other, timeout=timeout)
                other.rename(self._root / f"{_ENDED}{other.name}")
        self._clear_away()

    def _await_death(self, other: Path, *, timeout: float) -> None:
        try:
            owner = json.loads((other / _OWNER).read_bytes())
        except ValueError:  # its host went down before the file was on the disk
            return
        if owner["processes"] == _this_process()["processes"] and not is_alive(owner["pid"], mark=owner["mark"]):
            return
        who, pulse = f"process {owner['pid']} on {owner['host']}", (other / _PULSE).read_bytes()
        for turn in range(round(2 * timeout / _PULSE_SECONDS)):
            time.sleep(_PULSE_SECONDS / 2)
            if (other / _PULSE).read_bytes() != pulse:
                raise RuntimeError(f"{who} is recording into {self._root}: let it end, or choose another output")
            if turn == 5:
                log.warning("waiting up to %g s for a sign of life from %s, the writer of %s", timeout, who, self._root)

    def _clear_away(self) -> None:
        """A displaced writer may still know its folder by a cached name, so its files go before any is trusted."""
        for ended in self._root.glob(f"{_ENDED}*"):
            shutil.rmtree(ended, ignore_errors=True)

    def _pulse(self) -> None:
        for count in itertools.count(1):
            with contextlib.suppress(OSError), open(self.path / _PULSE, "r+b") as file:  # in place, for a full disk
                file.write(count.to_bytes(8, "little"))
            if self._closing.wait(_PULSE_SECONDS):
                return

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self.path.rename(self._root / f"{_ENDED}{self.token}")
            self.path.parent.rmdir()
        self._clear_away()


def _this_process() -> dict[str, Any]:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host, pid = socket.gethostname(), os.getpid()
    # Equal for two processes only if each can look the other up by its id.
    processes = [host, boot, os.readlink("/proc/self/ns/pid"), os.getuid()]
    return {"host": host, "pid": pid, "mark": mark_of(pid), "processes": processes}


def sync(path: Path) -> None:
    """Wait until this file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def explain(error: OSError, staging: Path) -> OSError:
    """The error to show for one that came while writing in this staging folder, or moving a file out of it."""
    root = staging.parents[1]
    if error.errno in (errno.ENOENT, errno.ESTALE) and not staging.exists():
        return FileNotFoundError(
            f"{staging} is not there on {socket.gethostname()}. Either another call has taken {root} over while this "
            "one was stopped, or the hosts do not share that folder"
        )
    cause = os.strerror(error.errno) if error.errno else str(error)
    text = f"cannot write in {root}: {cause}. What is finished stays there, and the same call goes on from it"
    return OSError(error.errno, text) if error.errno else OSError(text)
