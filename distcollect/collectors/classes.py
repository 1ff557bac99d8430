"""The public collector classes. Each only names its arguments, and chooses a plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch.distributed import ProcessGroup

from distcollect.arguments.options import (
    ClusterOptions,
    CollectOptions,
    EnvSource,
    Keywords,
    PolicyOrWeights,
    PushOptions,
    WorkerOptions,
)
from distcollect.arguments.surface import public_collector
from distcollect.collectors.base import BaseCollector
from distcollect.collectors.cluster import ClusterPlan
from distcollect.collectors.local import InProcessPlan, LocalPlan
from distcollect.data.specs import Device
from distcollect.learner.versions import PushRule
from distcollect.policy.actor import Policy
from distcollect.transport.messages import LinkSpec
from distcollect.util import checks


@public_collector
class SyncDataCollector(BaseCollector):
    """Collects in this process, where a debugger works. A batch has the env's batch dimensions, and then time.

    Args:
        create_env_fn: A function or class that makes an env, or the env itself.
        device: Where the policy runs.

    Example:
        >>> from distcollect import GymEnv, SyncDataCollector
        >>> collector = SyncDataCollector(GymEnv("CartPole-v1"), frames_per_batch=100, total_frames=200)
        >>> [list(batch["observation"].shape) for batch in collector]
        [[100, 4], [100, 4]]
    """

    def __init__(
        self,
        create_env_fn: Any,
        policy: PolicyOrWeights | None = None,
        *,
        frames_per_batch: int | None = CollectOptions.frames_per_batch,
        trajs_per_batch: int | None = CollectOptions.trajs_per_batch,
        traj_format: str = CollectOptions.traj_format,
        tasks: Iterable[Keywords] | None = CollectOptions.tasks,
        policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
        inference: str = CollectOptions.inference,
        max_inference_rows: int | None = CollectOptions.max_inference_rows,
        action_chunk: int | None = CollectOptions.action_chunk,
        device: Device = "cpu",
        process_group: ProcessGroup | None = CollectOptions.process_group,
        total_frames: int | float | None = CollectOptions.total_frames,
        seed: int | None = CollectOptions.seed,
        max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
        init_random_frames: int | float | None = CollectOptions.init_random_frames,
        reset_at_each_iter: bool = CollectOptions.reset_at_each_iter,
        split_trajs: bool | None = CollectOptions.split_trajs,
        exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
        postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
        exploration_type: InteractionType | str | None = CollectOptions.exploration_type,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
        storing_device: Device = CollectOptions.storing_device,
        exploration_mode: InteractionType | str | None = CollectOptions.exploration_mode,
        reset_when_done: bool = CollectOptions.reset_when_done,
    ) -> None:
        super().__init__(locals(), InProcessPlan.of)


class _MultiCollector(BaseCollector):
    """The two Multi classes take the same arguments."""

    _sync: bool

    def __init__(
        self,
        create_env_fn: Sequence[EnvSource],
        policy: PolicyOrWeights | None = None,
        *,
        frames_per_batch: int | None = CollectOptions.frames_per_batch,
        trajs_per_batch: int | None = CollectOptions.trajs_per_batch,
        traj_format: str = CollectOptions.traj_format,
        tasks: Iterable[Keywords] | None = CollectOptions.tasks,
        policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
        inference: str = CollectOptions.inference,
        max_inference_rows: int | None = CollectOptions.max_inference_rows,
        action_chunk: int | None = CollectOptions.action_chunk,
        device: Device | Sequence[Device] = None,
        devices: Device | Sequence[Device] = None,
        storing_devices: Device | Sequence[Device] = None,
        process_group: ProcessGroup | None = CollectOptions.process_group,
        total_frames: int | float | None = CollectOptions.total_frames,
        seed: int | None = CollectOptions.seed,
        max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
        init_random_frames: int | float | None = CollectOptions.init_random_frames,
        reset_at_each_iter: bool = CollectOptions.reset_at_each_iter,
        split_trajs: bool | None = CollectOptions.split_trajs,
        exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
        postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
        exploration_type: InteractionType | str | None = CollectOptions.exploration_type,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
        storing_device: Device = CollectOptions.storing_device,
        update_after_each_batch: bool = PushOptions.update_after_each_batch,
        max_weight_update_interval: int | None = PushOptions.max_weight_update_interval,
        max_policy_lag: int | None = WorkerOptions.max_policy_lag,
        interchangeable: bool = WorkerOptions.interchangeable,
        max_restarts: int = WorkerOptions.max_restarts,
        on_env_error: str = WorkerOptions.on_env_error,
        heartbeat_timeout: float = WorkerOptions.heartbeat_timeout,
        step_timeout: float | str | None = WorkerOptions.step_timeout,
        fragment_timeout: float | None = WorkerOptions.fragment_timeout,
        startup_timeout: float = WorkerOptions.startup_timeout,
        exploration_mode: InteractionType | str | None = CollectOptions.exploration_mode,
        reset_when_done: bool = CollectOptions.reset_when_done,
    ) -> None:
        super().__init__(locals(), functools.partial(LocalPlan.of, sync=self._sync))


@public_collector
class MultiSyncDataCollector(_MultiCollector):
    """Collects in one local process for each factory. Every batch has a row for each of them.

    Args:
        create_env_fn: A list with one entry for each worker: a function or class that makes an env, or a `SerialEnv` or
            `ParallelEnv` that has not been used.
        device: Where the policy runs: one device, or one for each worker. None means the CPU.
        devices: TorchRL 0.2's name for `device`.
        storing_devices: TorchRL 0.2's name for `storing_device`. All its entries must be the same.

    Example:
        >>> from distcollect import GymEnv, MultiSyncDataCollector
        >>> with MultiSyncDataCollector([lambda: GymEnv("CartPole-v1")] * 2, frames_per_batch=100) as collector:
        ...     print(next(collector).shape)
        torch.Size([2, 50])
    """

    _sync = True


@public_collector
class MultiaSyncDataCollector(_MultiCollector):
    """Collects in one local process for each factory. Each batch is the fragment of whichever one is ready.

    Args:
        create_env_fn: A list with one entry for each worker: a function or class that makes an env, or a `SerialEnv` or
            `ParallelEnv` that has not been used.
        device: Where the policy runs: one device, or one for each worker. None means the CPU.
        devices: TorchRL 0.2's name for `device`.
        storing_devices: TorchRL 0.2's name for `storing_device`. All its entries must be the same.

    Example:
        >>> from distcollect import GymEnv, MultiaSyncDataCollector
        >>> with MultiaSyncDataCollector([lambda: GymEnv("CartPole-v1")] * 2, frames_per_batch=100) as collector:
        ...     print(next(collector).shape)
        torch.Size([100])
    """

    _sync = False


@public_collector
class DistributedDataCollector(BaseCollector):
    """Collects on one node for each factory, and streams the batches back over torch.distributed.

    Args:
        create_env_fn: A list with one entry for each node: a function or class that makes an env, or a `SerialEnv` or
            `ParallelEnv` that has not been used.

    Example:
        >>> from distcollect import DistributedDataCollector, GymEnv
        >>> factories = [lambda: GymEnv("CartPole-v1")] * 2
        >>> with DistributedDataCollector(factories, frames_per_batch=100, sync=True, launcher="mp") as collector:
        ...     print(next(collector).shape)
        torch.Size([2, 50])
    """

    def __init__(
        self,
        create_env_fn: Sequence[EnvSource],
        policy: PolicyOrWeights | None = None,
        *,
        frames_per_batch: int | None = CollectOptions.frames_per_batch,
        trajs_per_batch: int | None = CollectOptions.trajs_per_batch,
        traj_format: str = CollectOptions.traj_format,
        tasks: Iterable[Keywords] | None = CollectOptions.tasks,
        policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
        inference: str = CollectOptions.inference,
        max_inference_rows: int | None = CollectOptions.max_inference_rows,
        action_chunk: int | None = CollectOptions.action_chunk,
        sync: bool = ClusterOptions.sync,
        backend: str = ClusterOptions.backend,
        process_group: ProcessGroup | None = CollectOptions.process_group,
        total_frames: int | float | None = CollectOptions.total_frames,
        seed: int | None = CollectOptions.seed,
        max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
        init_random_frames: int | float | None = CollectOptions.init_random_frames,
        reset_at_each_iter: bool = CollectOptions.reset_at_each_iter,
        split_trajs: bool | None = CollectOptions.split_trajs,
        exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
        postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
        exploration_type: InteractionType | str | None = CollectOptions.exploration_type,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
        storing_device: Device = CollectOptions.storing_device,
        update_after_each_batch: bool = PushOptions.update_after_each_batch,
        max_weight_update_interval: int | None = PushOptions.max_weight_update_interval,
        max_policy_lag: int | None = WorkerOptions.max_policy_lag,
        interchangeable: bool = WorkerOptions.interchangeable,
        max_restarts: int = WorkerOptions.max_restarts,
        on_env_error: str = WorkerOptions.on_env_error,
        heartbeat_timeout: float = WorkerOptions.heartbeat_timeout,
        step_timeout: float | str | None = WorkerOptions.step_timeout,
        fragment_timeout: float | None = WorkerOptions.fragment_timeout,
        startup_timeout: float = WorkerOptions.startup_timeout,
        num_workers_per_collector: int = ClusterOptions.num_workers_per_collector,
        collector_class: type | str | None = ClusterOptions.collector_class,
        collector_kwargs: Keywords | Sequence[Keywords] | None = ClusterOptions.collector_kwargs,
        launcher: str = ClusterOptions.launcher,
        slurm_kwargs: Keywords | None = ClusterOptions.slurm_kwargs,
        handover: bool = ClusterOptions.handover,
        min_nodes: int | None = ClusterOptions.min_nodes,
        compression: str | None = ClusterOptions.compression,
        tcp_port: int | str | None = ClusterOptions.tcp_port,
        master_addr: str | None = ClusterOptions.master_addr,
        log_dir: str | os.PathLike[str] = ClusterOptions.log_dir,
        run_name: str | None = ClusterOptions.run_name,
        forward_logs: bool = ClusterOptions.forward_logs,
        exploration_mode: InteractionType | str | None = CollectOptions.exploration_mode,
        reset_when_done: bool = CollectOptions.reset_when_done,
    ) -> None:
        super().__init__(locals(), ClusterPlan.of)


@public_collector
class DistributedSyncDataCollector(BaseCollector):
    """A `DistributedDataCollector` for on-policy training: every node is in each batch, and pushes are automatic.

    Args:
        create_env_fn: A list with one entry for each node: a function or class that makes an env, or a `SerialEnv` or
            `ParallelEnv` that has not been used.
        update_interval: The weights are pushed before each batch whose number is a multiple of this.

    Example:
        >>> import torch
        >>> from distcollect import DistributedSyncDataCollector, GymEnv
        >>> factories, policy = [lambda: GymEnv("CartPole-v1")] * 2, torch.nn.Linear(4, 2)
        >>> collector = DistributedSyncDataCollector(
        ...     factories, policy, frames_per_batch=100, total_frames=300, launcher="mp"
        ... )
        >>> [batch["collector", "policy_version"].unique().tolist() for batch in collector]
        [[0], [1], [2]]
    """

    def __init__(
        self,
        create_env_fn: Sequence[EnvSource],
        policy: PolicyOrWeights | None = None,
        *,
        frames_per_batch: int | None = CollectOptions.frames_per_batch,
        trajs_per_batch: int | None = CollectOptions.trajs_per_batch,
        traj_format: str = CollectOptions.traj_format,
        tasks: Iterable[Keywords] | None = CollectOptions.tasks,
        policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
        inference: str = CollectOptions.inference,
        max_inference_rows: int | None = CollectOptions.max_inference_rows,
        action_chunk: int | None = CollectOptions.action_chunk,
        backend: str = ClusterOptions.backend,
        update_interval: int = 1,
        process_group: ProcessGroup | None = CollectOptions.process_group,
        total_frames: int | float | None = CollectOptions.total_frames,
        seed: int | None = CollectOptions.seed,
        max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
        init_random_frames: int | float | None = CollectOptions.init_random_frames,
        reset_at_each_iter: bool = CollectOptions.reset_at_each_iter,
        split_trajs: bool | None = CollectOptions.split_trajs,
        exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
        postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
        exploration_type: InteractionType | str | None = CollectOptions.exploration_type,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
        storing_device: Device = CollectOptions.storing_device,
        max_policy_lag: int | None = WorkerOptions.max_policy_lag,
        interchangeable: bool = WorkerOptions.interchangeable,
        max_restarts: int = WorkerOptions.max_restarts,
        on_env_error: str = WorkerOptions.on_env_error,
        heartbeat_timeout: float = WorkerOptions.heartbeat_timeout,
        step_timeout: float | str | None = WorkerOptions.step_timeout,
        fragment_timeout: float | None = WorkerOptions.fragment_timeout,
        startup_timeout: float = WorkerOptions.startup_timeout,
        num_workers_per_collector: int = ClusterOptions.num_workers_per_collector,
        collector_class: type | str | None = ClusterOptions.collector_class,
        collector_kwargs: Keywords | Sequence[Keywords] | None = ClusterOptions.collector_kwargs,
        launcher: str = ClusterOptions.launcher,
        slurm_kwargs: Keywords | None = ClusterOptions.slurm_kwargs,
        handover: bool = ClusterOptions.handover,
        min_nodes: int | None = ClusterOptions.min_nodes,
        compression: str | None = ClusterOptions.compression,
        tcp_port: int | str | None = ClusterOptions.tcp_port,
        master_addr: str | None = ClusterOptions.master_addr,
        log_dir: str | os.PathLike[str] = ClusterOptions.log_dir,
        run_name: str | None = ClusterOptions.run_name,
        forward_logs: bool = ClusterOptions.forward_logs,
        exploration_mode: InteractionType | str | None = CollectOptions.exploration_mode,
        reset_when_done: bool = CollectOptions.reset_when_done,
    ) -> None:
        super().__init__(locals(), _plan_with_automatic_pushes)


def _plan_with_automatic_pushes(arguments: Keywords) -> ClusterPlan:
    push_rule = PushRule(every=checks.integer("update_interval", arguments["update_interval"], 1))
    return replace(ClusterPlan.of(arguments), sync=True, push_rule=push_rule)


@public_collector
class RPCDataCollector(BaseCollector):
    """A `DistributedDataCollector` whose data goes over torch.distributed.rpc. A process can have one at a time.

    Args:
        create_env_fn: A list with one entry for each node: a function or class that makes an env, or a `SerialEnv` or
            `ParallelEnv` that has not been used.
        visible_devices: Where the policy runs on each node, unless `collector_kwargs` says so.
        tensorpipe_options: Keyword arguments for torch's `TensorPipeRpcBackendOptions`, less `_transports` and
            `_channels`, which would open ports.

    Example:
        >>> from distcollect import GymEnv, RPCDataCollector
        >>> factories = [lambda: GymEnv("CartPole-v1")] * 2
        >>> with RPCDataCollector(factories, frames_per_batch=100, launcher="mp") as collector:
        ...     print(next(collector).shape)
        torch.Size([100])
    """

    def __init__(
        self,
        create_env_fn: Sequence[EnvSource],
        policy: PolicyOrWeights | None = None,
        *,
        frames_per_batch: int | None = CollectOptions.frames_per_batch,
        trajs_per_batch: int | None = CollectOptions.trajs_per_batch,
        traj_format: str = CollectOptions.traj_format,
        tasks: Iterable[Keywords] | None = CollectOptions.tasks,
        policy_factory: Callable[[], Policy] | None = CollectOptions.policy_factory,
        inference: str = CollectOptions.inference,
        max_inference_rows: int | None = CollectOptions.max_inference_rows,
        action_chunk: int | None = CollectOptions.action_chunk,
        sync: bool = ClusterOptions.sync,
        visible_devices: Device | Sequence[Device] = None,
        tensorpipe_options: Keywords | None = None,
        process_group: ProcessGroup | None = CollectOptions.process_group,
        total_frames: int | float | None = CollectOptions.total_frames,
        seed: int | None = CollectOptions.seed,
        max_frames_per_traj: int | None = CollectOptions.max_frames_per_traj,
        init_random_frames: int | float | None = CollectOptions.init_random_frames,
        reset_at_each_iter: bool = CollectOptions.reset_at_each_iter,
        split_trajs: bool | None = CollectOptions.split_trajs,
        exclude_keys: Iterable[str | tuple[str, ...]] | None = CollectOptions.exclude_keys,
        postproc: Callable[[TensorDictBase], Any] | None = CollectOptions.postproc,
        exploration_type: InteractionType | str | None = CollectOptions.exploration_type,
        create_env_kwargs: Keywords | Sequence[Keywords] | None = CollectOptions.create_env_kwargs,
        storing_device: Device = CollectOptions.storing_device,
        update_after_each_batch: bool = PushOptions.update_after_each_batch,
        max_weight_update_interval: int | None = PushOptions.max_weight_update_interval,
        max_policy_lag: int | None = WorkerOptions.max_policy_lag,
        interchangeable: bool = WorkerOptions.interchangeable,
        max_restarts: int = WorkerOptions.max_restarts,
        on_env_error: str = WorkerOptions.on_env_error,
        heartbeat_timeout: float = WorkerOptions.heartbeat_timeout,
        step_timeout: float | str | None = WorkerOptions.step_timeout,
        fragment_timeout: float | None = WorkerOptions.fragment_timeout,
        startup_timeout: float = WorkerOptions.startup_timeout,
        num_workers_per_collector: int = ClusterOptions.num_workers_per_collector,
        collector_class: type | str | None = ClusterOptions.collector_class,
        collector_kwargs: Keywords | Sequence[Keywords] | None = ClusterOptions.collector_kwargs,
        launcher: str = ClusterOptions.launcher,
        slurm_kwargs: Keywords | None = ClusterOptions.slurm_kwargs,
        handover: bool = ClusterOptions.handover,
        min_nodes: int | None = ClusterOptions.min_nodes,
        compression: str | None = ClusterOptions.compression,
        tcp_port: int | str | None = ClusterOptions.tcp_port,
        master_addr: str | None = ClusterOptions.master_addr,
        log_dir: str | os.PathLike[str] = ClusterOptions.log_dir,
        run_name: str | None = ClusterOptions.run_name,
        forward_logs: bool = ClusterOptions.forward_logs,
        exploration_mode: InteractionType | str | None = CollectOptions.exploration_mode,
        reset_when_done: bool = CollectOptions.reset_when_done,
    ) -> None:
        super().__init__(locals(), _plan_over_rpc)


def _plan_over_rpc(arguments: Keywords) -> ClusterPlan:
    options = checks.optional_mapping("tensorpipe_options", arguments["tensorpipe_options"])
    return replace(ClusterPlan.of(arguments), link=LinkSpec("rpc", dict(options or {})))
