"""A policy server: it holds a node's copy of the policy, and calls it on the rows of whichever workers are waiting."""

from __future__ import annotations

import dataclasses
import pickle
import select
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from distcollect.data.arrays import Arrays
from distcollect.policy.actor import EnvKeys
from distcollect.policy.memory_check import MemoryCheck, act_on_a_copy
from distcollect.policy.row_check import RowCheck, refuse_batch_statistics
from distcollect.policy.some_rows import AnyRowsActor, count_rows, unbundled
from distcollect.policy.switching import Version, VersionSwitch
from distcollect.process.hardware import reserve_descriptors
from distcollect.shipping.generators import OwnGenerators
from distcollect.transport import pipe
from distcollect.transport.messages import Answer, Event, Joined, NodeSpec, Request, ServerLoad, SharedWeights
from distcollect.transport.pipe import Pipe, Waiter
from distcollect.transport.weights import open_shared
from distcollect.util.errors import is_final
from distcollect.util.seeding import seed_call, seed_globals
from distcollect.worker.policies import make_policy, naming_hooks

_REPORT_SECONDS = 0.5


@dataclass(kw_only=True, eq=False)
class _Client:
    """A worker, with its latest request."""

    pipe: Pipe
    #: None between two credits.
    version: Version | None = None
    keys: EnvKeys | None = None
    #: The `forms` of its pipe, and the actor for requests with those.
    forms: list[Any] | None = None
    actor: AnyRowsActor | None = None
    made_at: float = 0
    seed: int = 0
    bundle: Arrays = dataclasses.field(default_factory=dict)
    rows: int = 0


@dataclass(frozen=True)
class Inference:
    """The requests that share one call, oldest first."""

    clients: list[_Client]


class PolicyServer:
    """Its process calls `take` and `send` in turn. Errors in user code pass through.

    Args:
        spec: A server's.
        door: Where the workers' pipes arrive.
        emit: Gets a `Joined`, and then each `ServerLoad`.
    """

    def __init__(self, spec: NodeSpec, door: socket.socket, emit: Callable[[Event], None]) -> None:
        assert spec.serving is not None
        self._device, self._most_rows = spec.workers[0].device, spec.serving.max_inference_rows
        self._door, self._emit = door, emit
        self._tasks_take_errors = spec.storage is not None
        seed_globals(seed := spec.own_seed())
        self._policy, built = make_policy(spec, seed=seed)
        # The process does nothing else, so these hold for good.
        self._policy.__enter__()
        set_interaction_type(spec.options.exploration).__enter__()
        self._switch = VersionSwitch(self._policy, device=self._device, in_eval_mode=spec.options.in_eval_mode)
        self._memory_check = MemoryCheck(self._policy, device=self._device, setting="inference='node'")
        self._row_check = RowCheck(self._policy, device=self._device)
        self._generators = OwnGenerators(None, seed=0)
        #: Requests can share a call only if their envs have equal keys, and their rows equal shapes and dtypes.
        self._actors: list[tuple[EnvKeys, list[Any], AnyRowsActor]] = []
        #: The number of each actor's last call under the present version.
        self._steps: dict[AnyRowsActor, int] = {}
        self._clients: dict[int, _Client] = {}  # by descriptor
        self._waiting: list[_Client] = []
        self._waiter = Waiter()
        self._poller = self._waiter.poller
        self._poller.register(door, select.POLLIN)
        self._meter = _Meter(spec.workers[0].id)
        #: The requests made before this may be what ended the server before this one.
        self._started_at: float | None = time.monotonic()
        emit(Joined(worker=spec.workers[0].id, batch_size=(), partial_resets=True, built_policy=built))
        self._listen(0)

    def take(self, timeout: float) -> Inference | None:
        """What is waiting, as far as it can share a call with the oldest. There is no wait for more."""
        self._listen(0 if self._waiting else timeout)
        if not self._waiting:
            return None
        self._waiting.sort(key=lambda client: client.made_at)
        oldest, *others = self._waiting
        taken, self._waiting, rows = [oldest], [], oldest.rows
        for client in others:
            fits = self._most_rows is None or rows + client.rows <= self._most_rows
            if fits and client.version is oldest.version and client.actor is oldest.actor:
                taken.append(client)
                rows += client.rows
            else:
                self._waiting.append(client)
        return Inference(taken)

    def send(self, inference: Inference) -> None:
        """Call the policy, and answer each request."""
        began, clients = time.perf_counter(), inference.clients
        oldest = clients[0]
        assert oldest.actor is not None and oldest.version is not None
        if oldest.version is not self._switch.version:
            self._use(oldest.version)
        if len(clients) == 1:  # the policy may keep its inputs, so it never gets the worker's memory
            bundle = {key: values.copy() for key, values in oldest.bundle.items()}
        else:
            bundle = {key: np.concatenate([each.bundle[key] for each in clients]) for key in oldest.bundle}
        try:
            outputs = self._checked_call(oldest.actor, bundle, oldest.seed)
            answer, start = Answer(oldest.actor.reads), 0
        except BaseException as error:
            if not self._tasks_take_errors or is_final(error) or not isinstance(error, Exception):
                with naming_hooks(self._policy):
                    raise
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # it raises if the error has left CUDA unusable
            if len(clients) > 1:  # to find out whose rows it was
                for client in clients:
                    self.send(Inference([client]))
                return
            outputs, answer, start = {}, Answer((), traceback.format_exc()), 0
        for client in clients:
            own, start = slice(start, start + client.rows), start + client.rows
            try:
                client.pipe.send(answer, {key: each[own] for key, each in outputs.items()})
            except ConnectionError:
                self._drop(client)
        self._meter.count(rows=start, began=began)
        self._report(is_urgent=False)

    def close(self) -> None:
        for client in list(self._clients.values()):
            self._drop(client)

    def _use(self, version: Version) -> None:
        self._switch.use(version, others={each.version for each in self._clients.values() if each.version})
        refuse_batch_statistics(self._policy)
        self._steps.clear()

    def _checked_call(self, actor: AnyRowsActor, bundle: Arrays, seed: int) -> Arrays:
        must_watch, must_check_rows = self._memory_check.is_due(), self._row_check.is_due(count_rows(bundle))
        if not (must_watch or must_check_rows):
            self._prepare(seed)
            self._steps[actor] = step = self._steps.get(actor, -1) + 1
            return actor.act(*unbundled(bundle, step=step))

        def call(bundle: Arrays = bundle, seed: int = seed) -> Arrays:
            self._generators = OwnGenerators(self._policy.everything(), seed=0)  # it may have made more
            self._prepare(seed)
            return act_on_a_copy(actor, bundle)

        outputs = self._memory_check.watch(call) if must_watch else call()
        if must_check_rows:
            self._row_check.check(call, bundle)
        return outputs

    def _prepare(self, seed: int) -> None:
        seed_call(seed, self._device)
        self._generators.seed_for_good(seed)
        if torch.is_grad_enabled():
            torch.set_grad_enabled(False)

    # The workers.

    def _listen(self, timeout: float) -> None:
        """Take in all that has come."""
        must_look_again, has_signal = True, False
        while must_look_again:
            must_look_again = False
            for descriptor, _ in self._waiter.wait(timeout) if timeout else self._poller.poll(0):
                if (client := self._clients.get(descriptor)) is None:
                    self._accept()
                    must_look_again = True
                elif not self._hear(client):
                    must_look_again = has_signal = True
            timeout = 0
        if not self._waiting or has_signal:
            self._report(is_urgent=not any(each.version for each in self._clients.values()))

    def _accept(self) -> None:
        reserve_descriptors(needed=pipe.DESCRIPTORS, wanted=256, purpose="a policy server's workers")
        client = _Client(pipe=Pipe.accept(self._door))
        self._clients[client.pipe.socket.fileno()] = client
        self._poller.register(client.pipe.socket, select.POLLIN)

    def _hear(self, client: _Client) -> bool:
        """Returns whether its message was a request."""
        try:
            message = client.pipe.receive()
        except ConnectionError:
            self._drop(client)
            return False
        if message is None:
            client.version = None
            return False
        request, client.bundle = Request(*message[0]), message[1]
        client.made_at, client.seed, client.rows = request.made_at, request.seed, count_rows(client.bundle)
        if request.weights is not None:
            client.version = self._version(request.version, request.weights)
        if request.keys is not None or client.pipe.forms is not client.forms:
            client.keys, client.forms = request.keys or client.keys, client.pipe.forms
            assert client.keys is not None
            client.actor = self._actor(client.keys, client.forms)
        self._waiting.append(client)
        return True

    def _drop(self, client: _Client) -> None:
        del self._clients[client.pipe.socket.fileno()]
        self._poller.unregister(client.pipe.socket)
        client.pipe.socket.close()
        if client in self._waiting:
            self._waiting.remove(client)

    def _version(self, number: int, pickled: bytes) -> Version:
        for known in (self._switch.version, *(each.version for each in self._clients.values())):
            if known is not None and known.number == number:
                return known
        weights: SharedWeights = pickle.loads(pickled)
        return Version(number=number, stored=open_shared(weights), lent=open_shared(weights), late=weights.late)

    def _actor(self, keys: EnvKeys, forms: list[Any]) -> AnyRowsActor:
        keys, forms = dataclasses.replace(keys, batch_size=()), [(key, shape[1:], dtype) for key, shape, dtype in forms]
        for its_keys, its_forms, actor in self._actors:
            if its_forms == forms and its_keys == keys:
                return actor
        policy, pushed = self._policy.policy, self._policy.networks
        assert policy is not None
        actor = AnyRowsActor(policy, keys=keys, device=self._device, pushed=pushed, most_rows=self._most_rows)
        self._actors.append((keys, forms, actor))
        return actor

    def _report(self, *, is_urgent: bool) -> None:
        """The first report says that this server is of use, and so waits until the requests from before it are done."""
        if (started_at := self._started_at) is not None:
            if not any(client.made_at < started_at for client in self._waiting):
                self._started_at = None
                self._emit(self._meter.read())
        elif self._meter.calls and (is_urgent or self._meter.age() >= _REPORT_SECONDS):
            self._emit(self._meter.read())


class _Meter:
    """Counts the calls between two reports. Time counts from the first call."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self.calls, self._rows, self._busy_seconds = 0, 0, 0.0
        self._since: float | None = None
        self._until = 0.0

    def count(self, *, rows: int, began: float) -> None:
        self._since, self._until = self._since or began, time.perf_counter()
        self.calls, self._rows = self.calls + 1, self._rows + rows
        self._busy_seconds += self._until - began

    def age(self) -> float:
        return time.perf_counter() - (self._since or 0)

    def read(self) -> ServerLoad:
        seconds = self._until - (self._since or self._until)
        load = ServerLoad(
            worker=self._worker, calls=self.calls, rows=self._rows, busy_seconds=self._busy_seconds, seconds=seconds
        )
        self.calls, self._rows, self._busy_seconds, self._since = 0, 0, 0.0, self._since and self._until
        return load
