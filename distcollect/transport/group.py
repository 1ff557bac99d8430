"""The link over a private two-rank process group, gloo or NCCL."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distcollect.transport.control import Control
from distcollect.transport.link import Link, hear_rendezvous
from distcollect.transport.messages import Job, Rendezvous

# A wait that times out destroys the pair, so silence is judged on the control connection instead.
_FOREVER = timedelta(days=365)
_DATA, _END, _RECEIPT, _UNUSED = range(4)
_NOTHING = torch.empty(0)
_ONE_WRITE = 1 << 14  # bytes that a socket takes at once, and so are never partly sent


class _ControlStore(dist.Store):
    """Passes torch's rendezvous keys over the control connection, in place of an open TCPStore."""

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._control = control
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = bytes(value)
        self._control.send(Rendezvous(key, bytes(value)))

    def get(self, key: str) -> bytes:
        while key not in self._entries:
            entry = hear_rendezvous(self._control)
            self._entries[entry.key] = entry.value
        return self._entries[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)


class GlooLink(Link):
    """Nothing wakes a wait for a message that is partly sent, not even its peer's death.

    So a receiver waits for an empty message that follows the data, and a supervisor for an empty receipt. A node
    waits on its own sends, and exits from another thread if need be.
    """

    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        super().__init__(control, job, supervisor)
        self._peer = int(supervisor)
        self._store = _ControlStore(control)  # the group holds only its C++ half
        self._supervisor = supervisor
        self._sending: list[Any] = []
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Left alone, gloo binds to whatever the host's name resolves to, 127.0.1.1 included.
        options._devices = [gloo.create_device(hostname=control.local_address)]
        options._timeout = timedelta(seconds=min(max(job.limits.heartbeat_timeout, 10), 60))
        options._threads = 1
        self._group = gloo(self._store, 1 - self._peer, 2, options)

    def send(self, data: np.ndarray) -> None:
        for work in self._sending:
            work.wait(_FOREVER)
        receipt = [self._group.recv([_NOTHING], self._peer, _RECEIPT)] if self._supervisor else []
        parts = [(torch.from_numpy(data), _DATA)] + [(_NOTHING, _END)] * (len(data) > _ONE_WRITE)
        self._sending = receipt + [self._group.send([part], self._peer, tag) for part, tag in parts]

    def take(self, size: int, note: None) -> np.ndarray:
        data = self._memory.take(size)
        body = self._group.recv([torch.from_numpy(data)], self._peer, _DATA)
        if size > _ONE_WRITE:
            self._group.recv([_NOTHING], self._peer, _END).wait(_FOREVER)
        body.wait(_FOREVER)
        if not self._supervisor:
            self._group.send([_NOTHING], self._peer, _RECEIPT).wait(_FOREVER)
        return data

    def interrupt(self) -> None:
        # Neither abort() nor shutdown() wakes a waiting thread, but a wait that times out does.
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, _UNUSED).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._sending = []
        del self._group


class NcclLink(Link):
    """A group for each direction: one NCCL communicator cannot serve two threads at once."""

    def __init__(self, control: Control, job: Job, supervisor: bool) -> None:
        super().__init__(control, job, supervisor)
        require_nccl()
        wanted = torch.device(job.link.options["device"]) if supervisor else job.workers[0].device
        self._device = wanted if wanted.type == "cuda" else torch.device("cuda", 0)
        self._peer = int(supervisor)
        self._store = _ControlStore(control)
        down, up = (self._connect(name) for name in ("down", "up"))
        self._out, self._in = (down, up) if supervisor else (up, down)
        self._out_stream, self._in_stream = (torch.cuda.Stream(self._device) for _ in range(2))

    def _connect(self, name: str) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _FOREVER
        group = nccl(dist.PrefixStore(name, self._store), 1 - self._peer, 2, options)
        # NCCL meets its peer on first use, which must be now, while the store can read the control connection.
        with torch.cuda.device(self._device):
            first = group.send if self._peer else group.recv
            first([torch.zeros(1, device=self._device)], self._peer, _DATA).wait()
        return group

    def send(self, data: np.ndarray) -> None:
        with torch.cuda.stream(self._out_stream):
            self._out.send([torch.from_numpy(data).to(self._device)], self._peer, _DATA).wait()

    def take(self, size: int, note: None) -> np.ndarray:
        data = self._memory.take(size)
        with torch.cuda.stream(self._in_stream):
            staged = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._in.recv([staged], self._peer, _DATA).wait()
            torch.from_numpy(data).copy_(staged)
        if self._interrupted:  # an aborted receive returns as if it had finished
            raise ConnectionError("the link was closed")
        return data

    _interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True
        self._out.abort()
        self._in.abort()


def require_nccl() -> None:
    if not dist.is_nccl_available() or not torch.cuda.device_count():
        raise ValueError("backend='nccl' needs a CUDA device and a build of torch with NCCL: use backend='gloo'")
