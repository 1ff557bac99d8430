"""MAPPO on mpe2's simple_spread, where three agents learn to cover three landmarks. It needs `pip install mpe2`."""

import argparse
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from mpe2 import simple_spread_v4
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, PettingZooWrapper, SerialEnv, add_slurm_argument

ENVS_PER_NODE, STEPS = 20, 25
GAMMA, LAMBDA, CLIP, ENTROPY, LEARNING_RATE, EPOCHS, MINIBATCH = 0.9, 0.8, 0.2, 0.01, 2e-3, 6, 250


def make_env():
    return PettingZooWrapper(simple_spread_v4.parallel_env(), return_state=True)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Actor(nn.Module):
    """The agents share one network, and each acts on its own observation."""

    def __init__(self, inputs, actions):
        super().__init__()
        self.net = mlp(inputs, actions)

    def distribution(self, agents):
        return Categorical(logits=self.net(agents["observation"]))

    def forward(self, td):
        distribution = self.distribution(td["agent"])
        td["agent", "action"] = distribution.sample()
        td["agent", "log_prob"] = distribution.log_prob(td["agent", "action"])
        return td


@torch.no_grad()
def add_advantage(batch, critic):
    """GAE for each agent, on tensors of shape [node, env, time, agent]. The critic sees the global state."""
    value, next_value = critic(batch["state"]), critic(batch["next", "state"])
    reward, terminated, done = (batch["next", "agent", key][..., 0] for key in ("reward", "terminated", "done"))
    advantage = (1 - GAMMA) * reward + GAMMA * next_value * ~terminated - value  # the factor keeps values near 1
    for t in reversed(range(batch.shape[-1] - 1)):
        advantage[..., t, :] += GAMMA * LAMBDA * ~done[..., t, :] * advantage[..., t + 1, :]
    batch["agent", "target"] = advantage + value
    batch["agent", "advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)


def update(batch, actor, critic, optimizer):
    """No agent of this env ever leaves. In another, average each loss over `agents["mask"]`."""
    frames = batch.select("agent", "state").reshape(-1)
    for _ in range(EPOCHS):
        for part in frames[torch.randperm(len(frames))].split(MINIBATCH):
            agents = part["agent"]
            distribution, advantage = actor.distribution(agents), agents["advantage"]
            ratio = (distribution.log_prob(agents["action"]) - agents["log_prob"]).exp()
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_loss = (critic(part["state"]) - agents["target"]).square().mean()
            optimizer.zero_grad()
            (policy_loss + value_loss - ENTROPY * distribution.entropy().mean()).backward()
            optimizer.step()


def random_return(env, episodes=200):
    rewards = env.rollout(episodes * STEPS, break_when_any_done=False)["next", "agent", "reward"]
    return rewards.sum(0).mean().item() / episodes


def plot(curve, baseline, title, path):
    figure = Figure(figsize=(6, 4), layout="tight")
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), label="MAPPO, mean of each batch")
    axes.axhline(baseline, color="gray", linestyle="--", label="random actions")
    axes.set(xlabel="frames", ylabel="return of an agent", title=title)
    axes.legend()
    figure.savefig(path)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the networks and the envs")
    add("--num_nodes", "--num-nodes", type=int, default=2, help=f"nodes of {ENVS_PER_NODE} envs")
    add("--total_frames", "--total-frames", type=float, default=80_000, help="steps of an env, for all its agents")
    add("--partition", help="the nodes' partition")
    add_slurm_argument(parser)
    add("--out", type=Path, help="the folder for the curve; mappo-run/SEED if unset")
    return parser.parse_args()


def main():
    args = parse()
    out = (args.out or Path("mappo-run", str(args.seed))).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these networks are too small for more
    probe = make_env()
    probe.set_seed(args.seed)
    agents, inputs = probe.observation_spec["agent", "observation"].shape
    actor = Actor(inputs, probe.action_spec["agent", "action"].n)
    critic = mlp(probe.observation_spec["state"].shape[0], agents)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], eps=1e-5)
    curve = {}  # the mean return of each batch, by the frame count after it

    collector = DistributedSyncDataCollector(  # it pushes the actor's weights before each batch
        [SerialEnv(ENVS_PER_NODE, make_env)] * args.num_nodes,
        actor,
        frames_per_batch=args.num_nodes * ENVS_PER_NODE * STEPS,
        total_frames=args.total_frames,
        seed=args.seed,
        launcher=args.launcher,
        run_name=f"mappo-{out.name}",
        slurm_kwargs={"slurm_partition": args.partition, **args.slurm_kwargs},
    )
    with collector, tqdm(total=collector.total_frames, unit="frame") as bar:
        for batch in collector:
            frames = collector.stats()["frames"]
            curve[frames] = statistics.fmean(
                each["return"] for each in collector.pop_episodes() if each["end"] != "lost"
            )
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (frames - batch.numel()) / collector.total_frames)
            add_advantage(batch, critic)
            update(batch, actor, critic, optimizer)
            bar.set_postfix_str(f"mean return {curve[frames]:.1f}", refresh=False)
            bar.update(batch.numel())

    baseline = random_return(probe)
    plot(curve, baseline, f"MAPPO on simple_spread, seed {args.seed}", out / "learning_curve.png")
    print(f"learning curve: {out / 'learning_curve.png'}")
    print(f"random return: {baseline:.1f}")
    print(f"mean return: {statistics.fmean(list(curve.values())[-5:]):.1f}")


if __name__ == "__main__":
    main()
