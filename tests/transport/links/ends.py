"""The two ends of a channel: the supervisor's in the test's process, and a node's in a process that it drives."""

import concurrent.futures
import contextlib
import os
import queue
import signal
import threading

import numpy as np
import torch

from distcollect.process import forkserver
from distcollect.transport.channel import Channel
from distcollect.transport.control import Control
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.streams import AwaitedStreams, CallingStreams
from distcollect.transport.links.table import prepare_link
from distcollect.transport.listener import Credentials, Listener, connect
from distcollect.transport.messages import Heartbeat, LinkSpec, Piece, Rendezvous, WeightsPart
from tests.transport.links import nccl_stand_in

PATIENCE = 60  # seconds, after which a call is taken to hang


def payload(seed, size):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), np.uint8)


def message(seed, size):
    """Its payload is in one piece if `seed` is even, and otherwise in four, of which one is empty."""
    data = np.split(payload(seed, size), [size // 5, size // 5, size // 2] if seed % 2 else [])
    pieces = [Piece(name="", form=None, size=len(each), start=0, stop=len(each)) for each in data]
    return WeightsPart(version=seed, pieces=pieces, is_last=True, data=data)


def in_thread(function, *args):
    """A future for the call, in a thread that nobody has to wait for if it hangs."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def settings(spec, streams, timeout=30):
    is_supervisor, cpu = isinstance(streams, AwaitedStreams), torch.device("cpu")
    return LinkSettings(spec=spec, timeout=timeout, node_device=cpu, is_supervisor=is_supervisor, streams=streams)


def receive(control):
    while isinstance(received := control.receive(), Heartbeat):
        pass
    return received


def serve(credentials, spec, before):
    """A node's end. It echoes each message with data, and calls each function that it is sent with its channel."""
    if spec.kind == "nccl":
        nccl_stand_in.install()
    control = Control(connect(credentials, 0, 0))
    control.send(os.getpid())
    if before:
        before(control)
    channel = Channel(control, settings(spec, CallingStreams(credentials, node=0, incarnation=0)))
    inbox = queue.SimpleQueue()

    def read():
        try:
            while True:
                received = control.receive()
                if callable(received):
                    received(channel)
                else:
                    inbox.put(channel.unwrap(received))
        finally:
            os._exit(0)

    in_thread(read)
    while True:
        channel.send(inbox.get())


def stop_after_rendezvous(control):
    """Make the node freeze once the supervisor knows its address, or it knows the supervisor's."""
    real_receive, real_send = control.receive, control.send

    def receive():
        real_receive()
        os.kill(os.getpid(), signal.SIGSTOP)

    def send(message):
        real_send(message)
        if isinstance(message, Rendezvous):
            os.kill(os.getpid(), signal.SIGSTOP)

    control.receive, control.send = receive, send


class Pair:
    """A node's process, and the supervisor's control connection to it."""

    def __init__(self, stack, kind, before=None, host="127.0.0.1"):
        """`kind` is a link's name, perhaps after "sealed "."""
        self.stack, self.streams, controls = stack, AwaitedStreams(), queue.SimpleQueue()
        self.spec, close_link = prepare_link(LinkSpec(kind=kind.removeprefix("sealed ")))
        is_sealed = kind != self.spec.kind

        def admit(stream, claim):
            self.streams.add(stream) if claim.is_link else controls.put(Control(stream))

        everywhere = host if host == "127.0.0.1" else "0.0.0.0"
        self.listener = stack.enter_context(contextlib.closing(Listener(everywhere, 0, admit, is_sealed=is_sealed)))
        stack.callback(self.streams.close)
        credentials = Credentials([host], self.listener.port, self.listener.secret, is_sealed)
        stack.callback(forkserver.Process(f"{__name__}:serve", credentials, self.spec, before).kill)
        self.control = controls.get(timeout=PATIENCE)
        self.pid = self.control.receive()
        stack.callback(self.control.close)
        stack.callback(self.control.hang_up)
        stack.callback(close_link)

    def connect(self, timeout=30):
        """Start setting up the supervisor's end. Returns a future for its channel."""
        return in_thread(Channel, self.control, settings(self.spec, self.streams, timeout=timeout))

    def open(self, timeout=30):
        channel = self.connect(timeout).result(PATIENCE)
        self.stack.callback(channel.link.close)
        self.stack.callback(channel.link.interrupt)
        return channel

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
