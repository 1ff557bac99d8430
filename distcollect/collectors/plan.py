"""Turns a collector's checked arguments into a run, and into the specs of its nodes."""

from __future__ import annotations

import itertools
import logging
import math
import os
import pickle
import secrets
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distcollect.batches.tasks import Tasks
from distcollect.batches.topology import Topology
from distcollect.collectors.options import CollectOptions, PushOptions, WorkerOptions
from distcollect.envs.batch import EnvBatch, as_factory
from distcollect.envs.creator import EnvCreator, one_each
from distcollect.learner.run import BatchSettings
from distcollect.learner.versions import PushRule
from distcollect.loop.options import RolloutOptions
from distcollect.policy.acting import ActingPolicy, PolicyFactory
from distcollect.policy.holdings import Holdings
from distcollect.process.hardware import parse_device, require_device
from distcollect.shipping.context import Context
from distcollect.shipping.equal_pickles import first_equals
from distcollect.shipping.pickling import serialize
from distcollect.shipping.shared_generators import seeding_shared_generators
from distcollect.transport.messages import Limits, LinkSpec, NodeSpec, WorkerSpec
from distcollect.util import checks
from distcollect.util.seeding import default_rank, seed_of_rank

log = logging.getLogger("distcollect")
#: What a frame takes in a batch before any observation or action: its ids, its flags and its reward.
_LEAST_BYTES_PER_FRAME = 34


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a public class decides."""

    #: The entries of `create_env_fn`, one for each node.
    entries: Sequence[Any]
    #: For each entry, the device of each of its node's workers.
    devices: Sequence[Sequence[torch.device]]
    topology: Topology
    collect: CollectOptions
    workers: WorkerOptions = WorkerOptions()  # noqa: RUF009 - it is frozen
    push_rule: PushRule = PushRule()  # noqa: RUF009
    #: None if the worker is in this process.
    link: LinkSpec | None = None
    compression: str | None = None
    min_nodes: int | None = None
    isolate_workers: bool = False
    #: Whether every batch numbers its tasks from 0, and so plays the same starts.
    in_rounds: bool = False

    @property
    def max_lag(self) -> int | None:
        lag = self.workers.max_policy_lag
        return 0 if lag is None and self.topology.nodes_share_batches else lag

    @property
    def interchangeable(self) -> bool:
        """A run that starts without some of its nodes needs the others to do their work."""
        return self.workers.interchangeable or (self.min_nodes is not None and self.min_nodes < len(self.entries))

    def rank(self) -> int:
        """What is mixed into the seeds of the envs and of the policy's sampling. Rounds are alike on all ranks."""
        return 0 if self.in_rounds else default_rank()

    def weights_source(self) -> Holdings | Mapping[str, Any]:
        """Where the learner's own weights are."""
        policy = self.collect.policy
        if isinstance(policy, Mapping) and self.collect.policy_factory is not None:
            return policy
        return Holdings(checks.optional_callable("policy", policy))

    def workers_policy(self, source: Holdings | Mapping[str, Any]) -> ActingPolicy | PolicyFactory | bytes:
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

    def tasks(self) -> Tasks | None:
        size = self.collect.trajs_per_batch
        return None if size is None else Tasks(self.collect.tasks, batch_size=size, in_rounds=self.in_rounds)

    def batch_settings(self) -> BatchSettings:
        options, size = self.collect, self.collect.frames_per_batch
        if size is not None:
            envs = math.lcm(*(entry.num_workers if isinstance(entry, EnvBatch) else 1 for entry in self.entries))
            checks.shares_evenly(size, self.topology.slots * envs)
        name, least_frames = (
            ("trajs_per_batch", options.trajs_per_batch) if size is None else ("frames_per_batch", size)
        )
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (least_frames or 0) * _LEAST_BYTES_PER_FRAME > memory:
            raise ValueError(
                f"{name}={least_frames} cannot fit in this host's {memory >> 30} GiB of memory: "
                "use smaller batches, and total_frames for the length of the run"
            )
        return BatchSettings(
            frames_per_batch=size,
            trajs_per_batch=options.trajs_per_batch,
            traj_format=options.traj_format,
            total_frames=options.total_frames if size is None else _whole_batches(options.total_frames, size),
            reset_at_each_iter=options.reset_at_each_iter,
            init_random_frames=options.init_random_frames or 0,
            split_trajs=options.split_trajs,
            exclude_keys=options.exclude_keys,
            postproc=options.postproc,
            storing_device=require_device("storing_device", parse_device("storing_device", options.storing_device)),
        )


class NodeSpecs:
    """Makes each node's spec. Each factory is pickled once however many nodes use it, as it is when this is made."""

    def __init__(self, *, plan: Plan, policy: ActingPolicy | PolicyFactory | bytes) -> None:
        self._plan, options, limits = plan, plan.collect, plan.workers
        is_remote = plan.link is not None
        keywords = one_each("create_env_kwargs", options.create_env_kwargs, len(plan.entries))
        creators = [EnvCreator(as_factory(entry), kwargs) for entry, kwargs in zip(plan.entries, keywords, strict=True)]
        self._factories: Sequence[EnvCreator | bytes] = creators
        #: The plan's, with the kinds of the factories.
        self.topology = plan.topology
        self.seed = secrets.randbits(128) if options.seed is None else options.seed
        if is_remote:
            identities = [(id(entry), id(kwargs)) for entry, kwargs in zip(plan.entries, keywords, strict=True)]
            sent = seeding_shared_generators(creators, copies=plan.topology.workers_per_node)
            distinct = dict(zip(identities, sent, strict=True))
            pickled = {identity: serialize("create_env_fn", creator) for identity, creator in distinct.items()}
            self._factories = [pickled[identity] for identity in identities]
            if not plan.interchangeable and len(set(pickled.values())) > 1:
                self.topology = replace(plan.topology, kinds=_kinds(creators))
        #: What all the nodes' specs have in common.
        self.common = NodeSpec(
            workers=(),
            policy=policy,
            context=pickle.dumps(Context.capture()) if is_remote else None,
            frames=None if options.frames_per_batch is None else options.frames_per_batch // plan.topology.slots,
            options=RolloutOptions(
                max_frames_per_traj=options.max_frames_per_traj,
                reset_at_each_iter=options.reset_at_each_iter,
                exploration=checks.exploration(options.exploration_mode or options.exploration_type),
                exclude_keys=options.exclude_keys,
                is_evaluation=plan.in_rounds,
            ),
            compression=plan.compression,
            limits=Limits(
                heartbeat_timeout=limits.heartbeat_timeout,
                step_timeout=limits.step_timeout,
                fragment_timeout=limits.fragment_timeout,
                startup_timeout=limits.startup_timeout,
                on_env_error=limits.on_env_error,
            ),
            link=plan.link or LinkSpec("none"),
            build_seed=(seed_of_rank(self.seed, plan.rank()),),
            isolate_workers=plan.isolate_workers,
            has_log=plan.link is not None and plan.link.kind != "shm",
        )

    def of(self, node: int) -> NodeSpec:
        """Nodes that are added later take the entries of `create_env_fn` in turn."""
        entry = node % len(self._factories)
        workers = zip(self._plan.topology.workers_of(node), self._plan.devices[entry], strict=True)
        specs = tuple(WorkerSpec(id=id, factory=self._factories[entry], device=device) for id, device in workers)
        return replace(self.common, workers=specs)


def _kinds(creators: Sequence[EnvCreator]) -> tuple[int, ...]:
    kinds = first_equals([(each.create_env_fn, sorted(each.create_env_kwargs.items())) for each in creators])
    if any(kinds):
        log.warning(
            "create_env_fn has %d different factories, counting their keyword arguments, so each one's share of the "
            "work waits for its own workers. If any worker may do another's work, pass interchangeable=True",
            len(set(kinds)),
        )
    return tuple(kinds)


def _whole_batches(total: int | None, size: int) -> int | None:
    if total is None or total % size == 0:
        return total
    rounded = total - total % size + size
    message = (
        f"total_frames={total} is not a multiple of frames_per_batch={size}, so {rounded} frames will be collected"
    )
    warnings.warn(message, stacklevel=_depth_of_the_users_call())
    return rounded


def _depth_of_the_users_call() -> int:
    """The `stacklevel` for a warning from our caller. The public classes differ in how many constructors they pass."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in itertools.takewhile(lambda name: name.startswith("distcollect."), modules))


def push_rule(options: PushOptions) -> PushRule:
    if options.update_after_each_batch and options.max_weight_update_interval is not None:
        raise ValueError("update_after_each_batch=True leaves no use for max_weight_update_interval: set that to -1")
    return PushRule(every=1 if options.update_after_each_batch else None, max_age=options.max_weight_update_interval)


def entry_list(create_env_fn: Any) -> list[Any]:
    if not isinstance(create_env_fn, list | tuple) or not create_env_fn:
        raise TypeError(f"create_env_fn must be a list of env factories, such as [make_env] * 4, not {create_env_fn!r}")
    return list(create_env_fn)


def worker_devices(*, device: Any, devices: Any, count: int) -> list[torch.device]:
    if device is not None and devices is not None:
        raise ValueError("device and devices mean the same: give one of them")
    name, value = ("device", device) if devices is None else ("devices", devices)
    return [parse_device(name, each) for each in one_each(name, value, count)]
