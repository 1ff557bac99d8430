"""Collect reinforcement-learning experience on a SLURM cluster, or on one machine."""

import importlib
from typing import TYPE_CHECKING, Any

from distcollect.collectors.classes import (
    DistributedDataCollector,
    DistributedSyncDataCollector,
    MultiaSyncDataCollector,
    MultiSyncDataCollector,
    RPCDataCollector,
    SyncDataCollector,
)
from distcollect.collectors.evaluator import Evaluator
from distcollect.data.specs import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    NonTensorSpec,
    OneHotDiscreteTensorSpec,
    TensorSpec,
    UnboundedContinuousTensorSpec,
)
from distcollect.envs.base import EnvBase
from distcollect.envs.check import check_env
from distcollect.envs.creator import EnvCreator
from distcollect.envs.libs.brax import BraxEnv
from distcollect.envs.libs.dm_control import DMControlEnv
from distcollect.envs.libs.envpool import MultiThreadedEnv
from distcollect.envs.libs.gym.backend import set_gym_backend
from distcollect.envs.libs.gym.wrapper import GymEnv, GymWrapper
from distcollect.envs.libs.jumanji import JumanjiEnv
from distcollect.envs.libs.pettingzoo.wrapper import PettingZooWrapper
from distcollect.envs.parallel import ParallelEnv
from distcollect.envs.serial import SerialEnv
from distcollect.launch.delayed import submitit_delayed_launcher
from distcollect.launch.options import add_slurm_argument
from distcollect.launch.parameters import DEFAULT_SLURM_CONF, DEFAULT_SLURM_CONF_MAIN
from distcollect.learner.normalisers import RewardScaler, RunningNorm
from distcollect.loop.random_actions import RandomPolicy
from distcollect.process.worker_info import get_worker_info
from distcollect.util.errors import LaunchError, WorkerError

if TYPE_CHECKING:
    from distcollect.collectors.record import record
    from distcollect.datasets.dataset import EpisodeDataset

__version__ = "0.2.0"

# TorchRL's current names.
Collector = SyncDataCollector
MultiSyncCollector = MultiSyncDataCollector
MultiAsyncCollector = MultiaSyncDataCollector
DistributedCollector = DistributedDataCollector
DistributedSyncCollector = DistributedSyncDataCollector
RPCCollector = RPCDataCollector

__all__ = [
    "DEFAULT_SLURM_CONF",
    "DEFAULT_SLURM_CONF_MAIN",
    "BinaryDiscreteTensorSpec",
    "BoundedTensorSpec",
    "BraxEnv",
    "Collector",
    "CompositeSpec",
    "DMControlEnv",
    "DiscreteTensorSpec",
    "DistributedCollector",
    "DistributedDataCollector",
    "DistributedSyncCollector",
    "DistributedSyncDataCollector",
    "EnvBase",
    "EnvCreator",
    "EpisodeDataset",
    "Evaluator",
    "GymEnv",
    "GymWrapper",
    "JumanjiEnv",
    "LaunchError",
    "MultiAsyncCollector",
    "MultiDiscreteTensorSpec",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiThreadedEnv",
    "MultiaSyncDataCollector",
    "NonTensorSpec",
    "OneHotDiscreteTensorSpec",
    "ParallelEnv",
    "PettingZooWrapper",
    "RPCCollector",
    "RPCDataCollector",
    "RandomPolicy",
    "RewardScaler",
    "RunningNorm",
    "SerialEnv",
    "SyncDataCollector",
    "TensorSpec",
    "UnboundedContinuousTensorSpec",
    "WorkerError",
    "add_slurm_argument",
    "check_env",
    "get_worker_info",
    "record",
    "set_gym_backend",
    "submitit_delayed_launcher",
]

#: They need pyarrow, which a run without a data set should not wait for, nor load into each of its processes.
_ON_FIRST_USE = {"record": "collectors.record", "EpisodeDataset": "datasets.dataset"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_FIRST_USE]
