"""Turns the protocol's commands into calls of one worker, and its results into events."""

from __future__ import annotations

import traceback
from collections.abc import Callable

import numpy as np

from distcollect.loop.errors import EnvProcessLost
from distcollect.transport.messages import (
    Call,
    Collect,
    Command,
    Event,
    Joined,
    NodeSpec,
    Reply,
    SharedWeights,
    Weights,
)
from distcollect.transport.weights import open_shared
from distcollect.worker.worker import Worker


class WorkerEndpoint:
    """Carries out each command at once, and gives `emit` the result. Errors in user code pass through."""

    def __init__(self, node: NodeSpec, emit: Callable[[Event], None], allocate: Callable[[int], np.ndarray]) -> None:
        [spec] = node.workers
        self._id, self._emit = spec.id, emit
        self._worker = Worker(
            id=spec.id,
            factory=spec.factory,
            policy=node.policy,
            device=spec.device,
            build_seed=node.build_seed,
            frames=node.frames,
            options=node.options,
            compression=node.compression,
            allocate=allocate,
        )
        emit(
            Joined(
                worker=spec.id,
                batch_size=self._worker.batch_size,
                partial_resets=self._worker.partial_resets,
                built_policy=self._worker.built_policy,
            )
        )

    def send(self, command: Command) -> None:
        if isinstance(command, Weights):
            self._worker.load_weights(version=command.version, tensors=command.tensors)
        elif isinstance(command, SharedWeights):
            self._worker.load_weights(version=command.version, tensors=open_shared(command))
        elif isinstance(command, Collect):
            fragment = self._worker.collect(
                serial=command.serial, random=command.random, seeds=command.seeds, group=command.group
            )
            self._emit(fragment)
        else:
            self._emit(self._call(command))

    def _call(self, call: Call) -> Reply:
        try:
            return Reply(worker=self._id, number=call.number, pickled=self._worker.call(call.pickled))
        except EnvProcessLost:
            raise
        except Exception:
            return Reply(worker=self._id, number=call.number, traceback=traceback.format_exc())

    def close(self) -> None:
        self._worker.close()
