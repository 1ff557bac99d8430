"""Another process that calls each port of the test's own run at the worst moment: as soon as it listens."""

import contextlib
import functools
import os
import socket
import struct
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

from torch.distributed import rpc

from distcollect.node import program as node
from distcollect.transport.links import descriptors
from distcollect.transport.links import rpc as rpc_link

DOOR = "stranger"  # in the test's folder
GREETINGS = {
    "silence": [b""],
    "hang-up": [b""],
    "noise": [b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 4000, bytes(range(256))],
    # The counter by which gloo knows its peer, and then the header of more data than any buffer holds.
    "gloo": [struct.pack("=7Q", counter, 48, 1, 0, 0, 1 << 40, 0) for counter in range(3)],
}


def serve(manner):
    """Calls each address that it is told. Told None, it answers with all that it has been sent."""
    calls = []
    if manner == "agent":
        agent, _ = rpc_link._start_agent("stranger", {}, connections=0)
    with Listener(DOOR) as door:
        Path("stranger-listens").touch()
        while True:
            with door.accept() as teller, contextlib.suppress(BrokenPipeError):  # the call may end a node
                if (address := teller.recv()) is None:
                    teller.send([heard(call) for call in calls if isinstance(call, socket.socket)])
                    continue
                if manner == "agent":
                    peer = agent.add_peer(name=f"run_{len(calls)}", id=len(calls) + 1, address="{}:{}".format(*address))
                    calls.append(rpc.rpc_async(peer, os.mkdir, (str(Path("unpickled").absolute()),)))
                for greeting in GREETINGS.get(manner, ()):
                    calls.append(call := socket.create_connection(address))
                    with contextlib.suppress(OSError):
                        call.sendall(greeting)
                        if manner == "hang-up":
                            call.shutdown(socket.SHUT_WR)
                time.sleep(0.2)  # for the library's thread to act on it
                teller.send("called")


def heard(call):
    with contextlib.suppress(OSError):
        return call.recv(1 << 16, socket.MSG_DONTWAIT)
    return b""


def tell(address):
    with Client(DOOR) as stranger:
        stranger.send(address)
        return stranger.recv()


def let_it_call_first(set_attribute, *, is_agent=False):
    """Pause this process whenever a port has just opened, until the stranger has called it."""

    def after_the_stranger(function, address, *args):
        tell(address)
        return function(address, *args)

    def create_server(address, **options):
        server = real_create_server(address, **options)
        if "backlog" not in options or not is_agent:  # it would take the control port's nonce for a length, and abort
            tell(server.getsockname())
        return server

    def close_listener(address):
        is_gloos = address[0] == "127.0.0.2"
        return after_the_stranger(real_close_listener, address) if is_gloos else real_close_listener(address)

    real_create_server, real_close_listener = socket.create_server, descriptors.close_listener
    set_attribute(socket, "create_server", create_server)
    set_attribute(descriptors, "close_listener", close_listener)
    keep = functools.partial(after_the_stranger, descriptors.keep_own_connections)
    set_attribute(descriptors, "keep_own_connections", keep)


def run_node(credentials, number, incarnation):
    if incarnation == 0:
        let_it_call_first(setattr)
    node.run(credentials, number, incarnation)
