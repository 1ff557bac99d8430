"""Nodes submitted by a process on the login host, at the request of a job that cannot submit jobs itself.

The two talk through files in a private folder, as a firewall may lie between them.
"""

from __future__ import annotations

import os
import pickle
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcollect.errors import LaunchError
from distcollect.launch.base import Launched, Launcher, Status
from distcollect.launch.submitit import SubmititLauncher

_PATIENCE = 180  # seconds; a shared file system may take a minute to show a new file


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


class MailboxLauncher(Launcher):
    """The job's side."""

    def __init__(self, mailbox: Path, run_dir: Path, settings: Mapping[str, Any]) -> None:
        self._mailbox, self._run_dir = mailbox, run_dir
        self._ask("open", settings)

    def _ask(self, method: str, *args: Any) -> Any:
        letter = self._mailbox / f"{uuid.uuid4().hex}.ask"
        write_atomically(letter, pickle.dumps((self._run_dir, method, args)))
        answer, deadline = letter.with_suffix(".answer"), time.monotonic() + _PATIENCE
        while answer.name not in os.listdir(self._mailbox):  # NFS would cache a failed look-up of the name
            if time.monotonic() > deadline:
                raise LaunchError(f"the delayed launcher on the login host has not answered for {_PATIENCE} s")
            time.sleep(0.05)
        result, error = pickle.loads(answer.read_bytes())
        answer.unlink()
        if error is not None:
            raise error
        return result

    def addresses(self) -> list[str]:
        return list(self._ask("addresses"))

    def start(self, invitation: Any, nodes: Sequence[int], incarnation: int) -> list[Launched]:
        return list(self._ask("start", None, nodes, incarnation))

    def poll(self, jobs: Sequence[Launched]) -> dict[str, Status]:
        return dict(self._ask("poll", jobs))

    def stop(self, job: Launched) -> None:
        self._ask("stop", job)

    def close(self) -> None:
        self._ask("close")


class MailboxClerk:
    """The login host's side."""

    def __init__(self, mailbox: Path, addresses: Callable[[], list[str]]) -> None:
        self._mailbox, self._addresses = mailbox, addresses
        self._launchers: dict[Path, SubmititLauncher] = {}

    def answer(self) -> None:
        for letter in self._mailbox.glob("*.ask"):
            run_dir, method, args = pickle.loads(letter.read_bytes())
            letter.unlink()
            reply: tuple[Any, Exception | None]
            try:
                reply = self._perform(run_dir, method, args), None
            except (LaunchError, ValueError) as error:
                reply = None, error
            write_atomically(letter.with_suffix(".answer"), pickle.dumps(reply))

    def _perform(self, run_dir: Path, method: str, args: tuple[Any, ...]) -> Any:
        if method == "open":
            self._launchers[run_dir] = SubmititLauncher(run_dir, *args)
            return None
        return self._addresses() if method == "addresses" else getattr(self._launchers[run_dir], method)(*args)

    def close(self) -> None:
        """Cancel every node that was asked for."""
        for launcher in self._launchers.values():
            launcher.close()
