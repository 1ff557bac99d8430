"""The link over two private NCCL process groups."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distcollect.transport.control import Control
from distcollect.transport.links.base import FOREVER, Link, LinkSettings
from distcollect.transport.links.set_up import set_up
from distcollect.transport.links.store import ControlStore
from distcollect.util import compat

_TAG = 0
_SLOW_START = 4  # times the usual limit, since the set-up also loads CUDA and NCCL, perhaps from a cold file system
# By default, torch's watchdog thread ends the process when a peer dies. With a blocking wait there is no watchdog, and
# the waiting thread gets the error. Mode 2 spares the process in any torch that starts one all the same.
_SURVIVE_A_PEER = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
_environment_lock = threading.Lock()


class NcclLink(Link):
    """Copies data through the GPU. Each direction has a group, as one communicator cannot serve two threads at once."""

    send_waits_for_take = True

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        _require_nccl()
        compat.nccl_options(timeout=FOREVER)
        # Each thread has its own current device, and the learner's end of a link is set up in another thread.
        return options | {"device": torch.cuda.current_device()}, lambda: None

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        super().__init__(control, settings)
        _require_nccl()
        is_supervisor = settings.is_supervisor
        wanted = torch.device("cuda", settings.spec.options["device"]) if is_supervisor else settings.node_device
        self._device = wanted if wanted.type == "cuda" else torch.device("cuda", 0)
        self._peer = int(is_supervisor)
        self._store = ControlStore(control)
        self._groups: list[Any] = []
        self._interrupted = False
        try:
            set_up(self._connect, control, settings, seconds=_SLOW_START * settings.connect_timeout)
        except BaseException:
            self.interrupt()
            raise
        self._store.disconnect()

    def _connect(self) -> None:
        # NCCL connects each direction of a group at its first use, and blocks until the peer calls too. So each group
        # is used now, in the direction that it will serve, while the store can still read the control connection.
        is_supervisor = self._peer == 1
        with torch.cuda.device(self._device):
            self._out_stream, self._in_stream = (torch.cuda.Stream(self._device) for _ in range(2))
            for name, is_outgoing in (("down", is_supervisor), ("up", not is_supervisor)):
                with _for_this_group_only(_SURVIVE_A_PEER):
                    store = dist.PrefixStore(name, self._store)
                    group = compat.nccl_group(store, rank=1 - self._peer, timeout=FOREVER)
                self._groups.append(group)
                if is_outgoing:
                    self._out = group
                    self.send(np.zeros(1, np.uint8))
                else:
                    self._in = group
                    self.take(1, None)

    def send(self, data: np.ndarray) -> None:
        self._require_open()
        with torch.cuda.device(self._device), torch.cuda.stream(self._out_stream):
            self._out.send([torch.from_numpy(data).to(self._device)], self._peer, _TAG).wait()
        self._require_open()

    def take(self, size: int, note: None) -> np.ndarray:
        self._require_open()
        data = self._memory.take(size)
        with torch.cuda.device(self._device), torch.cuda.stream(self._in_stream):
            staged = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._in.recv([staged], self._peer, _TAG).wait()
            torch.from_numpy(data).copy_(staged)
        self._require_open()  # an aborted call may return as if it had finished
        return data

    def _require_open(self) -> None:
        if self._interrupted:
            raise ConnectionError("the link was closed")

    def interrupt(self) -> None:
        if self._interrupted:
            return
        self._interrupted = True
        # Both at once: an abort frees GPU memory, and that waits for the other group's kernel to end.
        aborts = [threading.Thread(target=group.abort, name="distcollect-abort", daemon=True) for group in self._groups]
        for abort in aborts:
            abort.start()
        for abort in aborts:
            abort.join(5)

    def close(self) -> None:
        self.interrupt()
        self._groups.clear()
        self._in = self._out = None


@contextlib.contextmanager
def _for_this_group_only(variables: dict[str, str]) -> Iterator[None]:
    """Set variables that torch reads when it makes a group. `os.environ`, which nodes inherit, never shows them."""
    with _environment_lock:
        try:
            for name, value in variables.items():
                os.putenv(name, value)
            yield
        finally:
            for name in variables:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)


def _require_nccl() -> None:
    if not dist.is_nccl_available() or not torch.cuda.device_count():
        raise ValueError("backend='nccl' needs a CUDA device and a build of torch with NCCL: use backend='gloo'")
