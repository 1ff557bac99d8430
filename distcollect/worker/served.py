"""A worker's side of a policy that its node's server holds."""

from __future__ import annotations

import contextlib
import pickle
import random
import socket
import time
from collections.abc import Iterator

import numpy as np

from distcollect.data.arrays import Arrays
from distcollect.loop.env import SteppedEnv
from distcollect.loop.recorder import keys_of
from distcollect.policy.actor import Actor, EnvKeys, Rows
from distcollect.policy.some_rows import acting_rows, bundled, pick
from distcollect.transport.messages import Answer, Request, SharedWeights, Weights
from distcollect.transport.pipe import Pipe
from distcollect.util.errors import WorkerError
from distcollect.util.seeding import CALL_SEED_BITS
from distcollect.worker.policies import Generators, WorkersPolicy


class ServedPolicy(WorkersPolicy):
    """Each request holds all that a new server needs, so one that gets no answer is simply sent again."""

    def __init__(self, door: socket.socket) -> None:
        self._door = door
        self._pipe: Pipe | None = None
        self._version, self._pickled_weights = 0, b""
        #: What the server at the other end of the pipe has been told.
        self._has_weights = False
        self._its_keys: EnvKeys | None = None
        self.seeds = random.Random()

    def load(self, weights: Weights | SharedWeights) -> None:
        self._version, self._pickled_weights = weights.version, pickle.dumps(weights)

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        yield
        if self._has_weights and self._pipe is not None:  # the server may let go of them now
            self._has_weights = False
            with contextlib.suppress(ConnectionError):
                self._pipe.signal()

    def actor(self, env: SteppedEnv) -> Actor:
        return ServedActor(self, keys=keys_of(env))

    def generators(self, seed: int) -> Generators:
        return _CallSeeds(self, seed)

    def leaving_no_trace(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # the server refuses a policy that would act on one

    def ask_server(self, keys: EnvKeys, bundle: Arrays) -> tuple[Answer, Arrays]:
        """`node/call_watch.py` knows this function by its name, and leaves the timing of the call to the server."""
        made_at, seed = time.monotonic(), self.seeds.getrandbits(CALL_SEED_BITS)
        while True:
            if self._pipe is None:
                self._pipe, self._has_weights, self._its_keys = Pipe.through(self._door), False, None
            request = Request(
                made_at,
                seed,
                self._version,
                None if self._has_weights else self._pickled_weights,
                None if keys is self._its_keys else keys,
            )
            self._has_weights, self._its_keys = True, keys
            try:
                self._pipe.send(request, bundle)
                self._pipe.wait()
                answer = self._pipe.receive()
            except ConnectionError:
                self._pipe.socket.close()
                self._pipe = None
            else:
                assert answer is not None
                return Answer(*answer[0]), answer[1]


class _CallSeeds:
    """Within this context each request takes its seed from one stream."""

    def __init__(self, policy: ServedPolicy, seed: int) -> None:
        self._policy, self._set_aside = policy, random.Random(seed)

    def reseed(self, seed: int) -> None:
        self._set_aside.seed(seed)

    def _swap(self, *_: object) -> None:
        self._policy.seeds, self._set_aside = self._set_aside, self._policy.seeds

    __enter__ = __exit__ = _swap


class ServedActor(Actor):
    """Sends the rows that act. An idle row gets the outputs of the first of them, which are valid for any env."""

    def __init__(self, policy: ServedPolicy, *, keys: EnvKeys) -> None:
        self._policy, self._keys = policy, keys

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        bundle, places = bundled(inputs, rows), None
        if len(rows.idle):
            acts = acting_rows(self._keys, rows)
            acts[0] |= not acts.any()
            bundle, places = pick(bundle, acts), np.where(acts, acts.cumsum() - 1, 0)
        answer, outputs = self._policy.ask_server(self._keys, bundle)
        if answer.traceback is not None:
            raise WorkerError(
                f"the policy raised {answer.traceback.splitlines()[-1]}", remote_traceback=answer.traceback
            )
        self.reads = answer.reads
        return outputs if places is None else pick(outputs, places)
