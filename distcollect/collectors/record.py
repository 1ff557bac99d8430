"""`record`: runs each task once, into a data set."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType

from distcollect.arguments.options import (
    ClusterOptions,
    CollectOptions,
    EnvSource,
    Keywords,
    PolicyOrWeights,
    WorkerOptions,
)
from distcollect.arguments.surface import public_function
from distcollect.batches import checksums
from distcollect.batches.task_list import MOST_TASKS, TaskList, list_tasks
from distcollect.collectors.cluster import node_devices
from distcollect.collectors.data_set_plan import DataSetPlan
from distcollect.collectors.local import LocalPlan
from distcollect.collectors.plan import entry_list
from distcollect.data import labels
from distcollect.data.specs import Device
from distcollect.datasets.dataset import EpisodeDataset
from distcollect.datasets.publisher import Publisher
from distcollect.envs.creator import one_each
from distcollect.learner.data_set_run import DataSetRun
from distcollect.policy.actor import Policy
from distcollect.policy.holdings import Holdings
from distcollect.policy.networks import uncompiled
from distcollect.policy.supply import BuiltPolicy, digests_of
from distcollect.shipping.pickling import serialize
from distcollect.transport.messages import LinkSpec, StorageSpec
from distcollect.util import checks
from distcollect.util.errors import CollectorError, WorkerError, summary

log = logging.getLogger("distcollect")


@public_function
def record(
    create_env_fn: EnvSource | Sequence[EnvSource],
    policy: PolicyOrWeights | None = None,
    *,
    output: str | os.PathLike[str],
    tasks: Iterable[Keywords] | None = None,
    episodes: int | None = None,
    summarize: Callable[[TensorDictBase], Mapping[str, Any]] | None = None,
    keep: Callable[[TensorDictBase], Any] | bool | None = None,
    seed: int | None = 0,
    exploration_type: InteractionType | str | None = "deterministic",
    launcher: str = ClusterOptions.launcher,
    policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
    inference: str = CollectOptions.inference,
    max_inference_rows: int | None = CollectOptions.max_inference_rows,
    action_chunk: int | None = CollectOptions.action_chunk,
    backend: str = ClusterOptions.backend,
    traj_format: str = CollectOptions.traj_format,
    max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
    exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
    postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
    create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
    storing_device: Device = CollectOptions.storing_device,
    interchangeable: bool = WorkerOptions.interchangeable,
    max_restarts: int = WorkerOptions.max_restarts,
    on_env_error: str = WorkerOptions.on_env_error,
    heartbeat_timeout: float = WorkerOptions.heartbeat_timeout,
    step_timeout: float | str | None = WorkerOptions.step_timeout,
    fragment_timeout: float | None = WorkerOptions.fragment_timeout,
    startup_timeout: float = WorkerOptions.startup_timeout,
    num_workers_per_collector: int = ClusterOptions.num_workers_per_collector,
    collector_kwargs: Keywords | Sequence[Keywords] | None = ClusterOptions.collector_kwargs,
    slurm_kwargs: Keywords | None = ClusterOptions.slurm_kwargs,
    handover: bool = ClusterOptions.handover,
    min_nodes: int | None = ClusterOptions.min_nodes,
    compression: str | None = ClusterOptions.compression,
    tcp_port: int | str | None = ClusterOptions.tcp_port,
    master_addr: str | None = ClusterOptions.master_addr,
    log_dir: str | os.PathLike[str] = ClusterOptions.log_dir,
    run_name: str | None = ClusterOptions.run_name,
    forward_logs: bool = ClusterOptions.forward_logs,
) -> EpisodeDataset:
    """Runs each task once, and returns the `EpisodeDataset`. The same call again does only what is missing.

    Workers write the episodes, and any free worker takes the next task. If tasks have failed it raises a `WorkerError`
    once the others are finished. A call that disagrees with the folder raises a `ValueError`, and a second one at the
    same time a `RuntimeError`. Ctrl-C and SIGTERM first save the episodes that have ended.

    Args:
        create_env_fn: A function or class that makes an env, or a `SerialEnv` or `ParallelEnv` that has not been used.
            A list of them gives one node for each, as far as there are tasks left. They must not differ, unless they
            are `interchangeable`.
        output: The data set's folder, which the nodes share.
        tasks: A dict for each episode, as for a collector. It is known by its "id", which is text or an integer, or
            else by its position. There may be 1,000,000 at most.
        episodes: The number of episodes, unless `tasks` is given.
        summarize: A function of an episode, which runs on the worker and sees the excluded keys too. It returns a dict
            of numbers, flags or text for the summary.
        keep: Such a function that returns whether to store the episode's steps. False stores summaries alone.
        seed: With a task's id or position, seeds its env and the policy's sampling. None takes the folder's, or draws
            one.
        interchangeable: Whether factories that differ, in their pickles or keyword arguments, make the same env.
        max_restarts: How often a task that raises, crashes or is stuck is tried again, and how often a node may fail
            to start.
        on_env_error: Has no effect, since any exception counts against its task.
        traj_format: As for the `EpisodeDataset` that is returned. It does not change what is stored.
        postproc: Likewise.
        storing_device: Likewise.
        exclude_keys: Keys not to store. Name both copies of an observation, as in `["pixels", ("next", "pixels")]`.
        compression: Has no effect, since no frame crosses a link. The files are always compressed.

    Example:
        >>> import distcollect
        >>> tasks = [{"env_kwargs": {"g": g}} for g in (1.6, 3.7, 9.8)]
        >>> make_env = lambda g: distcollect.GymEnv("Pendulum-v1", g=g)
        >>> episodes = distcollect.record([make_env] * 2, tasks=tasks, output="planets", launcher="mp")
        >>> episodes.summary["env_kwargs.g"].to_pylist()
        [1.6, 3.7, 9.8]
    """
    arguments, began_at = locals(), time.time()
    path = checks.folder("output", output).expanduser().absolute()
    if not isinstance(keep, bool):
        checks.optional_callable("keep", keep)
    judges = serialize("summarize or keep", (checks.optional_callable("summarize", summarize), keep))
    entries = entry_list(create_env_fn if isinstance(create_env_fn, list | tuple) else [create_env_fn])
    collect = CollectOptions.take({**arguments, "trajs_per_batch": 1, "tasks": None})
    workers, cluster = WorkerOptions.take(arguments), ClusterOptions.take(arguments)
    devices, listed = node_devices(cluster, nodes=len(entries)), _task_list(tasks, episodes)
    with (
        _ending_in_order_on_sigterm(),
        contextlib.closing(Publisher(path, timeout=workers.heartbeat_timeout)) as publisher,
    ):
        if collect.seed is None:
            known = publisher.binding
            collect = replace(collect, seed=known.settings["seed"] if known else secrets.randbits(63))
        settings = _settings(collect, listed) | {"create_env_kwargs": _env_settings(collect, workers, len(entries))}
        publisher.begin(settings=settings, ids=listed.ids, digests=listed.digests, keeps_all=keep in (None, True))
        if policy_factory is None:
            publisher.require_weights(_weights(collect, built=None))
        plan = DataSetPlan(
            entries=entries,
            collect=collect,
            workers=workers,
            cluster=cluster,
            devices=devices,
            sync=True,
            link=LinkSpec(cluster.backend),
            has_env_kwargs=any(listed.env_kwargs),
            tasks=listed,
            publisher=publisher,
            storage=StorageSpec(staging=publisher.staging.path, began_at=began_at, judges=judges),
        )
        if plan.first_nodes:
            _run(plan)
        else:
            _check_factory_here(plan)
            publisher.settle()
    del plan, listed, publisher  # reading takes as much memory again
    gc.collect()
    return EpisodeDataset(path, traj_format=traj_format, storing_device=storing_device, postproc=postproc)


def _task_list(tasks: Iterable[Keywords] | None, episodes: int | None) -> TaskList:
    if tasks is None and episodes is None:
        raise TypeError("give tasks, with a dict for each episode, or the number of episodes")
    if episodes is not None and (episodes := checks.integer("episodes", episodes, 1)) > MOST_TASKS:
        raise ValueError(f"episodes must be at most {MOST_TASKS:,}, not {episodes:,}: use several data sets")
    given = [{}] * (episodes or 0) if tasks is None else tasks
    listed = list_tasks(given, most=MOST_TASKS, what="a data set's episodes")
    if episodes not in (None, len(listed)):
        raise ValueError(f"there is an episode for each of the {len(listed)} tasks: leave out episodes={episodes}")
    last_first = list(reversed(listed))  # so that each of a generator's tasks is freed once it has been read
    del listed
    return TaskList((last_first.pop() for _ in range(len(last_first))), count=len(last_first))


def _settings(collect: CollectOptions, tasks: TaskList) -> dict[str, Any]:
    """What episodes depend on, besides their tasks and the weights, as far as it can be compared."""
    exploration = checks.exploration(collect.exploration_type)
    return {
        "seed": collect.seed,
        "known_by": tasks.known_by,
        "random_actions": collect.acts_randomly,
        "exploration_type": exploration and exploration.name.lower(),
        "action_chunk": collect.action_chunk,
        "max_frames_per_traj": collect.max_frames_per_traj,
    }


def _env_settings(collect: CollectOptions, workers: WorkerOptions, nodes: int) -> dict[str, str] | None:
    """Those of `create_env_kwargs`, or None if the user has said that they make no difference."""
    kwargs = one_each("create_env_kwargs", collect.create_env_kwargs, nodes)[0] or {}
    shown = {name: repr(label) for name, each in kwargs.items() if (label := labels.as_label(each)) is not None}
    digests = {name: checksums.digest({name: each}) for name, each in kwargs.items()}
    return None if workers.interchangeable else digests | shown


def _weights(collect: CollectOptions, *, built: BuiltPolicy | None) -> dict[str, str]:
    """The digests of those that act."""
    source = collect.policy if isinstance(collect.policy, Mapping) else Holdings(collect.policy)
    digests = {} if collect.acts_randomly else digests_of(source)
    if built is not None:
        digests = {**built.digests, **built.catalogue.rename(digests)}
    return {uncompiled(name): digest.hex() for name, digest in digests.items()}


def _run(plan: DataSetPlan) -> None:
    run, publisher = plan.start(), plan.publisher
    assert isinstance(run, DataSetRun)
    try:
        run.wait_for_nodes()
        if plan.collect.policy_factory is not None:
            publisher.require_weights(_weights(plan.collect, built=run.policies.first))
        run.run_tasks()
        run.raise_if_tasks_failed()
    except BaseException as error:
        run.close(error)
        # Not after a refusal, which may have found that the latest episodes are wrong.
        is_refusal = isinstance(error, ValueError) or (isinstance(error, WorkerError) and error.stage == "user code")
        with contextlib.suppress(OSError, ValueError):
            if not is_refusal:
                publisher.publish_what_is_left()
            if run.failed:
                publisher.write_failures()
        raise
    run.close()
    publisher.write_failures()


def _check_factory_here(plan: DataSetPlan) -> None:
    """With nothing left to run, a local process builds the policy, so that other weights are noticed without a job."""
    if plan.collect.policy_factory is None:
        return
    alone = LocalPlan(
        entries=[lambda: None],
        collect=replace(plan.collect, inference="worker", max_inference_rows=None, create_env_kwargs=None),
        workers=replace(plan.workers, max_restarts=0),
        devices=[[torch.device("cpu")]],
        sync=True,
        link=LinkSpec("shm"),
        has_env_kwargs=True,  # so that it builds no env
    )
    try:
        with contextlib.closing(alone.start()) as run:
            run.wait_for_nodes()
    except CollectorError as error:
        log.warning(
            "%s is finished, but its weights were not compared, since policy_factory does not run on this host: %s",
            plan.publisher.path,
            summary(error),
        )
    else:
        plan.publisher.require_weights(_weights(plan.collect, built=run.policies.first))


@contextlib.contextmanager
def _ending_in_order_on_sigterm() -> Iterator[None]:
    """SLURM sends it on preemption and at the time limit, and then allows some seconds. A script's handler stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def end(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it may come again from a batch script
        sys.exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
