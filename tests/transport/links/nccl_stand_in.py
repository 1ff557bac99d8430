"""What the NCCL link needs of CUDA and NCCL, on the CPU, with the ways in which the real ones block and fail.

From the sources of torch's ProcessGroupNCCL and of NCCL's point-to-point calls:

- A group makes its communicator at its first call, which blocks until the peer makes one too. Neither the peer's
  death nor `abort()` ends that wait.
- Each direction is connected at its first use, which blocks until the peer makes the matching call.
- A send completes only once it has been received.
- Under TORCH_NCCL_BLOCKING_WAIT, `wait()` blocks and raises errors, and there is no watchdog. Otherwise an aborted call
  seems to succeed, and the watchdog ends the process at a peer's death, unless its error handling is mode 0 or 2.

From NCCL's manual: no call may begin, on any communicator of a GPU, while another thread's is under way, and two ranks
cannot share a GPU. Only `abort()` may interrupt a call, on its own communicator.
"""

import contextlib
import ctypes
import multiprocessing.connection
import os
import secrets
import socket
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist

from distcollect.transport.links import nccl

#: The errors for which torch's watchdog would have ended this process.
TEARDOWNS = []
#: The calls that broke the manual's rule on threads, and the groups that have one under way.
OVERLAPS, BUSY = [], []


def getenv(name):
    function = ctypes.CDLL(None).getenv
    function.restype = ctypes.c_char_p
    return (function(name.encode()) or b"").decode()


class Group:
    Options = staticmethod(lambda: SimpleNamespace(_timeout=None))

    def __init__(self, store, rank, size, options):
        self.store, self.rank = store, rank
        self.blocking_wait = getenv("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self.tears_down = not self.blocking_wait and getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in ("0", "2")
        self.sockets, self.pipes, self.connected, self.aborted = [], [], set(), False

    def make_communicator(self):
        """A socket for the data of each rank."""
        if self.rank == 0:
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(address := f"\0nccl-{secrets.token_hex()}")
                server.listen()
                self.store.set("id", address[1:])
                self.sockets = [server.accept()[0] for _ in range(2)]
        else:
            address = b"\0" + self.store.get("id")
            self.sockets = [socket.socket(socket.AF_UNIX) for _ in range(2)]
            if any(each.connect_ex(address) for each in self.sockets):
                threading.Event().wait()
        self.pipes = [multiprocessing.connection.Connection(each.dup().detach()) for each in self.sockets]

    def start(self, sender, transfer):
        if self.aborted:
            raise RuntimeError("NCCL communicator was aborted")
        if any(not group.aborted for group in BUSY):
            OVERLAPS.append(self)
            raise RuntimeError("NCCL was called from two threads at once")
        BUSY.append(self)
        if not self.pipes:
            self.make_communicator()
        pipe = self.pipes[sender]
        if sender not in self.connected:
            try:
                pipe.send("connect")
                pipe.recv()
            except (EOFError, OSError):
                threading.Event().wait()
            self.connected.add(sender)
        return Work(self, lambda: transfer(pipe), is_send=sender == self.rank)

    def send(self, tensors, peer, tag):
        def transfer(pipe):
            pipe.send_bytes(tensors[0].numpy().tobytes())
            pipe.recv()

        return self.start(self.rank, transfer)

    def recv(self, tensors, peer, tag):
        def transfer(pipe):
            tensors[0].copy_(torch.frombuffer(bytearray(pipe.recv_bytes()), dtype=tensors[0].dtype))
            pipe.send("received")

        return self.start(peer, transfer)

    def abort(self):
        OVERLAPS.extend(group for group in BUSY if group is not self and not group.aborted)
        self.aborted = True
        for each in self.sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Work:
    def __init__(self, group, transfer, is_send):
        self.group, self.is_send, self.error = group, is_send, None
        self.kernel = threading.Thread(target=self.run, args=(transfer,), daemon=True)
        self.kernel.start()

    def run(self, transfer):
        try:
            transfer()
        except (EOFError, OSError) as error:
            self.error = error
            if self.group.tears_down and not self.group.aborted:
                TEARDOWNS.append(error)
        finally:
            BUSY.remove(self.group)

    def wait(self):
        if self.group.blocking_wait or not self.is_send:  # reading what was received waits for the stream anyway
            self.kernel.join()
        if self.group.blocking_wait and self.error:
            raise RuntimeError("NCCL error: remote process exited or there was a network error")


class TorchWithOneGpu:
    """Stands for `torch` inside the link's module. Its GPU is the CPU, and each process's own by default."""

    cuda = SimpleNamespace(
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        Stream=lambda device: None,
        get_device_properties=lambda device: SimpleNamespace(uuid=os.environ.get("STAND_IN_GPU", os.getpid())),
    )

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def install(set_attribute=setattr):
    set_attribute(nccl, "torch", TorchWithOneGpu())
    set_attribute(dist, "is_nccl_available", lambda: True)
    set_attribute(dist, "ProcessGroupNCCL", Group)
