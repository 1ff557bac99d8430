"""What a worker needs of its policy, and the usual answer, which is a copy of its own."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Protocol

import torch

from distcollect.loop.env import SteppedEnv
from distcollect.loop.errors import FAILURES, raised_by_env
from distcollect.loop.random_actions import RandomActions
from distcollect.loop.recorder import choose_actor, keys_of
from distcollect.policy.acting import ActingPolicy, PolicyFactory
from distcollect.policy.actor import Actor
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.memory_check import CheckedActor
from distcollect.policy.networks import hook_that_raised
from distcollect.policy.some_rows import AnyRowsActor
from distcollect.policy.supply import BuiltPolicy
from distcollect.shipping.generators import OwnGenerators
from distcollect.transport.messages import NodeSpec, SharedWeights, Weights
from distcollect.transport.weights import open_shared
from distcollect.util.errors import headline
from distcollect.util.seeding import seed_globals


class Generators(Protocol):
    """A context in which the policy draws from a stream of its own, which goes on from one use to the next."""

    def reseed(self, seed: int) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


class WorkersPolicy:
    """An `OwnPolicy`, or a `ServedPolicy`."""

    #: Where this process computes for it.
    device = torch.device("cpu")
    #: What `policy_factory` made in this process.
    built: BuiltPolicy | None = None

    def load(self, weights: Weights | SharedWeights) -> None:
        raise NotImplementedError

    def acting(self) -> contextlib.AbstractContextManager[None]:
        """The context of one credit's work. The methods below are called inside it."""
        raise NotImplementedError

    def actor(self, env: SteppedEnv) -> Actor | RandomActions:
        """With `action_chunk` it takes any of the env's rows, and otherwise all."""
        raise NotImplementedError

    def generators(self, seed: int) -> Generators:
        raise NotImplementedError

    def leaving_no_trace(self) -> contextlib.AbstractContextManager[None]:
        """A context after which the policy acts as it did before."""
        raise NotImplementedError


def make_policy(spec: NodeSpec, *, seed: int) -> tuple[ActingPolicy, BuiltPolicy | None]:
    """The spec's policy, on its device. After a factory, the global generators start from `seed` again."""
    policy, built = pickle.loads(spec.policy) if isinstance(spec.policy, bytes) else spec.policy, None
    if isinstance(policy, PolicyFactory):
        policy, built = policy.build()
        seed_globals(seed)
    with policy:
        policy.to(spec.workers[0].device)
    return policy, built


@contextlib.contextmanager
def naming_hooks(policy: ActingPolicy) -> Iterator[None]:
    """A hook may have been added by a library, so an exception of one says which it is."""
    try:
        yield
    except FAILURES as error:
        if not raised_by_env(error) and (hook := hook_that_raised(error, policy.networks)):
            raise RuntimeError(f"{hook} raised {headline(error)}") from error
        raise


class OwnPolicy(WorkersPolicy):
    """A copy in the worker's process. `seed` is that of `make_policy`."""

    def __init__(self, spec: NodeSpec, *, seed: int) -> None:
        self._copy, self.built = make_policy(spec, seed=seed)
        self.device, self._options = spec.workers[0].device, spec.options

    def load(self, weights: Weights | SharedWeights) -> None:
        with self._copy:
            self._copy.load(weights.tensors if isinstance(weights, Weights) else open_shared(weights))
            if self._options.in_eval_mode:
                self._copy.evaluate()

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        with naming_hooks(self._copy), self._copy:
            yield

    def actor(self, env: SteppedEnv) -> Actor | RandomActions:
        policy, pushed = self._copy.policy, self._copy.networks
        actor = choose_actor(env, policy, device=self.device, pushed=pushed)
        if isinstance(actor, LocalActor) and self._options.action_chunk and env.batch_size:
            assert policy is not None
            on_any = AnyRowsActor(policy, keys=keys_of(env), device=self.device, pushed=pushed, most_rows=env.rows)
            return CheckedActor(on_any, self._copy, device=self.device) if env.rows > 1 else on_any
        return actor

    def generators(self, seed: int) -> Generators:
        return OwnGenerators(self._copy.everything(), seed=seed)

    def leaving_no_trace(self) -> contextlib.AbstractContextManager[None]:
        return self._copy.leaving_no_trace()
