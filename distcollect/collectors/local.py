"""The collectors for one machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType

from distcollect.batches.topology import Topology
from distcollect.collectors.base import BaseCollector
from distcollect.collectors.options import (
    CollectOptions,
    EnvSource,
    Keywords,
    PolicyOrWeights,
    PushOptions,
    WorkerOptions,
)
from distcollect.collectors.plan import Plan, entry_list, push_rule, worker_devices
from distcollect.collectors.surface import public_collector
from distcollect.data.specs import Device
from distcollect.envs.batch import as_factory
from distcollect.envs.creator import is_env, one_each
from distcollect.launch.local import LocalLauncher
from distcollect.node.in_process import InProcessPool
from distcollect.policy.actor import Policy
from distcollect.process.hardware import parse_device, require_device
from distcollect.supervise.fleet import Fleet, name_worker
from distcollect.transport.messages import Event, LinkSpec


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
        device: Device = "cpu",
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
        options = CollectOptions.take(locals())
        [entry] = one_each("create_env_fn", create_env_fn, 1)
        policy_device = require_device("device", parse_device("device", device))
        is_built = is_env(as_factory(entry))
        if is_built and create_env_kwargs:
            raise ValueError("create_env_kwargs needs a factory as create_env_fn, not an env that is already built")
        plan = Plan(
            entries=[(lambda: entry) if is_built else entry],
            devices=[[policy_device]],
            topology=Topology(
                workers_per_node=1, nodes_share_batches=True, workers_share_batches=True, leading_shape=()
            ),
            collect=options,
        )
        super().__init__(plan=plan, make_pool=lambda emit: InProcessPool(emit=emit, device=policy_device))


class _MultiCollector(BaseCollector):
    """Each worker is a node of its own, which the learner supervises directly, over shared memory."""

    def __init__(self, *, arguments: Mapping[str, Any], sync: bool) -> None:
        entries = entry_list(arguments["create_env_fn"])
        options, workers = CollectOptions.take(arguments), WorkerOptions.take(arguments)
        if arguments["storing_devices"] is not None:
            options = replace(options, storing_device=_one_storing_device(arguments, len(entries)))
        devices = worker_devices(device=arguments["device"], devices=arguments["devices"], count=len(entries))
        plan = Plan(
            entries=entries,
            devices=[[require_device("device", device)] for device in devices],
            topology=Topology(
                workers_per_node=1,
                nodes_share_batches=sync,
                workers_share_batches=True,
                leading_shape=(len(entries),) if sync else (),
            ),
            collect=options,
            workers=workers,
            push_rule=push_rule(PushOptions.take(arguments)),
            link=LinkSpec("shm"),
        )

        def make_pool(emit: Callable[[Event], None]) -> Fleet:
            return Fleet(
                launcher=LocalLauncher(None),
                emit=emit,
                name_of=name_worker,
                max_restarts=workers.max_restarts,
                startup_timeout=workers.startup_timeout,
            )

        super().__init__(plan=plan, make_pool=make_pool)


def _one_storing_device(arguments: Mapping[str, Any], workers: int) -> Device:
    given = arguments["storing_devices"]
    devices = {parse_device("storing_devices", each) for each in one_each("storing_devices", given, workers)}
    if arguments["storing_device"] != CollectOptions.storing_device:
        devices.add(parse_device("storing_device", arguments["storing_device"]))
    if len(devices) > 1:
        raise ValueError(f"batches are delivered on one device, so give one, not storing_devices={given!r}")
    return devices.pop()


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
        device: Device | Sequence[Device] = None,
        devices: Device | Sequence[Device] = None,
        storing_devices: Device | Sequence[Device] = None,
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
        super().__init__(arguments=locals(), sync=True)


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
        device: Device | Sequence[Device] = None,
        devices: Device | Sequence[Device] = None,
        storing_devices: Device | Sequence[Device] = None,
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
        super().__init__(arguments=locals(), sync=False)
