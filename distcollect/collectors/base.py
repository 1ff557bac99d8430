"""What all collectors share: their common arguments and every public member."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase

from distcollect.collectors import assembly, checkpoint, checks
from distcollect.collectors.engine import Crew, Engine, Topology, results
from distcollect.collectors.meter import Meter
from distcollect.collectors.versions import PushRule, Versions
from distcollect.envs.creator import EnvCreator, one_each
from distcollect.envs.serial import EnvBatch, as_factory
from distcollect.envs.shipping import Context, ship
from distcollect.hardware import parse_device, require_device
from distcollect.policies import Policy
from distcollect.rollout.loop import RolloutOptions
from distcollect.rollout.weights import Weighted
from distcollect.specs import Device
from distcollect.transport.messages import Job, Limits, LinkSpec, WorkerSpec

Self = TypeVar("Self", bound="BaseCollector")


@dataclass(frozen=True)
class Plan:
    """What a public class decides."""

    entries: Sequence[Any]  # one for each node
    devices: Sequence[Sequence[torch.device]]  # for each node's workers
    topology: Topology
    make_crew: Callable[[Engine], Crew]
    limits: Limits = Limits(0, 30, None, 300)  # noqa: RUF009 - frozen
    link: LinkSpec | None = None  # None: the worker is in this process
    compression: str | None = None
    max_lag: int | None = 0
    push_rule: PushRule = lambda batches, age: False
    min_nodes: int | None = None


class BaseCollector:
    #: The folder with this run's job files and node logs, if it has nodes.
    run_dir: Path | None = None

    def __init__(
        self,
        plan: Plan,
        policy: Policy | None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        seed: int | None = None,
        max_frames_per_traj: int | None = -1,
        init_random_frames: int | None = -1,
        reset_at_each_iter: bool = False,
        split_trajs: bool | None = False,
        postproc: Callable[[TensorDictBase], Any] | None = None,
        exploration_type: Any = "random",
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        storing_device: Device = "cpu",
        exploration_mode: Any = None,  # this and the next are TorchRL 0.2's
        reset_when_done: bool = True,
    ) -> None:
        checks.choice("reset_when_done", reset_when_done, (True,))
        for name, value in (("policy", policy), ("postproc", postproc)):
            if value is not None and (not callable(value) or isinstance(value, type)):
                raise TypeError(f"{name} must be None or a callable on TensorDicts, such as a module, not {value!r}")
        self.frames_per_batch = checks.integer("frames_per_batch", frames_per_batch, 1)
        envs = math.lcm(*(entry.num_workers if isinstance(entry, EnvBatch) else 1 for entry in plan.entries))
        checks.shares_evenly(self.frames_per_batch, plan.topology.slots * envs)
        self.total_frames = self._whole_batches(checks.optional_integer("total_frames", total_frames, 1))
        self._warm_up = checks.optional_integer("init_random_frames", init_random_frames, 0) or 0
        self._split, self._postproc = bool(split_trajs), postproc
        self._storing_device = require_device("storing_device", parse_device("storing_device", storing_device))
        self._min_nodes = len(plan.entries) if plan.min_nodes is None else plan.min_nodes
        options = RolloutOptions(
            checks.optional_integer("max_frames_per_traj", max_frames_per_traj, 1),
            bool(reset_at_each_iter),
            checks.exploration(exploration_mode or exploration_type),
        )
        entropy = secrets.randbits(128) if seed is None else checks.integer("seed", seed, 0)

        remote = plan.link is not None
        weighted = Weighted(policy)
        keywords = one_each("create_env_kwargs", create_env_kwargs, len(plan.entries))
        creators = [EnvCreator(as_factory(entry), kwargs) for entry, kwargs in zip(plan.entries, keywords, strict=True)]
        self._factories = [ship("create_env_fn", creator) if remote else creator for creator in creators]
        self._job = Job(
            workers=(),
            policy=ship("policy", weighted) if remote else weighted.private_copy(),
            context=Context.capture() if remote else None,
            frames=self.frames_per_batch // plan.topology.slots,
            options=options,
            compression=plan.compression,
            limits=plan.limits,
            link=plan.link or LinkSpec("none"),
            build_seed=(entropy,),
        )
        self._devices, self._topology = plan.devices, plan.topology
        self._versions = Versions(weighted, plan.push_rule)
        self._trajectories = assembly.Trajectories()
        self._meter = Meter(plan.topology.workers, self._job.frames)
        self._frames = self._batches = 0
        self._started = False
        self._engine = Engine(plan.topology, self._job, plan.max_lag, pinned=self._storing_device.type == "cuda")
        weakref.finalize(self, _close_dropped, self._engine, os.getpid())
        with self._or_shut_down():
            self._engine.crew = plan.make_crew(self._engine)
            self._engine.resources.callback(self._engine.crew.close)
            self._launch(len(plan.entries))
            self._engine.check()

    def _whole_batches(self, total: int | None) -> int:
        if total is None:
            return -1
        rounded = -(-total // self.frames_per_batch) * self.frames_per_batch
        if rounded != total:
            message = f"total_frames={total} is not a multiple of frames_per_batch={self.frames_per_batch}"
            warnings.warn(f"{message}, so {rounded} frames will be collected", stacklevel=4)
        return rounded

    def _launch(self, count: int) -> None:
        jobs = []
        for node in range(self._engine.nodes, self._engine.nodes + count):
            entry = node % len(self._factories)
            devices = enumerate(self._devices[entry], node * self._topology.workers)
            jobs.append(
                replace(self._job, workers=tuple(WorkerSpec(id, self._factories[entry], on) for id, on in devices))
            )
        self._engine.add(jobs)

    @contextlib.contextmanager
    def _or_shut_down(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.shutdown()
            raise

    @property
    def num_workers(self) -> int:
        """The number of entries in `create_env_fn`, with those that `add_nodes` added."""
        return self._engine.nodes

    @property
    def policy_version(self) -> int:
        """The version that was current when the latest batch was asked for."""
        return self._versions.version

    def __iter__(self: Self) -> Self:
        return self

    def __next__(self) -> TensorDictBase:
        if self._frames == self.total_frames:
            self.shutdown()
            raise StopIteration
        with self._or_shut_down():
            if not self._started:
                self._start()
            asked_at = time.perf_counter()
            weights = self._versions.commit(self._batches)
            draft, leading = self._engine.collect(self.policy_version, weights)
            arrays = assembly.finish(draft, self._trajectories)
        self._frames += self.frames_per_batch
        self._batches += 1
        self._meter.count(asked_at, self.policy_version, draft.sources.values())
        if self._split:
            arrays = assembly.split_trajectories(arrays)
            leading = arrays[assembly.MASK].shape[1:2]
        batch = assembly.to_batch(arrays, leading, self._storing_device)
        return batch if self._postproc is None else self._postproc(batch)

    def _start(self) -> None:
        self._started = True
        self._engine.wait_for_nodes(self._min_nodes)
        batches = None if self.total_frames < 0 else (self.total_frames - self._frames) // self.frames_per_batch
        self._engine.scheduler.plan(batches, -(-max(0, self._warm_up - self._frames) // self.frames_per_batch))

    def next(self) -> TensorDictBase | None:
        """The next batch, or None once `total_frames` have been delivered."""
        return next(self, None)

    def __len__(self) -> int:
        """The number of batches in the whole run, those before a resume included."""
        if self.total_frames < 0:
            raise TypeError("an endless collector has no length: set total_frames")
        return self._batches + (self.total_frames - self._frames) // self.frames_per_batch

    def __bool__(self) -> bool:
        return True

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End all workers and jobs. It also happens at the end of iteration, on an error, and at exit."""
        self._engine.close()

    def update_policy_weights_(self, weights: Any = None) -> None:
        """Take a snapshot of the policy's weights, or of `weights`, to become the next version."""
        self._versions.push(weights)

    def set_seed(self, seed: int) -> int:
        """Seed every env and policy stream, before the first batch."""
        self._require_unstarted("set_seed")
        self._engine.entropy = checks.integer("seed", seed, 0)
        return seed

    def _require_unstarted(self, method: str) -> None:
        if self._started:
            raise RuntimeError(f"{method} must be called before the first batch: make a new collector")

    def state_dict(self) -> dict[str, Any]:
        """What a new collector needs to go on from the latest batch. Envs are not saved."""
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "frames": self._frames,
            "batches": self._batches,
            "entropy": str(self._engine.entropy),
            "generation": self._engine.generation,
            "next_traj_id": self._trajectories.next_id,
            **self._versions.state(self._batches),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before the first batch. The workers get the saved weights; your own policy is left alone."""
        self._require_unstarted("load_state_dict")
        state = checkpoint.validated(state_dict)
        frames, remaining = state["frames"], self.total_frames - state["frames"]
        if self.total_frames >= 0 and (remaining < 0 or remaining % self.frames_per_batch):
            raise ValueError(
                f"the checkpoint is at frame {frames}, from which batches of frames_per_batch={self.frames_per_batch} "
                f"do not lead to total_frames={self.total_frames}: change one of the two"
            )
        self._versions.load(state)
        self._frames, self._batches = frames, state["batches"]
        self._trajectories.next_id = state["next_traj_id"]
        self._engine.entropy, self._engine.generation = int(state["entropy"]), state["generation"] + 1

    def call_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every running env between fragments: one result for each."""
        pickled = ship("call_env's arguments", (name, args, kwargs))
        with self._or_shut_down():
            if not self._started:
                self._engine.wait_for_nodes(self._min_nodes)
            replies = self._engine.call(pickled)
        return results(name, replies)

    def stats(self) -> dict[str, Any]:
        """Figures about the run so far, and about each node."""
        return self._meter.report(self._frames, self._engine)

    def add_nodes(self, count: int = 1) -> None:
        """Grow an async run. The new nodes take the entries of `create_env_fn` in turn."""
        if self._topology.sync:
            raise ValueError("add_nodes needs an async collector (sync=False): a sync batch has a row for each node")
        self._engine.check()
        self._launch(checks.integer("count", count, 1))


def _close_dropped(engine: Engine, owner: int) -> None:
    if os.getpid() != owner:  # a forked child, such as a DataLoader's
        return
    if threading.current_thread().name.startswith("distcollect"):  # the garbage collector ran in a thread to be joined
        threading.Thread(target=engine.close).start()
    else:
        engine.close()


def supervision(
    max_restarts: int, heartbeat_timeout: float, fragment_timeout: float | None, startup_timeout: float
) -> Limits:
    return Limits(
        checks.integer("max_restarts", max_restarts, 0),
        checks.seconds("heartbeat_timeout", heartbeat_timeout),
        None if fragment_timeout is None else checks.seconds("fragment_timeout", fragment_timeout),
        checks.seconds("startup_timeout", startup_timeout),
    )


def lag_bound(max_policy_lag: int | None, sync: bool) -> int | None:
    if max_policy_lag is None:
        return 0 if sync else None
    return checks.integer("max_policy_lag", max_policy_lag, 0)


def push_rule(update_after_each_batch: bool, max_weight_update_interval: int | None) -> PushRule:
    interval = checks.optional_integer("max_weight_update_interval", max_weight_update_interval, 0)
    if update_after_each_batch and interval is not None:
        raise ValueError("update_after_each_batch=True leaves no use for max_weight_update_interval: set that to -1")
    return lambda batches, age: update_after_each_batch or (interval is not None and age >= interval)


def entry_list(create_env_fn: Any) -> list[Any]:
    if not isinstance(create_env_fn, list | tuple) or not create_env_fn:
        raise TypeError(f"create_env_fn must be a list of env factories, such as [make_env] * 4, not {create_env_fn!r}")
    return list(create_env_fn)
