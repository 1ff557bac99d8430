"""The limits of an orderly shutdown, and the last thing that a process does in one."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing.util
import signal
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

#: How long a process may take to leave what it is doing. One that takes longer is frozen or stuck.
STOP_SECONDS = 2.0
#: How long it may then take to close its envs.
CLOSE_SECONDS = 30.0

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
#: Files of these classes cannot be read until they have been closed.
_COMPRESSED = {("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"), ("zipfile", "ZipFile")}


def did_not_stop(name: str) -> str:
    return f"{name} was still frozen or busy {STOP_SECONDS:g} s into the shutdown, so it was ended without close()"


def did_not_close(name: str) -> str:
    return f"{name} was still in close() {CLOSE_SECONDS:g} s into the shutdown, so it was cut short"


def forget_exit_handlers() -> None:
    """Keep `wind_up` from running the handlers that are registered by now, which are another process's."""
    # Python has no public way to do this or to run them. multiprocessing's own children use the same names.
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def wind_up() -> None:
    """Do what the interpreter's exit would: wait for threads that are no daemons, run exit handlers, and flush."""
    try:
        _wait_for("threads", threading._shutdown)  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        # It ends the pools and removes the folders of the process that it runs in, and of no other.
        _wait_for("processes", multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    finally:
        _flush_open_files()


def _wait_for(what: str, join: Callable[[], None]) -> None:
    """Where a script would hang, this goes on to what else there is to save."""
    seconds = CLOSE_SECONDS / 3
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        join()
    except KeyboardInterrupt:
        warnings.warn(f"{what} that are no daemons still ran {seconds:g} s after close(), and were ended", stacklevel=1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _flush_open_files() -> None:
    objects = gc.get_objects()  # few, as the modules that were imported at the start have been frozen
    classes = set(map(type, objects))
    buffered = {cls for cls in classes if issubclass(cls, _BUFFERED)}
    compressed = {cls for cls in classes if (cls.__module__, cls.__name__) in _COMPRESSED}
    wanted = buffered | compressed
    files = [each for each in objects if type(each) in wanted]
    with contextlib.suppress(Exception):
        logging.shutdown()
    for file in files:
        if type(file) in buffered:
            _flush(file)
    for file in files:
        if type(file) in compressed:
            with contextlib.suppress(Exception):
                file.close()
    for file in files:  # a compressed file may have written to another
        if type(file) in buffered:
            _flush(file)
    ctypes.CDLL(None).fflush(None)  # those of C libraries


def _flush(file: Any) -> None:
    with contextlib.suppress(Exception):  # it is closed already
        if file.writable():  # or else a thread may be waiting in it to read
            file.flush()
