"""The two kinds of work that a credit may ask for: a stretch of frames, or a group of whole episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distcollect.data.arrays import Key
from distcollect.data.recording import Recording
from distcollect.envs.array_env import ArrayEnv
from distcollect.loop.ending import Ending, ResetAtEnd
from distcollect.loop.errors import SpecsChanged
from distcollect.loop.groups import IdleAtEnd
from distcollect.loop.recorder import Recorder, keys_of
from distcollect.loop.stepper import Stepper
from distcollect.loop.uneven import DummyStepAtEnd
from distcollect.policy.actor import Actor
from distcollect.policy.chunks import ChunkedActor
from distcollect.shipping.generators import OwnGenerators
from distcollect.transport.messages import Collect, NodeSpec
from distcollect.util.seeding import PrivateGenerators, seed_globals
from distcollect.worker.policies import Generators, WorkersPolicy


class Work:
    """Seeds an env and a policy, and runs the loop on them."""

    def __init__(self, env: ArrayEnv, policy: WorkersPolicy, spec: NodeSpec) -> None:
        self.env, self.policy, self.spec = env, policy, spec
        self.device, self.options = policy.device, spec.options
        self.generators: Generators = OwnGenerators(None, seed=0)
        #: That of the policy's weights.
        self.version = 0
        #: It is made for the first recording, and again when a reset changes the env's specs.
        self.stepper: Stepper | None = None
        #: Whether `call_env` has reset or stepped the env since the last recording.
        self.was_disturbed = False

    def record(self, credit: Collect) -> Recording:
        raise NotImplementedError

    def new_recorder(self) -> Recorder:
        actor = self.policy.actor(self.env)
        if self.options.action_chunk and isinstance(actor, Actor):
            actor = ChunkedActor(actor, keys=keys_of(self.env), length=self.options.action_chunk)
        return Recorder(self.env, actor, counts_steps=self.options.limits.max_frames_per_traj is not None)

    def as_indices(self, recorder: Recorder) -> Sequence[Key]:
        """Palette indices pay only if no policy needs each image in colour, and only their changes are sent."""
        return self.env.palette_keys if recorder.always_random and self.spec.compression else ()

    def seed(self, seeds: Sequence[int]) -> int:
        """Seed the global generators and the env. Returns the seed for the policy's own generators."""
        policy_seed, env_seed = seeds
        seed_globals(policy_seed, self.device)
        self.env.set_seed(env_seed)
        return policy_seed


class FrameWork(Work):
    """Each recording holds the spec's `frames`, and goes on from the one before."""

    def record(self, credit: Collect) -> Recording:
        self.stepper = self.stepper or Stepper(self._new_ending())
        if credit.seeds is not None:
            policy_seed = self.seed(credit.seeds)
            self.generators = self.policy.generators(policy_seed)
        self.stepper.ending.needs_reset |= self.env.was_disturbed() or self.was_disturbed or credit.seeds is not None
        self.was_disturbed, self.stepper.recorder.rows.version = False, self.version
        try:
            with self.generators:
                return self.stepper.collect(random=credit.random)
        except SpecsChanged:
            self.stepper = None
        return self.record(replace(credit, seeds=None))

    def _new_ending(self) -> Ending:
        assert self.spec.frames is not None
        env, steps, recorder = self.env, self.spec.frames // self.env.rows, self.new_recorder()
        if env.dummy_steps:
            return DummyStepAtEnd(env, recorder, steps=steps, options=self.options)
        return ResetAtEnd(env, recorder, steps=steps, options=self.options, as_indices=self.as_indices(recorder))


class GroupWork(Work):
    """A recording depends on its group, its seeds and the version, and not on what this worker did before."""

    def record(self, credit: Collect) -> Recording:
        assert credit.seeds is not None and credit.group is not None
        before = self.stepper
        stepper = self.stepper or self._new_stepper()
        policy_seed = self.seed(credit.seeds)
        try:
            self._ending.begin(credit.group)
        except SpecsChanged:
            stepper = self._new_stepper()
            self._ending.begin(credit.group)
        if stepper is not before:
            with PrivateGenerators(self.device), self.policy.generators(policy_seed):
                stepper.warm_up()
            self.generators = self.policy.generators(policy_seed)  # it may have made more
        self.generators.reseed(policy_seed)
        with self.policy.leaving_no_trace(), self.generators:
            return stepper.collect(random=credit.random)

    def _new_stepper(self) -> Stepper:
        recorder = self.new_recorder()
        as_indices = self.as_indices(recorder) if self.env.rows == 1 else ()  # a group's one row has one palette
        self._ending = IdleAtEnd(self.env, recorder, options=self.options, as_indices=as_indices)
        self.stepper = Stepper(self._ending)
        return self.stepper
