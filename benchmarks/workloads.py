"""What each of the two nodes, or processes, runs."""

from dataclasses import dataclass
from importlib import import_module

import gymnasium
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

import distcollect as dc

NODES = 2


class SmallCNN(nn.Sequential):
    def __init__(self):
        convolutions = nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()
        super().__init__(*convolutions, nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, 6))

    def forward(self, frames):
        return super().forward(frames / 255)


def compiled_actor(net):
    from torchrl.modules import ProbabilisticActor, TanhNormal

    module = TensorDictModule(nn.Sequential(net, NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return torch.compile(ProbabilisticActor(module, in_keys=["loc", "scale"], distribution_class=TanhNormal))


@dataclass(frozen=True)
class Workload:
    name: str
    env_id: str
    envs: int
    steps: int
    mlp: tuple[int, int] | None = None  # its inputs and outputs; random actions without it
    envpool: bool = False
    agents: bool = False  # whether `env_id` is a module of mpe2, whose agents are all in the group "agent"
    stacked: bool = False  # whether the game gives four preprocessed frames to a small CNN
    compiled: bool = False  # whether the MLP is in TorchRL's ProbabilisticActor, compiled, and pushed on each batch
    exclude_keys: tuple = ()

    @property
    def frames(self):
        return self.envs * self.steps

    def plain_env(self):
        if self.agents:
            return import_module(f"mpe2.{self.env_id}").parallel_env()
        if self.env_id.startswith("ALE/"):
            env, wrappers = gymnasium.make(f"ale_py:{self.env_id}", frameskip=1), gymnasium.wrappers
            return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4) if self.stacked else env
        return gymnasium.make(self.env_id)

    def pool(self, **options):
        import envpool

        return envpool.make(self.env_id, "gymnasium", num_envs=self.envs, num_threads=1, **options)

    def our_env(self):
        if self.agents or self.stacked:
            return self.plain_env() if self.envs == 1 else dc.SerialEnv(self.envs, self.plain_env)
        if self.envpool:
            return dc.MultiThreadedEnv(self.envs, self.env_id)
        return dc.GymEnv(self.env_id) if self.envs == 1 else dc.SerialEnv(self.envs, dc.GymEnv, {"name": self.env_id})

    def policy(self):
        torch.manual_seed(0)
        if self.stacked:
            return TensorDictModule(SmallCNN(), ["observation"], ["action"])
        if self.mlp is None:
            return None
        inputs, outputs = self.mlp
        net = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
        net = net.double() if "Cheetah" in self.env_id else net  # its observations are float64
        if self.compiled:
            return compiled_actor(net)
        group = ("agent",) if self.agents else ()
        return TensorDictModule(net, [(*group, "observation")], [(*group, "action")])

    def collector(self, cls=dc.DistributedDataCollector, **options):
        sync = options.get("sync", False)
        options = {"launcher": "mp", "frames_per_batch": self.frames * (NODES if sync else 1), **options}
        options |= {"exclude_keys": self.exclude_keys, "update_after_each_batch": self.compiled}
        return cls([self.our_env] * NODES, self.policy(), **options)


WORKLOADS = {
    "cartpole": Workload("CartPole, 1 env, random", "CartPole-v1", 1, 2000),
    "cartpole-mlp": Workload("CartPole, 16 envs, MLP", "CartPole-v1", 16, 128, (4, 2)),
    "cheetah": Workload("HalfCheetah, 16 envs, MLP", "HalfCheetah-v5", 16, 64, (17, 6)),
    "pong": Workload("Pong, 1 env, raw pixels", "ALE/Pong-v5", 1, 400),
    "pong-once": Workload(
        "The same, without `next`'s pixels", "ALE/Pong-v5", 1, 400, exclude_keys=(("next", "pixels"),)
    ),
    "pong-cnn": Workload("Pong, 8 envs, 4 preprocessed frames, CNN", "ALE/Pong-v5", 8, 32, stacked=True),
    "pendulum": Workload("Pendulum, 16 envs, compiled actor", "Pendulum-v1", 16, 128, (3, 2), compiled=True),
    "pool-pong": Workload("EnvPool Pong, 8 envs", "Pong-v5", 8, 128, envpool=True),
    "pool-cartpole": Workload("EnvPool CartPole, 256 envs, MLP", "CartPole-v1", 256, 128, (4, 2), envpool=True),
    "spread": Workload("simple_spread, 1 env, random", "simple_spread_v4", 1, 200, agents=True),
    "spread-mlp": Workload("simple_spread, 16 envs, MLP", "simple_spread_v4", 16, 25, (18, 5), agents=True),
}
