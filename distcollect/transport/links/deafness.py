"""Starts a library whose threads can never accept a connection."""

from __future__ import annotations

import concurrent.futures
import ctypes
import errno
import platform
import struct
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
#: Linux's numbers for accept and accept4.
_ACCEPT_CALLS = {"x86_64": (43, 288), "aarch64": (202, 242), "ppc64le": (330, 344)}
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF_0000, 0x0005_0000


def call_deaf(function: Callable[[], Result]) -> Result:
    """Call it in a new thread in which accept finds nobody, as it then does in each thread that the function starts.

    No other thread is affected. Where the kernel has no seccomp, this is a plain call.
    """
    with concurrent.futures.ThreadPoolExecutor(1, initializer=_stop_accepting) as executor:
        return executor.submit(function).result()


def _stop_accepting() -> None:
    steps = [(_LOAD, 0, 0, 0)]  # the call's number
    for number in _ACCEPT_CALLS.get(platform.machine(), ()):
        steps += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.EAGAIN)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    prctl(_SET_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    prctl(_SET_SECCOMP, word(_FILTER_MODE), struct.pack("@HP", len(steps), ctypes.addressof(code)), word(0), word(0))
