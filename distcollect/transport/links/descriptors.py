"""The sockets that a library opens in this process: keeps it from taking calls, and finds and replaces them.

gloo and TensorPipe open their own sockets, and take any caller for a peer. Neither has a way to be given a connection.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import errno
import os
import platform
import re
import select
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
#: Linux's numbers for accept and accept4.
_ACCEPT_CALLS = {"x86_64": (43, 288), "aarch64": (202, 242), "ppc64le": (330, 344)}
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF_0000, 0x0005_0000
Address = tuple[str, int]
# These calls keep the GIL: a search makes one for each descriptor, and a busy script gives the GIL back after 5 ms.
_libc = ctypes.PyDLL(None, use_errno=True)
_EPOLL_ADD, _EPOLL_DELETE = 1, 2
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")


def pack(address: Address) -> bytes:
    """How an IPv4 `struct sockaddr` begins."""
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H", address[1]) + socket.inet_aton(address[0])


def _all() -> range:
    return range(int(re.findall(r"FDSize:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))[0]))


def _has_end(descriptor: int, call: str, wanted: bytes) -> bool:
    found, size = ctypes.create_string_buffer(16), ctypes.c_uint(16)
    return getattr(_libc, call)(descriptor, found, ctypes.byref(size)) == 0 and found.raw.startswith(wanted)


def _is_listening(descriptor: int) -> bool:
    value, size = ctypes.c_int(), ctypes.c_uint(4)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(value), ctypes.byref(size))
    return bool(value.value)


def find(*, local: Address | None = None, peer: Address | None = None) -> list[int]:
    """This process's sockets that have these ends."""
    found = list(_all())
    for call, address in (("getsockname", local), ("getpeername", peer)):
        if address is not None:
            wanted = pack(address)
            found = [descriptor for descriptor in found if _has_end(descriptor, call, wanted)]
    return found


def close_listener(address: Address) -> int | None:
    """Put a listener that nobody can reach in the place of the one at `address`. Returns the epoll that watched it.

    The library's thread may be accepting at this moment, and it later takes the descriptor out of its epoll. gloo ends
    the process if either fails, so the place must hold a real listener, in that epoll.
    """
    descriptor = next(filter(_is_listening, find(local=address)), None)
    if descriptor is None:  # TensorPipe closes its listener when a caller hangs up
        raise _intruder(address)
    with socket.socket(socket.AF_UNIX) as unreachable:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.callback(os.close, opened := os.open(folder, os.O_PATH))
            unreachable.bind(f"/proc/self/fd/{opened}/socket")  # the folder's own path may be too long for a socket
        unreachable.listen()
        epoll = next((each for each in _all() if _libc.epoll_ctl(each, _EPOLL_DELETE, descriptor, None) == 0), None)
        _put(unreachable, descriptor)
    if epoll is not None:
        _watch(epoll, descriptor, events=0, data=0)
    return epoll


def hand_over(sock: socket.socket, *, descriptor: int, epoll: int) -> bool:
    """Put `sock` in the place of an idle connection. Returns False if the kernel does not list an epoll's entries."""
    entries = re.findall(r"tfd: *(\d+) events: *(\w+) data: *(\w+)", Path(f"/proc/self/fdinfo/{epoll}").read_text())
    for number, events, data in entries:
        if int(number) == descriptor:
            _libc.epoll_ctl(epoll, _EPOLL_DELETE, descriptor, None)
            _put(sock, descriptor)
            _watch(epoll, descriptor, events=int(events, 16) & (select.EPOLLIN | select.EPOLLOUT), data=int(data, 16))
            return True
    return False


def _put(sock: socket.socket, descriptor: int) -> None:
    sock.setblocking(False)
    os.dup2(sock.fileno(), descriptor, inheritable=False)


def _watch(epoll: int, descriptor: int, *, events: int, data: int) -> None:
    if _libc.epoll_ctl(epoll, _EPOLL_ADD, descriptor, _EPOLL_EVENT.pack(events, data)):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def accept_own(door: socket.socket) -> socket.socket:
    """The next connection to `door` that this process has made. Any other is closed unread."""
    while True:
        sock, caller = door.accept()
        with contextlib.suppress(OSError):
            # In this order: a connection that still stands cannot share its addresses with a later one of ours.
            if find(local=caller, peer=door.getsockname()) and sock.getpeername():
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return sock
        sock.close()


def keep_own_connections(address: Address, count: int) -> list[socket.socket]:
    """Make `count` connections to a library's listener, and close it. Raises if anybody else has got through."""
    with contextlib.ExitStack() as stack:
        ours = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
        callers = [each.getsockname() for each in ours]
        _until(lambda: all(find(local=address, peer=caller) for caller in callers), address)
        close_listener(address)
        # A listener lives on until a call of accept that is under way has returned, perhaps with one more connection.
        _until(lambda: _is_free(address), address)
        accepted = [descriptor for caller in callers for descriptor in find(local=address, peer=caller)]
        if len(accepted) != count or set(find(local=address)) != set(accepted):
            raise _intruder(address)
        for each in ours:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stack.pop_all()
    return ours


def _intruder(address: Address) -> RuntimeError:
    return RuntimeError(f"another process got at port {address[1]} of {address[0]} in the moment before it was closed")


def _until(condition: Callable[[], bool], address: Address) -> None:
    for _ in range(5000):
        if condition():
            return
        time.sleep(0.001)
    raise _intruder(address)


def _is_free(address: Address) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)
        return True
    return False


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
