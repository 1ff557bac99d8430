"""One worker: an env, a policy and the loop that steps them."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType

from distcollect.data.exclusion import Exclusion
from distcollect.data.fragment import WARM_UP, Fragment, pack
from distcollect.data.group import Group
from distcollect.data.running_statistics import LOAD_STATISTICS
from distcollect.data.schema import Schema
from distcollect.data.weights import Snapshot
from distcollect.envs.creator import as_array_env
from distcollect.loop.errors import FAILURES, env_raised, raised_by_env
from distcollect.loop.options import RolloutOptions
from distcollect.policy.acting import ActingPolicy, PolicyFactory
from distcollect.policy.hooks import hook_that_raised
from distcollect.policy.supply import BuiltPolicy
from distcollect.process.devices import dump_result
from distcollect.process.hardware import require_device
from distcollect.shipping.stored_pickles import load_stored
from distcollect.util.errors import headline
from distcollect.util.seeding import BUILD_STREAM, seed_globals, spawn_seeds
from distcollect.worker.env_statistics import WrapperStatistics
from distcollect.worker.nans import describe_nan
from distcollect.worker.work import FrameWork, GroupWork, Work


class Worker:
    """Builds an env, and collects one fragment at a time from it. Errors in user code pass through.

    Args:
        id: The worker's number in the run.
        factory: A function that makes the env, or its pickle.
        policy: The policy or its factory, or a pickle of either.
        device: Where the policy runs.
        build_seed: Seeds whatever the factory draws: the run's entropy, then one incarnation for each supervisor.
        frames: How many frames each fragment holds, or None if each holds a group of whole episodes.
        options: The options of the stepping loop.
        compression: "auto", "zstd" or None.
        allocate: Gives a buffer of so many bytes for a fragment's data.
    """

    def __init__(
        self,
        *,
        id: int,
        factory: Callable[[], Any] | bytes,
        policy: ActingPolicy | PolicyFactory | bytes,
        device: torch.device,
        build_seed: Sequence[int],
        frames: int | None,
        options: RolloutOptions,
        compression: str | None,
        allocate: Callable[[int], np.ndarray],
    ) -> None:
        self._id, self._options = id, options
        self._compression, self._allocate = compression, allocate
        require_device("device", device)
        entropy, *incarnations = build_seed
        [own_seed] = spawn_seeds(entropy, 1, key=(BUILD_STREAM, id, *incarnations))
        seed_globals(own_seed)
        make_env = pickle.loads(factory) if isinstance(factory, bytes) else factory
        source: ActingPolicy | PolicyFactory = pickle.loads(policy) if isinstance(policy, bytes) else policy
        #: What the learner has to know about the policy, if a factory made it.
        self.built_policy: BuiltPolicy | None = None
        if isinstance(source, PolicyFactory):
            source, self.built_policy = source.build()
            seed_globals(own_seed)
        self._policy = source
        with self._policy:
            self._policy.to(device)
        self._env = as_array_env(make_env())
        self._env.start()
        self.batch_size = tuple(self._env.batch_size)
        #: Whether one env of the batch can be reset while the others go on.
        self.partial_resets = self._env.partial_resets
        self._statistics = WrapperStatistics(self._env, is_evaluation=options.is_evaluation)
        self._has_found_nan = False
        self._exclusion = Exclusion(options.exclude_keys)
        self._work: Work
        if frames is None:
            self._work = GroupWork(self._env, source, device=device, options=options)
        else:
            compresses = compression is not None
            self._work = FrameWork(
                self._env, source, device=device, options=options, frames=frames, compresses=compresses
            )
        self._version = 0
        self._previous_serial: int | None = None
        self._previous_schema: Schema | None = None

    def load_weights(self, *, version: int, tensors: Snapshot) -> None:
        with self._policy:
            self._policy.load(tensors)
            if self._options.is_evaluation and self._options.exploration is InteractionType.DETERMINISTIC:
                self._policy.evaluate()
        self._version = version

    def collect(
        self, *, serial: int, random: bool, seeds: Sequence[int] | None, group: Group | None = None
    ) -> Fragment:
        """The next fragment, or `group`'s, with random actions if `random`. `seeds` are the policy's and the env's.

        Raises `EnvRaised` if the env's own `step` or `reset` raised.
        """
        began = time.perf_counter()
        try:
            with self._policy:
                recording = self._work.record(random=random, seeds=seeds, group=group)
        except FAILURES as error:
            if raised_by_env(error):
                raise env_raised(error) from error
            if hook := hook_that_raised(error, self._policy.networks):
                raise RuntimeError(f"{hook} raised {headline(error)}") from error
            raise
        stepper, recorded = self._work.stepper, time.perf_counter()
        assert stepper is not None
        policy_seconds, stepper.policy_seconds = stepper.policy_seconds, 0.0
        nan_warning = None if self._has_found_nan else describe_nan(recording, worker=self._id, group=group)
        self._has_found_nan |= nan_warning is not None
        recording = self._exclusion.apply(recording, task_keys=stepper.recorder.task_inputs.keys())
        layout, data = pack(recording, self._compression, self._allocate)
        has_same_schema = recording.schema is self._previous_schema or recording.schema == self._previous_schema
        fragment = Fragment(
            worker=self._id,
            serial=serial,
            previous=self._previous_serial,
            starts_trajectory=recording.starts_trajectory.tobytes(),
            version=WARM_UP if random else self._version,
            cuts=recording.cuts,
            last_infos=pickle.dumps(recording.last_infos) if any(recording.last_infos) else b"",
            final_infos=pickle.dumps(recording.final_infos) if any(recording.final_infos) else b"",
            busy_seconds=(recorded - began - policy_seconds, policy_seconds, time.perf_counter() - recorded),
            schema=None if has_same_schema else recording.schema,
            layout=layout,
            data=data,
            played=recording.played,
            env_statistics=self._statistics.pickled(),
            nan_warning=nan_warning,
        )
        self._previous_serial, self._previous_schema = serial, recording.schema
        return fragment

    def call(self, pickled: bytes) -> bytes:
        """Call a method of each env, given as a pickled `(name, args, kwargs)`, and pickle the list of results."""
        name, args, kwargs = load_stored(pickled)
        if name == LOAD_STATISTICS:
            self._statistics.load(*args)
            return dump_result([])
        self._work.was_disturbed |= name in ("reset", "step", "rollout")
        return dump_result(self._env.call(name, *args, **kwargs))

    def close(self) -> None:
        self._env.close()
