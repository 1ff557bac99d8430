"""The two ends of a channel: the supervisor's in the test's process, and a node's in a process that it drives."""

import concurrent.futures
import os
import queue
import signal
import socket
import threading

import numpy as np
import torch

from distcollect.transport.channel import Channel
from distcollect.transport.control import Control
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.table import prepare_link
from distcollect.transport.messages import Heartbeat, LinkSpec, Rendezvous, WeightsPart
from distcollect.util import forkserver
from tests.transport.links import nccl_stand_in

PATIENCE = 60  # seconds, after which a call is taken to hang


def payload(seed, size):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), np.uint8)


def message(seed, size):
    return WeightsPart(version=seed, pieces=[], is_last=True, data=payload(seed, size))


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


def settings(spec, is_supervisor, timeout=30):
    return LinkSettings(spec=spec, timeout=timeout, node_device=torch.device("cpu"), is_supervisor=is_supervisor)


def receive(control):
    while isinstance(received := control.receive(), Heartbeat):
        pass
    return received


def serve(address, spec, before):
    """A node's end. It echoes each message with data, and calls each function that it is sent with its channel."""
    if spec.kind == "nccl":
        nccl_stand_in.install()
    control = Control(socket.create_connection(address))
    control.send(os.getpid())
    if before:
        before(control)
    channel = Channel(control, settings(spec, is_supervisor=False))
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
        self.stack = stack
        self.spec, close_link = prepare_link(LinkSpec(kind=kind))
        with socket.create_server((host, 0)) as server:
            server.settimeout(PATIENCE)
            node = forkserver.Process(f"{__name__}:serve", server.getsockname(), self.spec, before)
            stack.callback(node.kill)
            self.control = Control(server.accept()[0])
        self.pid = self.control.receive()
        stack.callback(self.control.close)
        stack.callback(self.control.hang_up)
        stack.callback(close_link)

    def connect(self, timeout=30):
        """Start setting up the supervisor's end. Returns a future for its channel."""
        return in_thread(Channel, self.control, settings(self.spec, is_supervisor=True, timeout=timeout))

    def open(self, timeout=30):
        channel = self.connect(timeout).result(PATIENCE)
        self.stack.callback(channel.link.close)
        self.stack.callback(channel.link.interrupt)
        return channel

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
