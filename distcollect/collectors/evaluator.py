"""Evaluation beside training: rounds of whole episodes, on workers of their own."""

from __future__ import annotations

import collections
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import nn

from distcollect.arguments.options import (
    ClusterOptions,
    CollectOptions,
    EnvSource,
    Keywords,
    PolicyOrWeights,
    WorkerOptions,
)
from distcollect.arguments.surface import public_collector
from distcollect.batches.starts import Starts
from distcollect.batches.task_list import list_tasks
from distcollect.batches.tasks import Tasks, have_env_kwargs, own_copy
from distcollect.collectors.cluster import ClusterPlan, node_devices
from distcollect.collectors.plan import entry_list
from distcollect.data.specs import Device
from distcollect.data.weights import Snapshot
from distcollect.learner.run import Run, close_when_dropped
from distcollect.policy.actor import Policy
from distcollect.process.hardware import start_thread
from distcollect.transport.messages import LinkSpec
from distcollect.util import checks
from distcollect.util.errors import LaunchError

_Weights: TypeAlias = nn.Module | Mapping[str, Any] | TensorDictBase | None
_DEFAULT_EPISODES = 10
_MOST_TASKS = 100_000


@public_collector
class Evaluator:
    """Plays rounds of whole episodes on workers of its own. Every round plays the same starts.

    A round's result is a dict with `returns` and `lengths`, which are lists in the order of the episodes, and with
    `mean_return`, `episodes` as from `pop_episodes`, the `batch`, and the `tag` that the round was given. Its
    `same_starts` says whether every episode began with the same observation as in the first round. That is None if
    `exclude_keys` leaves no observation at the root.

    With the default `exploration_type` the policy acts in eval mode, and your own object keeps its mode. A policy that
    calls `sample()` itself still samples. Unlike a collector's, the seed is the same on every rank.

    Args:
        create_env_fn: A function or class that makes an env, or a `SerialEnv` or `ParallelEnv` that has not been used.
            A list of them gives one node for each. If they differ, they take a round's groups of episodes in turn.
        episodes: The number of episodes in a round, unless `tasks` is given.
        tasks: A dict for each episode of a round, as for a collector. There may be 100,000 at most.
        seed: Seeds the envs and the policy's sampling, alike in every round.
        log_dir: A folder that the nodes share. The evaluator's own folder is made in `evaluation` inside it.

    Example:
        >>> import torch
        >>> from distcollect import Evaluator, GymEnv
        >>> with Evaluator(lambda: GymEnv("CartPole-v1"), torch.nn.Linear(4, 2), episodes=3) as evaluator:
        ...     first, second = evaluator.evaluate(), evaluator.evaluate()
        >>> len(first["returns"]), first["returns"] == second["returns"]
        (3, True)
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: PolicyOrWeights | None = None,
        *,
        episodes: int = _DEFAULT_EPISODES,
        tasks: Iterable[Keywords] | None = None,
        seed: int | None = 0,
        exploration_type: InteractionType | str | None = "deterministic",
        launcher: str = "mp",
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
    ) -> None:
        arguments, episodes, starts = locals(), checks.integer("episodes", episodes, 1), Starts()
        listed = None if tasks is None else _list_tasks(tasks, episodes=episodes)
        size, endless = (episodes, None) if listed is None else (len(listed), itertools.cycle(listed))
        entries = entry_list(create_env_fn if isinstance(create_env_fn, list | tuple) else [create_env_fn])
        cluster = ClusterOptions.take(arguments)
        plan = ClusterPlan(
            entries=entries,
            collect=CollectOptions.take({**arguments, "trajs_per_batch": size, "tasks": endless}),
            workers=WorkerOptions.take(arguments),
            # A folder of its own, so that `distcollect status` goes on showing the training run.
            cluster=replace(cluster, log_dir=Path(cluster.log_dir, "evaluation")),
            devices=node_devices(cluster, nodes=len(entries)),
            sync=True,
            link=LinkSpec(cluster.backend),
            starts=starts,
            has_env_kwargs=have_env_kwargs(listed),
        )
        run = plan.start()
        #: The folder with the evaluator's status, job files and node logs.
        self.run_dir = run.folder
        self._rounds = _Rounds(run, starts)
        #: The submitted rounds that `poll` has not returned, oldest first.
        self._submitted: collections.deque[_Round] = collections.deque()
        close_when_dropped(self, self._rounds.close)

    def evaluate(self, weights: _Weights = None) -> dict[str, Any]:
        """Play a round, after those that were submitted before, and wait for its result.

        Args:
            weights: A module, a state dict or a TensorDict. None takes the policy's own weights as they are now.
        """
        own = self._rounds.add(weights, tag=None)
        self._rounds.wait_for(own, seconds=math.inf)
        assert own.result is not None
        return own.result

    def submit(self, weights: _Weights = None, tag: Any = None) -> None:
        """Copy the weights for a round, and return at once. Rounds are played in the order of their submission.

        Each waiting round holds its copy, so check `pending` before you submit more.

        Args:
            weights: As for `evaluate`.
            tag: Comes back with the result. The number of frames so far is a usual one.
        """
        self._submitted.append(self._rounds.add(weights, tag=tag))

    def poll(self, timeout: float | None = 0) -> dict[str, Any] | None:
        """The result of the oldest submitted round, once only. None if it has not finished, or if there is none.

        Args:
            timeout: How many seconds to wait for it. None waits until it has finished.
        """
        seconds = checks.timeout(timeout)
        if self._submitted and self._rounds.wait_for(self._submitted[0], seconds=seconds):
            return self._submitted.popleft().result
        return None

    @property
    def pending(self) -> int:
        """The number of submitted rounds that `poll` has not returned."""
        return len(self._submitted)

    def shutdown(self) -> None:
        """End the workers and jobs, and drop the rounds that have not finished.

        It also happens at the end of a `with` block, on an error, when the evaluator is dropped, and at exit.
        """
        self._rounds.close()
        self._submitted = collections.deque(each for each in self._submitted if each.result is not None)

    def __enter__(self) -> Evaluator:
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        self.shutdown()


def _list_tasks(tasks: Iterable[Keywords], *, episodes: int) -> list[Keywords]:
    given = list_tasks(tasks, most=_MOST_TASKS, what="the episodes of one round")
    listed = [own_copy(task, task_id) for task_id, task in enumerate(given)]
    if episodes not in (_DEFAULT_EPISODES, len(listed)):
        raise ValueError(f"a round has an episode for each of the {len(listed)} tasks: leave out episodes={episodes}")
    # These check them before any job is submitted.
    if batch := Tasks(listed, batch_size=len(listed)).draw():
        batch.groups(len(batch))
    return listed


@dataclass(kw_only=True)
class _Round:
    """The weights to play with, until there is a result."""

    weights: Snapshot
    tag: Any
    result: dict[str, Any] | None = None


class _Rounds:
    """Plays the rounds in a thread, so that the next one begins while the user trains."""

    def __init__(self, run: Run, starts: Starts) -> None:
        self._run, self._versions, self._starts = run, run.versions, starts
        self._changed = threading.Condition()
        self._waiting: collections.deque[_Round] = collections.deque()
        #: Why no more rounds are played.
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._play, name="distcollect-evaluator", daemon=True)
        try:
            start_thread(self._thread)
        except LaunchError as error:
            run.close(error)
            raise

    def add(self, weights: _Weights, *, tag: Any) -> _Round:
        if self._error is not None:
            raise self._error
        new = _Round(weights=self._versions.set_aside(weights), tag=tag)
        with self._changed:
            self._waiting.append(new)
            self._changed.notify_all()
        return new

    def wait_for(self, awaited: _Round, *, seconds: float) -> bool:
        """Whether the round finished in time. It raises what keeps the round from ever finishing."""
        with self._changed:
            timeout = None if seconds == math.inf else seconds
            self._changed.wait_for(lambda: awaited.result is not None or self._error is not None, timeout)
            if awaited.result is None and self._error is not None:
                raise self._error
            return awaited.result is not None

    def _play(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._error is not None)
                    if self._error is not None:
                        return
                    current = self._waiting.popleft()
                self._play_round(current)
                del current  # don't hold its batch while idle
        except BaseException as error:
            self._run.close()
            self._stop(error)

    def _play_round(self, current: _Round) -> None:
        self._versions.push_snapshot(current.weights)
        current.weights = {}
        batch = self._run.deliver(self._run.collect(deadline=math.inf))
        episodes = self._run.pop_episodes()
        returns = [episode["return"] for episode in episodes]
        with self._changed, np.errstate(all="ignore"):
            current.result = {
                "returns": returns,
                "lengths": [episode["length"] for episode in episodes],
                "mean_return": np.mean(returns, axis=0).tolist(),
                "episodes": episodes,
                "same_starts": self._starts.are_same,
                "batch": batch,
                "tag": current.tag,
            }
            self._changed.notify_all()

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._waiting.clear()
            self._changed.notify_all()

    def close(self) -> None:
        self._stop(RuntimeError("the evaluator has been shut down"))
        self._run.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()
