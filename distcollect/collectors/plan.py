"""Turns checked arguments into a run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import pickle
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from distcollect.arguments.options import ClusterOptions, CollectOptions, WorkerOptions
from distcollect.arguments.torchrl_names import sharing_of
from distcollect.batches.base import Batches
from distcollect.batches.episodes import EpisodeBatches
from distcollect.batches.frames import FrameBatches
from distcollect.batches.starts import Starts
from distcollect.batches.tasks import have_env_kwargs
from distcollect.batches.topology import Topology
from distcollect.envs.batch import EnvBatch, as_factory
from distcollect.envs.creator import EnvCreator, one_each
from distcollect.learner.run import Run
from distcollect.learner.versions import PushRule, Versions
from distcollect.loop.options import RolloutOptions
from distcollect.policy.acting import ActingPolicy, PolicyFactory
from distcollect.policy.holdings import Holdings
from distcollect.policy.supply import BuiltPolicies, WeightSupply
from distcollect.process.hardware import parse_device, require_device
from distcollect.shipping.context import Context
from distcollect.shipping.generators import seeding_shared_generators
from distcollect.shipping.pickling import first_equals, serialize
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import Event, Limits, LinkSpec, NodeSpec, ServingSpec, WorkerSpec
from distcollect.util import checks
from distcollect.util.seeding import default_rank, seed_of_rank

log = logging.getLogger("distcollect")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a public class decides. A subclass says where the workers run."""

    #: The entries of `create_env_fn`, one for each node.
    entries: Sequence[Any]
    #: For each entry, the device of each of its node's workers.
    devices: Sequence[Sequence[torch.device]]
    #: Whether every node is in each batch.
    sync: bool
    collect: CollectOptions
    workers: WorkerOptions = WorkerOptions()  # noqa: RUF009 - it is frozen
    #: By default, that of nodes on this machine with one worker each.
    cluster: ClusterOptions = ClusterOptions(launcher="mp", compression=None)  # noqa: RUF009
    push_rule: PushRule = PushRule()  # noqa: RUF009
    #: None if the worker is in this process.
    link: LinkSpec | None = None
    #: Given if every batch is a round, which numbers its tasks from 0, and so should have the same starts.
    starts: Starts | None = None
    #: As in a `NodeSpec`, if the tasks have been looked through already.
    has_env_kwargs: bool | None = None
    #: Stands in for a `seed` of None.
    fresh_seed: int = field(default_factory=lambda: secrets.randbits(128))
    #: This learner's place among those of the run, and SLURM's name for each one's host.
    rank: int = 0
    learner_hosts: Sequence[str | None] = field(default_factory=lambda: [os.environ.get("SLURMD_NODENAME")])
    #: Several ranks put their joint run here.
    make_run: Callable[..., Run] = Run

    @property
    def first_nodes(self) -> int:
        """How many nodes to start."""
        return len(self.entries)

    @functools.cached_property
    def topology(self) -> Topology:
        per_node = self.cluster.num_workers_per_collector
        sharing = sharing_of(self.cluster.collector_class, workers=per_node)
        nodes = (len(self.entries),) if self.sync and self.link is not None else ()
        return Topology(
            workers_per_node=per_node,
            nodes_share_batches=self.sync,
            workers_share_batches=sharing != "async",
            leading_shape=nodes + ((per_node,) if sharing == "sync" else ()),
            rank=self.rank,
            world_size=len(self.learner_hosts),
        )

    def make_pool(self, emit: Callable[[Event], None], *, defers_blame: bool) -> WorkerPool:
        raise NotImplementedError

    def start(self) -> Run:
        """Start the workers, without waiting for them."""
        # Tensors that are made in inference mode cannot be written outside it, as a worker in this process would.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            return self.launch()

    def launch(self) -> Run:
        run = self.new_run(self.make_pool)
        run.launch(len(self.entries))
        return run

    def new_run(self, make_pool: Callable[..., WorkerPool]) -> Run:
        options, built, source = self.collect, BuiltPolicies(), self._weights_source()
        storing_device = require_device("storing_device", parse_device("storing_device", options.storing_device))
        supply = WeightSupply(source=source, built=None if options.policy_factory is None else built)
        policy = self._workers_policy(source)
        factories, kinds = self._factories()
        batches = self._batches(replace(self.topology, kinds=kinds))
        seed = self.fresh_seed if options.seed is None else options.seed
        serving = ServingSpec(
            max_inference_rows=options.max_inference_rows,
            max_restarts=self.workers.max_restarts,
            newer_will_do=batches.newer_will_do,
        )
        has_nodes = self.link is not None and self.link.kind != "shm"
        # An env's exception should not cost a wait in SLURM's queue.
        restarts_envs = self.workers.on_env_error == "restart" and self.cluster.launcher != "mp"
        common = NodeSpec(
            workers=(),
            policy=policy,
            context=None if self.link is None else pickle.dumps(Context.capture()),
            frames=batches.fragment_frames,
            options=RolloutOptions(
                limits=options.limits(),
                reset_at_each_iter=options.reset_at_each_iter,
                exploration=checks.exploration(options.exploration_type),
                exclude_keys=options.exclude_keys,
                action_chunk=options.action_chunk,
                is_evaluation=self.starts is not None,
            ),
            compression=self.cluster.compression,
            limits=self.workers.as_fields_of(Limits),
            link=self.link or LinkSpec("none"),
            build_seed=(seed_of_rank(seed, self._seeds_rank()),),
            isolate_workers=restarts_envs or (has_nodes and options.is_served),
            has_log=has_nodes,
            serving=serving if options.is_served and self.link is not None else None,
            has_env_kwargs=self._has_env_kwargs(),
        )
        common = self._adapt(common)
        # The envs of one worker of each entry, as far as they are known.
        sizes = [entry.num_workers if isinstance(entry, EnvBatch) else 1 for entry in self.entries]
        per_node, before = self.topology.workers_per_node, [0, *itertools.accumulate(sizes)]

        def spec_of(node: int) -> NodeSpec:
            turn, entry = divmod(node, len(factories))  # nodes that are added later take the entries in turn
            first_env, envs = per_node * (turn * before[-1] + before[entry]), sizes[entry]
            specs = [
                WorkerSpec(
                    id=id,
                    factory=factories[entry],
                    device=device,
                    node=node,
                    first_env=first_env + i * envs,
                    envs=envs,
                    world_size=self.topology.world_size,
                )
                for i, (id, device) in enumerate(zip(self.topology.workers_of(node), self.devices[entry], strict=True))
            ]
            return replace(common, workers=tuple(specs))

        return self._make_run(
            batches=batches,
            make_pool=functools.partial(make_pool, defers_blame=batches.defers_blame),
            spec_of=spec_of,
            versions=Versions(supply=supply, rule=self.push_rule),
            policies=built,
            storing_device=storing_device,
            min_nodes=min(self.cluster.min_nodes or len(self.entries), self.first_nodes),
            seed=seed,
            seeds_rank=self._seeds_rank,
        )

    def _adapt(self, spec: NodeSpec) -> NodeSpec:
        return spec

    def _make_run(self, **arguments: Any) -> Run:
        return self.make_run(**arguments)

    def _has_env_kwargs(self) -> bool | None:
        if any(isinstance(entry, EnvBatch) for entry in self.entries):  # it is built at once, and then refuses them
            return False
        return have_env_kwargs(self.collect.tasks) if self.has_env_kwargs is None else self.has_env_kwargs

    def _seeds_rank(self) -> int:
        """What keeps apart the seeds of separate runs on the ranks of one job. Rounds are alike on all ranks.

        The ranks of a joint run need none, since their workers and tasks have different numbers.
        """
        return default_rank() if self.starts is None and self.collect.process_group is None else 0

    def _weights_source(self) -> Holdings | Mapping[str, Any]:
        """Where the learner's own weights are."""
        policy = self.collect.policy
        if isinstance(policy, Mapping) and self.collect.policy_factory is not None:
            return policy
        return Holdings(checks.optional_callable("policy", policy))

    def _workers_policy(self, source: Holdings | Mapping[str, Any]) -> ActingPolicy | PolicyFactory | bytes:
        """What each worker makes its policy from: pickled, unless the worker is in this process."""
        if (function := self.collect.policy_factory) is None:
            assert isinstance(source, Holdings)
            acting = ActingPolicy(source)
            return acting.private_copy(script=source.parts) if self.link is None else acting.pickled()
        # Never a fresh seed: a resumed run has to build the very tensors that its checkpoint lacks.
        factory = PolicyFactory(function=function, seed=self.collect.seed or 0)
        if self.link is not None:
            return serialize("policy_factory", factory)
        return replace(factory, is_in_learner=True, learners_policy=self.collect.policy)

    def _factories(self) -> tuple[Sequence[EnvCreator | bytes], tuple[int, ...]]:
        """Each entry's factory and kind. A factory is pickled once however many nodes use it, as it is now."""
        keywords = one_each("create_env_kwargs", self.collect.create_env_kwargs, len(self.entries))
        pairs = list(zip(self.entries, keywords, strict=True))
        creators = [EnvCreator(as_factory(entry), kwargs) for entry, kwargs in pairs]
        if self.link is None:
            return creators, (0,)
        identities = [(id(entry), id(kwargs)) for entry, kwargs in pairs]
        sent = seeding_shared_generators(creators, copies=self.topology.workers_per_node)
        distinct = dict(zip(identities, sent, strict=True))
        pickled = {identity: serialize("create_env_fn", creator) for identity, creator in distinct.items()}
        are_alike = self._is_interchangeable() or len(set(pickled.values())) == 1
        return [pickled[identity] for identity in identities], (0,) if are_alike else self._kinds(creators)

    def _is_interchangeable(self) -> bool:
        """A run that starts without some of its nodes needs the others to do their work."""
        return self.workers.interchangeable or (self.cluster.min_nodes or math.inf) < len(self.entries)

    def _batches(self, topology: Topology) -> Batches[Any]:
        """With `DataSetPlan`, the one place that tells the kinds of batch apart."""
        if (size := self.collect.frames_per_batch) is None:
            return EpisodeBatches(topology=topology, options=self.collect, workers=self.workers, starts=self.starts)
        envs = math.lcm(*(entry.num_workers if isinstance(entry, EnvBatch) else 1 for entry in self.entries))
        checks.shares_evenly(size, topology.slots * envs)
        return FrameBatches(topology=topology, options=self.collect, workers=self.workers)

    def _kinds(self, creators: Sequence[EnvCreator]) -> tuple[int, ...]:
        kinds = first_equals([(each.create_env_fn, sorted(each.create_env_kwargs.items())) for each in creators])
        if any(kinds):
            self._unlike_factories(len(set(kinds)))
        return tuple(kinds)

    def _unlike_factories(self, count: int) -> None:
        log.warning(
            "create_env_fn has %d different factories, counting their keyword arguments, so each one's share of the "
            "work waits for its own workers. If any worker may do another's work, pass interchangeable=True",
            count,
        )


def entry_list(create_env_fn: Any) -> list[Any]:
    if not isinstance(create_env_fn, list | tuple) or not create_env_fn:
        raise TypeError(f"create_env_fn must be a list of env factories, such as [make_env] * 4, not {create_env_fn!r}")
    return list(create_env_fn)
