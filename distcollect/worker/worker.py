"""One worker: an env, a policy and the loop that steps them."""

from __future__ import annotations

import pickle
import socket
import time
import traceback
from collections.abc import Callable

import numpy as np

from distcollect.data.exclusion import Exclusion
from distcollect.data.fragment import WARM_UP, Fragment, pack
from distcollect.data.infos import pickled_infos
from distcollect.data.running_statistics import LOAD_STATISTICS, are_equal, shared_out
from distcollect.data.schema import Schema
from distcollect.envs.creator import as_array_env
from distcollect.loop.errors import FAILURES, EnvProcessLost, env_raised, raised_by_env
from distcollect.process.devices import dump_result
from distcollect.process.hardware import require_device
from distcollect.shipping.pickling import load_stored
from distcollect.transport.messages import Call, Collect, Command, Event, Joined, NodeSpec, Reply
from distcollect.util.seeding import seed_globals
from distcollect.worker.nans import describe_nan
from distcollect.worker.policies import OwnPolicy
from distcollect.worker.served import ServedPolicy
from distcollect.worker.work import FrameWork, GroupWork


class Worker:
    """Builds an env, and carries out each command on it at once. Errors in user code pass through.

    Args:
        spec: That of a node with just this worker.
        emit: Gets the result of each command, after a `Joined`.
        allocate: Gives a buffer of so many bytes for a fragment's data.
        door: Leads to the policy server, if there is one.
    """

    def __init__(
        self,
        spec: NodeSpec,
        emit: Callable[[Event], None],
        allocate: Callable[[int], np.ndarray],
        *,
        door: socket.socket | None = None,
    ) -> None:
        [own] = spec.workers
        self._id, self._spec, self._emit, self._allocate = own.id, spec, emit, allocate
        require_device("device", own.device)
        seed_globals(own_seed := spec.own_seed())
        make_env = pickle.loads(own.factory) if isinstance(own.factory, bytes) else own.factory
        self._policy = OwnPolicy(spec, seed=own_seed) if door is None else ServedPolicy(door)
        env = self._env = as_array_env(make_env())
        env.start()
        self._statistics_as_built = env.running_statistics()
        self._has_found_nan = False
        self._exclusion = Exclusion(spec.options.exclude_keys)
        self._work = (GroupWork if spec.frames is None else FrameWork)(env, self._policy, spec)
        self._previous_serial: int | None = None
        self._previous_schema: Schema | None = None
        size = tuple(env.batch_size)
        emit(Joined(worker=own.id, batch_size=size, partial_resets=env.partial_resets, built_policy=self._policy.built))

    def send(self, command: Command) -> None:
        if isinstance(command, Collect):
            self._emit(self._collect(command))
        elif isinstance(command, Call):
            self._emit(self._reply(command))
        else:
            self._policy.load(command)
            self._work.version = command.version

    def _collect(self, credit: Collect) -> Fragment:
        """Raises `EnvRaised` if the env's own `step` or `reset` raised."""
        began = time.perf_counter()
        try:
            with self._policy.acting():
                recording = self._work.record(credit)
        except FAILURES as error:
            if raised_by_env(error):
                raise env_raised(error) from error
            raise
        stepper, recorded = self._work.stepper, time.perf_counter()
        assert stepper is not None
        policy_seconds, stepper.recorder.seconds = stepper.recorder.seconds, 0.0
        nan_warning = None if self._has_found_nan else describe_nan(recording, worker=self._id, group=credit.group)
        self._has_found_nan |= nan_warning is not None
        recording = self._exclusion.apply(recording, task_keys=stepper.recorder.task_inputs.keys())
        layout, data = pack(recording, self._spec.compression, self._allocate)
        has_same_schema = recording.schema is self._previous_schema or recording.schema == self._previous_schema
        fragment = Fragment(
            worker=self._id,
            serial=credit.serial,
            previous=self._previous_serial,
            starts_trajectory=(recording.steps_before == 0).tobytes(),
            version=WARM_UP if credit.random else self._work.version,
            cuts=recording.cuts,
            last_infos=pickled_infos([recording.last_infos]),
            final_infos=pickled_infos(recording.final_infos),
            busy_seconds=(recorded - began - policy_seconds, policy_seconds, time.perf_counter() - recorded),
            schema=None if has_same_schema else recording.schema,
            layout=layout,
            data=data,
            played=recording.played,
            env_statistics=self._learned_statistics(),
            nan_warning=nan_warning,
        )
        self._previous_serial, self._previous_schema = credit.serial, recording.schema
        return fragment

    def _learned_statistics(self) -> bytes | None:
        """What the env's wrappers have learnt since the factory made them. None if they are absent or frozen."""
        as_built = self._statistics_as_built
        if not as_built or are_equal(present := self._env.running_statistics(), as_built):
            return None
        if self._spec.options.is_evaluation:
            raise ValueError(
                f"the env has a normalising wrapper that is still learning (it keeps {' and '.join(present)}), so the "
                "policy would be scored with other statistics than it was trained with. Use distcollect's RunningNorm "
                "in the policy instead, or give the wrapper its statistics and freeze it in the factory, as with "
                "update_running_mean = False"
            )
        return pickle.dumps(present)

    def _reply(self, call: Call) -> Reply:
        try:
            return Reply(worker=self._id, number=call.number, pickled=self.call(call.pickled))
        except EnvProcessLost:
            raise
        except Exception:
            return Reply(worker=self._id, number=call.number, traceback=traceback.format_exc())

    def call(self, pickled: bytes) -> bytes:
        """Call a method of each env, given as a pickled `(name, args, kwargs)`, and pickle the list of results."""
        name, args, kwargs = load_stored(pickled)
        if name == LOAD_STATISTICS:
            [own] = shared_out(pickle.loads(args[0]), like=[self._statistics_as_built])
            self._env.load_running_statistics(own)
            return dump_result([])
        self._work.was_disturbed |= name in ("reset", "step", "rollout")
        return dump_result(self._env.call(name, *args, **kwargs))

    def close(self) -> None:
        self._env.close()
