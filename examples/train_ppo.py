"""PPO on a distributed collector. Run it again, or let SLURM requeue it, and it resumes from its checkpoint."""

import argparse
import os
import statistics
from pathlib import Path

import gymnasium
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, GymEnv, SerialEnv

ENVS_PER_NODE, STEPS = 8, 32
GAMMA, LAMBDA, CLIP, LEARNING_RATE, EPOCHS, MINIBATCH = 0.98, 0.8, 0.2, 1e-3, 10, 256


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self, inputs, action_space):
        super().__init__()
        self.discrete = isinstance(action_space, gymnasium.spaces.Discrete)
        outputs = int(action_space.n) if self.discrete else action_space.shape[0]
        self.net = mlp(inputs, outputs)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def distribution(self, observation):
        out = self.net(observation.float())
        return Categorical(logits=out) if self.discrete else Independent(Normal(out, self.log_std.exp()), 1)

    def forward(self, td):
        distribution = self.distribution(td["observation"])
        td["action"] = distribution.sample()
        td["log_prob"] = distribution.log_prob(td["action"])
        return td


@torch.no_grad()
def add_advantage(batch, critic):
    """GAE along time: each row is consecutive steps of one env."""
    value, next_value = (critic(td["observation"].float())[..., 0] for td in (batch, batch["next"]))
    error = batch["next", "reward"][..., 0] + GAMMA * next_value * ~batch["next", "terminated"][..., 0] - value
    goes_on = ~batch["next", "done"][..., 0]
    advantage = error.clone()
    for t in reversed(range(batch.shape[-1] - 1)):
        advantage[..., t] += GAMMA * LAMBDA * goes_on[..., t] * advantage[..., t + 1]
    batch["advantage"], batch["target"] = advantage, advantage + value


def update(batch, model, optimizer, remaining):
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * remaining
    clip = CLIP * remaining
    frames = batch.select("observation", "action", "log_prob", "advantage", "target").reshape(-1)
    for _ in range(EPOCHS):
        for part in frames[torch.randperm(len(frames))].split(MINIBATCH):
            advantage = (part["advantage"] - part["advantage"].mean()) / (part["advantage"].std() + 1e-8)
            ratio = (model.actor.distribution(part["observation"]).log_prob(part["action"]) - part["log_prob"]).exp()
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()
            value_loss = (model.critic(part["observation"].float())[..., 0] - part["target"]).square().mean()
            optimizer.zero_grad()
            (policy_loss + 0.5 * value_loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def save(path, state):
    with open(path.with_suffix(".partial"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def plot(episodes, title, path):
    figure = Figure(figsize=(6, 4), layout="tight")
    axes = figure.subplots()
    frames = [frame for frame, _ in episodes]
    axes.scatter(frames, [total for _, total in episodes], s=4, alpha=0.3, label="episode")
    axes.plot(frames, [mean_return(episodes[: i + 1]) for i in range(len(episodes))], "C1", label="mean of the last 20")
    axes.set(xlabel="frames", ylabel="return", title=title)
    axes.legend()
    figure.savefig(path)


def mean_return(episodes):
    return statistics.fmean(total for _, total in episodes[-20:]) if episodes else float("nan")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="CartPole-v1", help="a gymnasium id with vector observations")
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the networks and the envs")
    add("--num_nodes", "--num-nodes", type=int, default=2, help=f"nodes of {ENVS_PER_NODE} envs")
    add("--total_frames", "--total-frames", type=int, default=204_800, help="stop here, or at the env's threshold")
    add("--partition", help="the nodes' partition")
    add("--out", type=Path, help="the folder for the checkpoint and the curve; ppo-run/ENV-SEED if unset")
    args = parser.parse_args()
    try:
        args.probe = gymnasium.make(args.env)
    except gymnasium.error.Error as error:
        parser.error(str(error))
    if len(args.probe.observation_space.shape or ()) != 1:
        parser.error(f"{args.env} has observations {args.probe.observation_space}, and these networks need a vector")
    return args


def main():
    args = parse()
    out = args.out or Path("ppo-run", f"{args.env.replace('/', '-')}-{args.seed}")
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these networks are too small for more
    inputs, goal = args.probe.observation_space.shape[0], args.probe.spec.reward_threshold or float("inf")
    model = nn.ModuleDict({"actor": Actor(inputs, args.probe.action_space), "critic": mlp(inputs, 1)})
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    episodes = []  # the frame count at which each ended, and its return

    collector = DistributedSyncDataCollector(  # it pushes the actor's weights before each batch
        [SerialEnv(ENVS_PER_NODE, GymEnv, {"name": args.env})] * args.num_nodes,
        model.actor,
        frames_per_batch=args.num_nodes * ENVS_PER_NODE * STEPS,
        total_frames=args.total_frames,
        seed=args.seed,
        launcher=args.launcher,
        slurm_kwargs={"slurm_partition": args.partition},
    )
    parts, checkpoint = {"model": model, "optimizer": optimizer, "collector": collector}, out / "checkpoint.pt"
    if checkpoint.exists():
        state = torch.load(checkpoint)
        episodes = state["episodes"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
        print(f"resumed from {checkpoint} at frame {collector.stats()['frames']}", flush=True)

    with collector, tqdm(total=collector.total_frames, initial=collector.stats()["frames"], unit="frame") as bar:
        while not (len(episodes) >= 20 and mean_return(episodes) >= goal) and (batch := collector.next()) is not None:
            stats = collector.stats()
            if ended := int(batch["next", "done"].sum()):
                episodes += [(stats["frames"], total) for total in stats["episode_returns"][-ended:]]
            add_advantage(batch, model.critic)
            update(batch, model, optimizer, remaining=1 - stats["frames"] / collector.total_frames)
            save(checkpoint, {"episodes": episodes, **{name: part.state_dict() for name, part in parts.items()}})
            bar.set_postfix_str(f"mean return {mean_return(episodes):.1f}", refresh=False)
            bar.update(batch.numel())

    plot(episodes, f"PPO on {args.env}, seed {args.seed}", out / "learning_curve.png")
    print(f"learning curve: {out / 'learning_curve.png'}")
    print(f"mean return: {mean_return(episodes):.1f}")


if __name__ == "__main__":
    main()
