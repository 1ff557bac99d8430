"""What each of the two nodes, or processes, runs."""

from dataclasses import dataclass

import gymnasium
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import distcollect as dc

NODES = 2


@dataclass(frozen=True)
class Workload:
    name: str
    env_id: str
    envs: int
    steps: int
    mlp: tuple[int, int] | None = None  # its inputs and outputs; random actions without it
    envpool: bool = False

    @property
    def frames(self):
        return self.envs * self.steps

    def plain_env(self):
        if self.env_id.startswith("ALE/"):
            return gymnasium.make(f"ale_py:{self.env_id}", frameskip=1)
        return gymnasium.make(self.env_id)

    def pool(self):
        import envpool

        return envpool.make(self.env_id, "gymnasium", num_envs=self.envs, num_threads=1)

    def our_env(self):
        if self.envpool:
            return dc.MultiThreadedEnv(self.envs, self.env_id)
        return dc.GymEnv(self.env_id) if self.envs == 1 else dc.SerialEnv(self.envs, dc.GymEnv, {"name": self.env_id})

    def policy(self):
        if self.mlp is None:
            return None
        torch.manual_seed(0)
        inputs, outputs = self.mlp
        net = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
        net = net.double() if "Cheetah" in self.env_id else net  # its observations are float64
        return TensorDictModule(net, ["observation"], ["action"])

    def collector(self, cls=dc.DistributedDataCollector, **options):
        sync = options.get("sync", False)
        options = {"launcher": "mp", "frames_per_batch": self.frames * (NODES if sync else 1), **options}
        return cls([self.our_env] * NODES, self.policy(), **options)


WORKLOADS = {
    "cartpole": Workload("CartPole, 1 env, random", "CartPole-v1", 1, 2000),
    "cartpole-mlp": Workload("CartPole, 16 envs, MLP", "CartPole-v1", 16, 128, (4, 2)),
    "cheetah": Workload("HalfCheetah, 16 envs, MLP", "HalfCheetah-v5", 16, 64, (17, 6)),
    "pong": Workload("Pong, 1 env, raw pixels", "ALE/Pong-v5", 1, 400),
    "pool-pong": Workload("EnvPool Pong, 8 envs", "Pong-v5", 8, 128, envpool=True),
    "pool-cartpole": Workload("EnvPool CartPole, 256 envs, MLP", "CartPole-v1", 256, 128, (4, 2), envpool=True),
}
