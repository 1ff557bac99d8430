"""Keeps forked children, such as a DataLoader's workers, from holding connections open and hiding a death."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

_private: weakref.WeakSet[Any] = weakref.WeakSet()


def keep_from_forks(file: Any) -> None:
    _private.add(file)


def _release_in_child() -> None:
    with open(os.devnull) as nothing:
        for file in list(_private):
            with contextlib.suppress(OSError, ValueError):  # closed already
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_release_in_child)
