"""One worker: an env, a policy and the loop, driven by the protocol's orders."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable

import cloudpickle
import numpy as np

from distcollect.envs.creator import as_array_env
from distcollect.envs.parallel import EnvProcessLost
from distcollect.hardware import require_device
from distcollect.rollout.fragment import pack
from distcollect.rollout.loop import Rollout
from distcollect.rollout.uneven import UnevenRollout
from distcollect.rollout.weights import Weighted
from distcollect.seeding import seed_globals, spawn_seeds
from distcollect.transport.messages import Call, Credit, Event, Fragment, Job, Joined, Order, Reply, Weights

#: The version stamped on frames of the random warm-up, where no policy acted.
WARM_UP = -1


class Worker:
    """Carries out each order at once, and gives `emit` the result. Errors in user code pass through."""

    def __init__(self, job: Job, emit: Callable[[Event], None], allocate: Callable[[int], np.ndarray]) -> None:
        [spec] = job.workers
        self._job, self._id, self._emit, self._allocate = job, spec.id, emit, allocate
        self._device = require_device("device", spec.device)
        entropy, *lives = job.build_seed
        seed_globals(spawn_seeds(np.random.SeedSequence(entropy, spawn_key=(0, spec.id, *lives)), 1)[0])
        factory, policy = (
            pickle.loads(part) if isinstance(part, bytes) else part for part in (spec.factory, job.policy)
        )
        self._policy: Weighted = policy
        self._policy.to(self._device)
        self._env = as_array_env(factory())
        self._env.start()
        self._rollout: Rollout | None = None
        self._version = 0
        self._reset_by_call = False
        self._previous: int | None = None
        emit(Joined(spec.id, tuple(self._env.batch_size), self._env.partial_resets))

    def send(self, order: Order) -> None:
        if isinstance(order, Weights):
            self._policy.load(order.data)
            self._version = order.version
        else:
            self._emit(self._collect(order) if isinstance(order, Credit) else self._call(order))

    def _collect(self, credit: Credit) -> Fragment:
        env, job = self._env, self._job
        if self._rollout is None:
            loop = UnevenRollout if env.dummy_steps else Rollout
            self._rollout = loop(env, self._policy.policy, job.frames // env.rows, job.options, self._device)
        if credit.seeds is not None:
            seed_globals(credit.seeds[0], self._device)
            env.set_seed(credit.seeds[1])
        if env.was_disturbed() | self._reset_by_call or credit.seeds is not None:
            self._rollout.restart()
        self._reset_by_call = False
        recording = self._rollout.collect(credit.random)
        previous, self._previous = self._previous, credit.serial
        version = WARM_UP if credit.random else self._version
        episodes = recording.returns, recording.lengths
        packed = pack(recording, job.compression, self._allocate)
        return Fragment(self._id, credit.serial, previous, recording.fresh.tobytes(), version, *episodes, *packed)

    def _call(self, call: Call) -> Reply:
        try:
            name, args, kwargs = pickle.loads(call.pickled)
            self._reset_by_call |= name in ("reset", "step", "rollout")
            return Reply(self._id, call.number, cloudpickle.dumps(self._env.call(name, *args, **kwargs)), None)
        except EnvProcessLost:
            raise
        except Exception:
            return Reply(self._id, call.number, b"", traceback.format_exc())

    def close(self) -> None:
        self._env.close()
