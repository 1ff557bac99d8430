"""A batch of envs in processes of their own."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import multiprocessing
import os
import pickle
import traceback
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from select import POLLIN, poll
from typing import Any

import cloudpickle
import numpy as np

from distcollect import forkserver, memory
from distcollect.arrays import OBJECT, Arrays, Key
from distcollect.envs.actions import select
from distcollect.envs.creator import as_array_env
from distcollect.envs.serial import Description, EnvBatch
from distcollect.envs.shipping import Context, ship
from distcollect.envs.tape import Fields, Tape
from distcollect.errors import WorkerError
from distcollect.hardware import share_cpus
from distcollect.seeding import seed_globals, spawn_seeds
from distcollect.specs import leaf_specs
from distcollect.waiting import next_notice

log = logging.getLogger("distcollect")


class EnvProcessLost(WorkerError):
    """One of a `ParallelEnv`'s processes died, rather than raised."""


class ParallelEnv(EnvBatch):
    """`num_workers` envs stepped at the same time, each in its own process.

    With `use_buffers`, tensor observations come back through shared memory; all else is pickled.
    """

    @functools.cached_property
    def _children(self) -> _Children:
        children = _Children(self.num_workers)
        try:
            context = Context.capture()
            # From numpy's generator, so that what the factories draw is seeded if this process is.
            seeds = spawn_seeds(int(np.random.randint(2**31)), self.num_workers)
            builds = [(context, ship("create_env_fn", create), self.num_workers) for create in self._creators]
            self._adopt(list(children.ask("build", {i: (*builds[i], seed) for i, seed in enumerate(seeds)}).values()))
            self._share_memory(children)
        except BaseException:
            children.close()
            raise
        return children

    def _share_memory(self, children: _Children) -> None:
        self._shared: Arrays = {}
        fields = {key: form for key, form in self.fields.items() if form[1] != OBJECT}
        if self.use_buffers and fields:
            segment = memory.Segment(_layout(fields, self.rows)[1])
            self._shared = _views(segment.array, fields, self.rows)
            each = self.rows // self.num_workers
            children.ask("share", {i: (segment.path, fields, self.rows, i * each) for i in range(self.num_workers)})

    def _describe(self) -> None:
        self._children  # noqa: B018 - starting them describes the batch
        if not self.started:  # reading a spec leaves no process behind
            self.close()

    def _ask(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        self.start()
        return self._children.ask(method, args)

    def _set_seed(self, seed: int) -> None:
        self._ask("seed", {i: (own,) for i, own in enumerate(spawn_seeds(seed, self.num_workers))})

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        each = self.rows // self.num_workers
        shares = self._share(rows, first)
        asked = {i: ([(row - first) % each for row in share],) for i, share in shares.items()}
        for i, pickled in self._ask("reset", asked).items():
            _put(tape, np.array(shares[i]), t, pickled)
        for key, column in self._shared.items():
            tape.obs[key][rows, t] = column[np.subtract(rows, first), 1]

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        each = self.rows // self.num_workers
        shares = [slice(first + i * each, first + (i + 1) * each) for i in range(self.num_workers)]
        state = leaf_specs(self.state_spec)
        asked = {
            i: (select(actions, rows), {key: tape.obs[key][rows, t] for key in state}) for i, rows in enumerate(shares)
        }
        ended = []
        for i, (pickled, ending) in self._ask("step", asked).items():
            _put(tape, shares[i], t + 1, pickled)
            ended += tape.put_outcome(shares[i], t, *ending)
        for key, column in self._shared.items():
            tape.obs[key][first : first + self.rows, t + 1] = column[:, 1]
        return ended

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = self._ask("call", dict.fromkeys(range(self.num_workers), (name, args, kwargs)))
        return [result for some in results.values() for result in some]

    def close(self) -> None:
        if children := vars(self).pop("_children", None):
            children.close()
        self._shared = {}
        self.started = False


def _put(tape: Tape, rows: Any, t: int, entries: Arrays) -> None:
    for key, values in entries.items():
        tape.declare(key, values.shape[1:], values.dtype)
        tape.put_rows(key, rows, t, values)


def _layout(fields: Fields, rows: int) -> tuple[dict[Key, slice], int]:
    places, size = {}, 0
    for key, (shape, dtype) in fields.items():
        places[key] = slice(size, size + rows * 2 * math.prod(shape) * dtype.itemsize)
        size = memory.aligned(places[key].stop)
    return places, max(size, 1)


def _views(buffer: np.ndarray, fields: Fields, rows: int) -> Arrays:
    """The observation columns of a tape of one step."""
    places = _layout(fields, rows)[0]
    return {key: buffer[places[key]].view(dtype).reshape(rows, 2, *shape) for key, (shape, dtype) in fields.items()}


class _Children:
    def __init__(self, count: int) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[forkserver.Process] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._pipes, self._processes)
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self._processes.append(forkserver.Process(f"{__name__}:_serve", fd=theirs.fileno()))
            self._pipes.append(ours)

    def ask(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        if not self.close.alive:
            raise WorkerError("this ParallelEnv was interrupted or lost a process: close() it to start again")
        requests = {i: cloudpickle.dumps((method, own)) for i, own in args.items()}
        replies = {}
        try:
            for i, request in requests.items():
                self._pipes[i].send_bytes(request)
            for i in requests:
                replies[i] = self._reply(i, method)
        except (EOFError, ConnectionError):
            ending = self._processes[i].wait(2)
            self.close()
            raise EnvProcessLost(f"the process of env {i} in a ParallelEnv ended: {ending}") from None
        except BaseException:  # a reply left unread would be taken for the next one
            self.close()
            raise
        for i, (_, error) in replies.items():
            if error:
                raise WorkerError(f"env {i} of a ParallelEnv raised:\n{error}")
        return {i: result for i, (result, _) in replies.items()}

    def _reply(self, i: int, method: str) -> Any:
        poller = poll()  # much quicker than the pipe's own
        poller.register(self._pipes[i], POLLIN)
        waited = 0.0
        while not poller.poll(1000 * next_notice(waited)):
            waited += next_notice(waited)
            log.warning("waited %.0f s for env %d of a ParallelEnv to finish its %s", waited, i, method)
        return self._pipes[i].recv()


def _stop(owner: int, pipes: list[Connection], processes: list[forkserver.Process]) -> None:
    if os.getpid() == owner:
        for pipe in pipes:
            pipe.close()
        forkserver.stop_all(processes)


class _Child:
    def build(self, context: Context, creator: bytes, siblings: int, seed: int) -> Description:
        share_cpus(siblings)
        context.apply()
        seed_globals(seed)
        self.env = as_array_env(pickle.loads(creator)())
        self.env.start()
        self.tape = Tape(self.env.fields, self.env.rows, 1)
        self.shared: Arrays = {}
        return Description.of(self.env)

    def share(self, path: str, fields: Fields, rows: int, first: int) -> None:
        views = _views(memory.attach(path), fields, rows)
        self.shared = {key: view[first : first + self.env.rows] for key, view in views.items()}
        self.tape.obs.update(self.shared)

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        self.env.set_seed(seed)

    def reset(self, rows: list[int]) -> Arrays:
        self.env.reset_into(self.tape, 1, rows, 0)
        return self._unshared(rows)

    def step(self, actions: Any, state: Arrays) -> tuple[Arrays, list[np.ndarray]]:
        tape = self.tape
        tape.rewind()
        _put(tape, slice(0, tape.rows), 0, state)
        self.env.step_into(tape, 0, actions, 0)
        return self._unshared(slice(None)), [column[:, 0] for column in (tape.reward, tape.terminated, tape.truncated)]

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self.env.call(name, *args, **kwargs)

    def _unshared(self, rows: Any) -> Arrays:
        return {key: column[rows, 1] for key, column in self.tape.obs.items() if key not in self.shared}


def _serve(fd: int) -> None:
    child = _Child()
    with Connection(fd) as pipe, contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv_bytes()
            try:
                method, args = pickle.loads(request)
                reply = cloudpickle.dumps((getattr(child, method)(*args), None))
            except Exception:
                reply = pickle.dumps((None, traceback.format_exc()))
            pipe.send_bytes(reply)
    if hasattr(child, "env"):
        child.env.close()
