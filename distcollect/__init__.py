"""Collect reinforcement-learning experience on a SLURM cluster, or on one machine."""

from distcollect.collectors.distributed import DistributedDataCollector, DistributedSyncDataCollector, RPCDataCollector
from distcollect.collectors.local import MultiaSyncDataCollector, MultiSyncDataCollector, SyncDataCollector
from distcollect.delayed import submitit_delayed_launcher
from distcollect.envs.base import EnvBase
from distcollect.envs.brax import BraxEnv
from distcollect.envs.check import check_env
from distcollect.envs.creator import EnvCreator
from distcollect.envs.dm_control import DMControlEnv
from distcollect.envs.envpool import MultiThreadedEnv
from distcollect.envs.gym import GymEnv, GymWrapper
from distcollect.envs.gym_backend import set_gym_backend
from distcollect.envs.jumanji import JumanjiEnv
from distcollect.envs.parallel import ParallelEnv
from distcollect.envs.serial import SerialEnv
from distcollect.errors import LaunchError, WorkerError
from distcollect.launch.parameters import DEFAULT_SLURM_CONF, DEFAULT_SLURM_CONF_MAIN
from distcollect.policies import RandomPolicy
from distcollect.specs import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    MultiDiscreteTensorSpec,
    NonTensorSpec,
    OneHotDiscreteTensorSpec,
    UnboundedContinuousTensorSpec,
)

__version__ = "0.1.0"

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
    "RPCCollector",
    "RPCDataCollector",
    "RandomPolicy",
    "SerialEnv",
    "SyncDataCollector",
    "UnboundedContinuousTensorSpec",
    "WorkerError",
    "check_env",
    "set_gym_backend",
    "submitit_delayed_launcher",
]
