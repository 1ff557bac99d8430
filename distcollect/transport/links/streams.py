"""Opens a link's streams, on the port of the control connection, and relays a library's connection through one."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import json
import logging
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distcollect.process.descendants import keep_from_forks
from distcollect.process.hardware import start_thread
from distcollect.transport.control import Control
from distcollect.transport.listener import Credentials, connect
from distcollect.transport.messages import Failed, Heartbeat, Rendezvous
from distcollect.transport.seal import BrokenSeal
from distcollect.transport.stream import Stream, receive_some
from distcollect.util.errors import LaunchError

log = logging.getLogger("distcollect")
_SIOCGIFADDR = 0x8915


class Refused(Exception):
    """The other end could not set up its side of the link."""


def hear_rendezvous(control: Control) -> Rendezvous:
    while isinstance(message := control.receive(), Heartbeat):
        pass
    if isinstance(message, Failed):
        raise Refused(message)
    assert isinstance(message, Rendezvous)
    return message


class Streams:
    """Where one end of a link gets its streams."""

    #: At the supervisor's end: where the node has been told to call, while it has not got through.
    awaited_at: str | None = None

    def open(self, control: Control, *, count: int, variable: str | None = None) -> list[Stream]:
        """Streams in the same order at both ends, on the interface that the environment `variable` lists, if any."""
        raise NotImplementedError


class CallingStreams(Streams):
    """A node's end."""

    def __init__(self, credentials: Credentials, *, node: int, incarnation: int) -> None:
        self._credentials, self._node, self._incarnation = credentials, node, incarnation

    def open(self, control: Control, *, count: int, variable: str | None = None) -> list[Stream]:
        ours, theirs = _choose_addresses(control, variable, is_supervisor=False)
        credentials = replace(self._credentials, addresses=[theirs or control.peer_address])
        streams: list[Stream] = []
        while len(streams) < count:  # only the supervisor gives up
            try:
                streams.append(connect(credentials, self._node, self._incarnation, is_link=True, source=ours))
            except LaunchError as error:
                print(f"the data link {error.message.partition('. ')[0]}", file=sys.stderr)
                time.sleep(1)
        return streams


class AwaitedStreams(Streams):
    """A supervisor's end, to which the listener adds those that have proved the secret."""

    def __init__(self) -> None:
        self._arrived: queue.SimpleQueue[Stream] = queue.SimpleQueue()
        self._added: list[Stream] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def add(self, stream: Stream) -> None:
        with self._lock:
            if self._is_closed:
                stream.close()
            else:
                self._added.append(stream)
                self._arrived.put(stream)

    def open(self, control: Control, *, count: int, variable: str | None = None) -> list[Stream]:
        ours, _ = _choose_addresses(control, variable, is_supervisor=True)
        self.awaited_at = f"port {control.local_port} of {ours or control.local_address}"
        streams: list[Stream] = []
        while len(streams) < count:
            if control.has_ended():
                raise ConnectionError("its connection closed")
            with contextlib.suppress(queue.Empty):
                streams.append(self._arrived.get(timeout=0.1))
        self.awaited_at = None
        return streams

    def close(self) -> None:
        """Close them all, with those of a link that was never set up."""
        with self._lock:
            self._is_closed = True
        for stream in self._added:
            stream.hang_up()
            stream.close()


def _choose_addresses(control: Control, variable: str | None, *, is_supervisor: bool) -> tuple[str | None, str | None]:
    """This end's and the other's: that of the first listed interface that its host has. None is the control's."""
    is_local = ipaddress.ip_address(control.local_address).is_loopback
    listed = os.environ.get(variable, "") if variable and not is_local else ""
    # "lo" is meant for the user's own process group on one host, and could never reach a node.
    names = [name for part in listed.split(",") if (name := part.strip()) not in ("", "lo")]
    address = next(filter(None, map(_address_of, names)), None)
    ours = {"host": socket.gethostname(), "names": names, "address": address, "is_missing": bool(names) and not address}
    control.send(Rendezvous(key="interface", value=json.dumps(ours).encode()))
    theirs = json.loads(hear_rendezvous(control).value)
    supervisor, node = (ours, theirs) if is_supervisor else (theirs, ours)

    def describe_missing(end: dict[str, Any]) -> str:
        return f"{variable}={','.join(end['names'])} names no interface that has an address on {end['host']}"

    if node["is_missing"] and not supervisor["is_missing"] and node["names"] == supervisor["names"]:
        # The node only inherited the learner's variable. Both ends change, as they must be on one network.
        if is_supervisor:
            log.warning("%s, so its link uses the control connection's network", describe_missing(node))
        return None, None
    if supervisor["is_missing"] or node["is_missing"]:
        problem = describe_missing(supervisor if supervisor["is_missing"] else node)
        raise LaunchError(f"{problem}: list one that `ip -brief address` shows there, or unset it", stage="data plane")
    return address, theirs["address"]


def _address_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket() as probe:  # there is no such interface, or it has no address
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(interface)))[20:24])
    return None


class Relay:
    """Copies both ways between `local` and `stream`, in a thread for each, and ends both when either ends.

    The library so reads nothing, not even its own headers, that the other end did not write.
    """

    def __init__(self, *, local: socket.socket, stream: Stream) -> None:
        keep_from_forks(local)
        local.settimeout(None)
        self._local, self._stream = local, stream
        #: Set before the library sees its connection end, if this was the reason.
        self.broken_seal: BrokenSeal | None = None
        self._threads: list[threading.Thread] = []
        try:
            self._start(lambda: stream.write(receive_some(local)))
            self._start(lambda: local.sendall(stream.read_some()))
        except BaseException:
            self.close()
            raise

    def _start(self, copy_some: Callable[[], None]) -> None:
        start_thread(
            thread := threading.Thread(target=self._run, args=[copy_some], name="distcollect-relay", daemon=True)
        )
        self._threads.append(thread)

    def _run(self, copy_some: Callable[[], None]) -> None:
        try:
            while True:
                copy_some()
        except BrokenSeal as error:
            self.broken_seal = error.with_traceback(None)
        except (OSError, ValueError):  # closed: the library reports it, at both ends
            pass
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        self._stream.hang_up()
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads:
            thread.join()
        self._stream.close()
        self._local.close()
