"""One worker: an env, a policy and the loop that steps them."""

from __future__ import annotations

import socket
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from distcollect.data.exclusion import Exclusion
from distcollect.data.fragment import WARM_UP, Fragment, pack
from distcollect.data.infos import pickled_infos
from distcollect.data.recording import Recording
from distcollect.data.schema import Schema
from distcollect.loop.errors import FAILURES, EnvProcessLost, env_raised, raised_by_env
from distcollect.process import worker_info
from distcollect.process.devices import dump_result
from distcollect.process.hardware import require_device
from distcollect.transport.messages import Call, CloseFiles, Collect, Command, Event, Joined, NodeSpec, Reply, Stored
from distcollect.util.seeding import seed_globals
from distcollect.worker.nans import describe_nan
from distcollect.worker.own_env import OwnEnv
from distcollect.worker.policies import OwnPolicy
from distcollect.worker.served import ServedPolicy
from distcollect.worker.work import FrameWork, GroupWork, Work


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
        self._own = OwnEnv(spec)
        with worker_info.given(self._own.info):
            make_env = self._own.load_factory()
            self._policy = OwnPolicy(spec, seed=own_seed) if door is None else ServedPolicy(door)
            self._own.start(make_env)
        self._work = self._new_work()
        self._storing = None
        if spec.storage is not None:
            from distcollect.worker.storing import Storing  # it imports pyarrow

            self._storing = Storing(spec, emit)
        self._version, self._has_found_nan = 0, False
        self._exclusion = Exclusion(spec.options.exclude_keys)
        self._previous_serial: int | None = None
        self._previous_schema: Schema | None = None
        env = self._own.env
        joined = Joined(
            worker=own.id,
            batch_size=() if env is None else tuple(env.batch_size),
            partial_resets=env is None or env.partial_resets,
            built_policy=self._policy.built,
            env_indices=self._own.indices_read(),
        )
        emit(joined)

    def _new_work(self) -> Work | None:
        kind = GroupWork if self._spec.frames is None else FrameWork
        return None if self._own.env is None else kind(self._own.env, self._policy, self._spec)

    def send(self, command: Command) -> None:
        with worker_info.given(self._own.info):
            if isinstance(command, Collect):
                self._collect(command)
            elif isinstance(command, Call):
                self._emit(self._reply(command))
            elif isinstance(command, CloseFiles):
                self.close_files()
            else:
                self._policy.load(command)
                self._version = command.version

    def _collect(self, credit: Collect) -> None:
        began, group = time.perf_counter(), credit.group
        if group is not None and not self._own.fits(group.env_kwargs):
            self._work = None  # an env may give up its memory only when it is destroyed
            self._own.rebuild_env(group.env_kwargs)
            self._work = self._new_work()
        assert self._work is not None
        recording = self._record(self._work, credit)
        stepper, recorded = self._work.stepper, time.perf_counter()
        assert stepper is not None
        policy_seconds, stepper.recorder.seconds = stepper.recorder.seconds, 0.0
        self._own.require_one_schema(recording.schema)
        env_statistics = self._own.learned_statistics()
        nan_warning = None if self._has_found_nan else describe_nan(recording, worker=self._id, group=group)
        self._has_found_nan |= nan_warning is not None
        self._exclusion.warn_of_unknown_keys(recording.schema, task_keys=stepper.recorder.task_inputs.keys())

        def answer(kind: Callable[..., Any], **fields: Any) -> Any:
            busy = recorded - began - policy_seconds, policy_seconds, time.perf_counter() - recorded
            return kind(worker=self._id, serial=credit.serial, busy_seconds=busy, nan_warning=nan_warning, **fields)

        if self._storing is None:
            self._emit(answer(Fragment, env_statistics=env_statistics, **self._packed(recording, credit)))
        else:
            assert group is not None
            self._storing.store(
                recording, group=group, env=self._work.env, answer=lambda **more: answer(Stored, **more)
            )

    def _record(self, work: Work, credit: Collect) -> Recording:
        """Raises `EnvRaised` if the env's own `step` or `reset` raised."""
        work.version, work.was_disturbed, self._own.was_disturbed = self._version, self._own.was_disturbed, False
        try:
            with self._policy.acting():
                return work.record(credit)
        except FAILURES as error:
            if raised_by_env(error):
                raise env_raised(error) from error
            raise

    def _packed(self, recording: Recording, credit: Collect) -> dict[str, Any]:
        """The fields of a fragment that carry the recording."""
        recording = self._exclusion.apply(recording)
        layout, data = pack(recording, self._spec.compression, self._allocate)
        has_same_schema = recording.schema is self._previous_schema or recording.schema == self._previous_schema
        previous, self._previous_serial, self._previous_schema = self._previous_serial, credit.serial, recording.schema
        return {
            "previous": previous,
            "starts_trajectory": (recording.steps_before == 0).tobytes(),
            "version": WARM_UP if credit.random else self._version,
            "cuts": recording.cuts,
            "last_infos": pickled_infos([recording.last_infos]),
            "final_infos": pickled_infos(recording.final_infos),
            "schema": None if has_same_schema else recording.schema,
            "layout": layout,
            "data": data,
            "played": recording.played,
        }

    def _reply(self, call: Call) -> Reply:
        try:
            return Reply(worker=self._id, number=call.number, pickled=dump_result(self._own.answer(call)))
        except EnvProcessLost:
            raise
        except Exception:
            return Reply(worker=self._id, number=call.number, traceback=traceback.format_exc())

    def close_files(self, *, tell: bool = True) -> None:
        if self._storing is not None:
            self._storing.files.close(tell=tell)

    def close(self) -> None:
        try:
            self.close_files(tell=False)  # a learner that is ending looks for them itself
        finally:
            with worker_info.given(self._own.info):
                self._own.close()
