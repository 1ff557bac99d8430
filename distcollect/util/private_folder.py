"""Reaches a run's folder, though whoever may write in `log_dir` can put another in its place at any moment."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

#: Holds the folder's name, which tells it from the same user's other folders.
_NAME_FILE = ".name"
#: The device and inode of each folder that this process has marked. If a site purges the name, it is written again.
_marked: dict[Path, tuple[int, int]] = {}


class SwappedFolder(PermissionError):
    """What lies at the path of a run's folder is not that folder, or no longer private."""


def mark(folder: Path) -> None:
    """Make a new folder known as the one at this path."""
    with entered(folder, is_new=True) as inside:
        found = inside.stat()
        _marked[folder] = found.st_dev, found.st_ino
        _write_name(inside, folder)


def _write_name(inside: Path, folder: Path) -> None:
    with open(inside / _NAME_FILE, "wb", opener=_open_privately) as file:
        file.write(os.fsencode(folder.name))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def entered(folder: Path, *, is_new: bool = False) -> Iterator[Path]:
    """A path to `folder` that leads to the same place whatever is renamed meanwhile. It holds in this process only."""
    descriptor = os.open(folder, os.O_PATH | os.O_NOFOLLOW)
    try:
        inside = Path(f"/proc/self/fd/{descriptor}")
        if problem := _problem(os.fstat(descriptor), inside, folder, is_new=is_new):
            raise SwappedFolder(f"the run's folder {folder} {problem}, so it may have been swapped and is not used")
        yield inside
    finally:
        os.close(descriptor)


def _problem(found: os.stat_result, inside: Path, folder: Path, *, is_new: bool) -> str | None:
    if not stat.S_ISDIR(found.st_mode):
        return "is now a link or a file"
    if (found.st_uid != os.geteuid() or found.st_mode & 0o022) and not _is_like_our_files(found, inside):
        return "belongs to another account" if found.st_uid != os.geteuid() else "can be written by other accounts"
    if is_new:
        return "is not the empty one that was just made" if os.listdir(inside) else None
    with contextlib.suppress(FileNotFoundError):
        if name := os.fsdecode((inside / _NAME_FILE).read_bytes()):
            return None if name == folder.name else f"is that of another run, {name}"
    if _marked.get(folder) != (found.st_dev, found.st_ino):
        return "is not one that a run made"
    _write_name(inside, folder)
    return None


def _is_like_our_files(found: os.stat_result, inside: Path) -> bool:
    """Some file systems give everything one owner and one mode. A private file of ours shows what they are."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=inside) as file:
        ours = os.fstat(file.fileno())
        return ours.st_uid == found.st_uid and not found.st_mode & ~ours.st_mode & 0o022
    return False


def open_file(path: Path, mode: str) -> IO[bytes]:
    """A file of a run's folder, in a binary `mode`."""
    with entered(path.parent) as inside:
        return open(inside / path.name, mode, opener=_open_privately)


def read(path: Path) -> bytes:
    with open_file(path, "rb") as file:
        return file.read()


def write(path: Path, data: bytes) -> None:
    """A reader sees all of the file, or none."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open_file(partial, "wb") as file:
            file.write(data)
        with entered(path.parent) as inside:
            (inside / partial.name).replace(inside / path.name)
    except OSError:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def remove(path: Path) -> None:
    with entered(path.parent) as inside:
        (inside / path.name).unlink(missing_ok=True)


def names(folder: Path) -> list[str]:
    """Look for a new file in these: NFS would cache a failed look-up of its name."""
    with entered(folder) as inside:
        return os.listdir(inside)
