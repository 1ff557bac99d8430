"""The link over a private NCCL process group.

NCCL's manual forbids calls from several threads at once, to one communicator or to several on one GPU, and wants both
ends to make their calls in one order. So the learner's links take turns, each for a whole transfer, and a node has one
thread that makes the calls which the learner asks for on a stream.

NCCL's own sockets cannot be replaced. So all that it carries is sealed, on one machine too, beginning with a proof.
"""

from __future__ import annotations

import contextlib
import os
import queue
import struct
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distcollect.compat.distributed import nccl_group, nccl_options
from distcollect.process.hardware import start_thread
from distcollect.transport.control import Control
from distcollect.transport.links.base import FOREVER, Link, LinkSettings
from distcollect.transport.links.set_up import ControlStore, set_up
from distcollect.transport.seal import DataSeal, sealed_size
from distcollect.transport.stream import Stream
from distcollect.util.errors import LaunchError

#: On the stream, from the learner: whether the data goes down to the node, and its size. The node answers `_READY`.
_ORDER, _READY = struct.Struct("!?Q"), b"+"
_PROOF = np.zeros(1, np.uint8)
_TAG = 0
_SLOW_START = 4  # times the usual limit, since the set-up also loads CUDA and NCCL, perhaps from a cold file system
# By default, torch's watchdog thread ends the process when a peer dies. With a blocking wait there is no watchdog, and
# the waiting thread gets the error. Mode 2 spares the process in any torch that starts one all the same.
_SURVIVE_A_PEER = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
_environment_lock = threading.Lock()


class _Turns:
    """A lock that can be taken from a thread which is stuck in NCCL for good."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder: object = None

    def take(self, who: object, *, unless: Callable[[], bool] = lambda: False) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.holder in (None, who) or unless())
            if not unless():
                self.holder = who

    def give_back(self, who: object) -> None:
        with self.changed:
            if self.holder is who:
                self.holder = None
            self.changed.notify_all()


_turns = _Turns()


def _gpu_id(device: torch.device) -> bytes:
    return str(torch.cuda.get_device_properties(device).uuid).encode()


class _NcclLink(Link):
    """What both ends have in common: they copy sealed data through the GPU."""

    def __init__(self, control: Control, settings: LinkSettings, device: torch.device) -> None:
        super().__init__(control, settings)
        _require_nccl()
        self._device, self._peer = device, int(settings.is_supervisor)
        self._store = ControlStore(control)
        self._group: Any = None
        self._streams: list[Stream] = []
        self._interrupted = self._awaits_turn = False
        try:
            set_up(
                lambda: self._connect(control, settings),
                control,
                settings,
                seconds=_SLOW_START * settings.connect_timeout,
                advice="NCCL picks its own ports, so a firewall must allow all TCP both ways; backend='gloo' needs one",
                is_waiting=self.awaits_its_turn,
            )
        except BaseException:
            self.interrupt()
            raise
        self._store.disconnect()

    def _connect(self, control: Control, settings: LinkSettings) -> None:
        [self._orders] = self._streams = settings.streams.open(control, count=1)
        self._seal = DataSeal(self._orders.keys, self._memory)
        self._cuda_stream = torch.cuda.Stream(self._device)
        self._store.set(f"gpu {1 - self._peer}", ours := _gpu_id(self._device))
        if self._store.get(f"gpu {self._peer}") == ours:
            raise LaunchError(
                f"backend='nccl' cannot join a learner and a node that share one GPU, here {self._device}: use "
                "backend='gloo', or give the node another GPU with collector_kwargs={'device': ...}",
                stage="data plane",
            )
        # NCCL connects each direction at its first use, and blocks until the peer calls too. So both are used now,
        # while the store can still read the control connection.
        with self._turn():
            with _for_this_group_only(_SURVIVE_A_PEER):
                self._group = nccl_group(self._store, rank=1 - self._peer, timeout=FOREVER)
            for sender in (0, 1):
                if sender == self._peer:
                    self._seal.open(self._receive(len(_PROOF)), len(_PROOF))
                else:
                    self._send(self._seal.apply(_PROOF))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._awaits_turn = True
        _turns.take(self, unless=lambda: self._interrupted)
        self._awaits_turn = False
        self._require_open()
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._cuda_stream):
                yield
        finally:
            if not self._interrupted:  # or `interrupt` still needs it
                _turns.give_back(self)
        self._require_open()  # an aborted call may return as if it had finished

    def awaits_its_turn(self) -> bool:
        return self._awaits_turn

    def _send(self, sealed: np.ndarray) -> None:
        self._group.send([torch.from_numpy(sealed).to(self._device)], self._peer, _TAG).wait()

    def _receive(self, size: int) -> np.ndarray:
        sealed = self._memory.take(sealed_size(size))
        staged = torch.empty(len(sealed), dtype=torch.uint8, device=self._device)
        self._group.recv([staged], self._peer, _TAG).wait()
        torch.from_numpy(sealed).copy_(staged)
        return sealed

    def _require_open(self) -> None:
        if self._interrupted:
            raise ConnectionError("the link was closed")

    def interrupt(self) -> None:
        with _turns.changed:
            if self._interrupted:
                return
            self._interrupted = True
            _turns.changed.notify_all()
        for stream in self._streams:
            stream.hang_up()
        try:
            if self._group is not None:
                _turns.take(self)
                abort = threading.Thread(target=self._group.abort, name="distcollect-abort", daemon=True)
                abort.start()
                abort.join(5)
        finally:
            _turns.give_back(self)

    def close(self) -> None:
        self.interrupt()
        self._group = None


class LearnerNcclLink(_NcclLink):
    """The learner's end, which decides the order of the transfers."""

    @classmethod
    def prepare(cls, options: dict[str, Any]) -> tuple[dict[str, Any], Callable[[], None]]:
        _require_nccl()
        if dist.is_initialized() and "nccl" in dist.get_backend_config():
            raise ValueError(
                "backend='nccl' would call NCCL while this process's own NCCL group does, which can deadlock: "
                "use backend='gloo'"
            )
        nccl_options(timeout=FOREVER)
        # Each thread has its own current device, and the learner's end of a link is set up in another thread.
        return options | {"device": torch.cuda.current_device()}, lambda: None

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        self._order_lock = threading.Lock()
        super().__init__(control, settings, torch.device("cuda", settings.spec.options["device"]))

    @contextlib.contextmanager
    def _ordered(self, *, is_down: bool, size: int) -> Iterator[None]:
        with self._order_lock:
            self._orders.write(_ORDER.pack(is_down, size))
            self._orders.read(len(_READY))  # so that a frozen node does not hold the turn
            with self._turn():
                yield

    def send(self, data: np.ndarray) -> None:
        sealed = self._seal.apply(data)
        with self._ordered(is_down=True, size=len(data)):
            self._send(sealed)

    def take(self, size: int, note: None) -> np.ndarray:
        with self._ordered(is_down=False, size=size):
            sealed = self._receive(size)
        return self._seal.open(sealed, size)


class NodeNcclLink(_NcclLink):
    """A node's end."""

    def __init__(self, control: Control, settings: LinkSettings) -> None:
        device = settings.node_device
        super().__init__(control, settings, device if device.type == "cuda" else torch.device("cuda", 0))
        self._to_send: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        self._received: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        start_thread(threading.Thread(target=self._serve, args=[control], name="distcollect-nccl", daemon=True))

    def _serve(self, control: Control) -> None:
        try:
            while True:
                self._carry_out(*_ORDER.unpack(self._orders.read(_ORDER.size)))
        except Exception as error:
            if not isinstance(error, ConnectionError):
                traceback.print_exc()
            control.hang_up()

    def _carry_out(self, is_down: bool, size: int) -> None:
        sealed = None if is_down else self._seal.apply(self._to_send.get())
        self._orders.write(_READY)
        with self._turn():
            if sealed is None:
                self._received.put(self._seal.open(self._receive(size), size))
            else:
                self._send(sealed)

    def send(self, data: np.ndarray) -> None:
        self._to_send.put(data)

    def take(self, size: int, note: None) -> np.ndarray:
        return self._received.get()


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
