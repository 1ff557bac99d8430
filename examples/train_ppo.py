"""PPO on a distributed collector. Run it again, and it resumes from its checkpoint. SIGUSR1 requeues its job.

An evaluator plays the policy's most likely actions while training goes on. With continuous actions, the observations
and the rewards are normalised.
"""

import argparse
import contextlib
import os
import statistics
from pathlib import Path

import gymnasium
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from tqdm import tqdm

from distcollect import (
    DistributedSyncDataCollector,
    Evaluator,
    GymEnv,
    RewardScaler,
    RunningNorm,
    SerialEnv,
    add_slurm_argument,
)

ENVS_PER_NODE, STEPS, EVALUATION_EPISODES = 8, 32, 10
GAMMA, LAMBDA, CLIP, LEARNING_RATE, EPOCHS, MINIBATCH = 0.98, 0.8, 0.2, 1e-3, 10, 256


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Actor(nn.Module):
    """It returns a distribution, so the collector samples the action and records `action_log_prob`."""

    def __init__(self, inputs, action_space, *, normalise):
        super().__init__()
        self.discrete = isinstance(action_space, gymnasium.spaces.Discrete)
        outputs = int(action_space.n) if self.discrete else action_space.shape[0]
        self.norm = RunningNorm(inputs) if normalise else nn.Identity()  # pushed and saved with the weights
        self.net = mlp(inputs, outputs)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def features(self, observation):
        return self.norm(observation).float()

    def distribution(self, features):
        out = self.net(features)
        return Categorical(logits=out) if self.discrete else Independent(Normal(out, self.log_std.exp()), 1)

    def forward(self, observation):
        return self.distribution(self.features(observation))


@torch.no_grad()
def add_advantage(batch, model):
    """GAE along time: each row is consecutive steps of one env."""
    for td in (batch, batch["next"]):
        td["features"] = model.actor.features(td["observation"])
    value, next_value = (model.critic(td["features"])[..., 0] for td in (batch, batch["next"]))
    error = batch["next", "reward"][..., 0] + GAMMA * next_value * ~batch["next", "terminated"][..., 0] - value
    goes_on = ~batch["next", "done"][..., 0]
    advantage = error.clone()
    for t in reversed(range(batch.shape[-1] - 1)):
        advantage[..., t] += GAMMA * LAMBDA * goes_on[..., t] * advantage[..., t + 1]
    batch["advantage"], batch["target"] = advantage, advantage + value


def update(batch, model, optimizer, remaining):
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * remaining
    clip = CLIP * remaining
    frames = batch.select("features", "action", "action_log_prob", "advantage", "target").reshape(-1)
    for _ in range(EPOCHS):
        for part in frames[torch.randperm(len(frames))].split(MINIBATCH):
            advantage = (part["advantage"] - part["advantage"].mean()) / (part["advantage"].std() + 1e-8)
            log_prob = model.actor.distribution(part["features"]).log_prob(part["action"])
            ratio = (log_prob - part["action_log_prob"]).exp()
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()
            value_loss = (model.critic(part["features"])[..., 0] - part["target"]).square().mean()
            optimizer.zero_grad()
            (policy_loss + 0.5 * value_loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def train_on(batch, model, optimizer, scaler, remaining):
    if scaler:
        batch["next", "reward"] = scaler(batch)
    add_advantage(batch, model)
    update(batch, model, optimizer, remaining)
    if scaler:
        model.actor.norm.update(batch["observation"])  # after the epochs, so that their ratio starts at 1


def make_evaluator(args, actor):
    """Its worker runs on this host, so on SLURM it needs no job of its own."""
    return Evaluator(
        SerialEnv(EVALUATION_EPISODES, GymEnv, {"name": args.env}),
        actor,
        episodes=EVALUATION_EPISODES,
        max_frames_per_traj=args.probe.spec.max_episode_steps or 10_000,
        launcher="mp",
    )


def finished_evaluations(evaluator, timeout):
    while (result := evaluator.poll(timeout)) is not None:
        yield result["tag"], result["mean_return"]


def save(path, state):
    with open(path.with_suffix(".partial"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def plot(episodes, evaluations, title, path):
    figure = Figure(figsize=(6, 4), layout="tight")
    axes = figure.subplots()
    frames = [frame for frame, _ in episodes]
    axes.scatter(frames, [total for _, total in episodes], s=4, alpha=0.3, label="episode")
    axes.plot(frames, [mean_return(episodes[: i + 1]) for i in range(len(episodes))], "C1", label="mean of the last 20")
    if evaluations:
        axes.plot(*zip(*evaluations, strict=True), "C2o--", label="evaluation")
    axes.set(xlabel="frames", ylabel="return", title=title)
    axes.legend()
    figure.savefig(path)


def mean_return(episodes):
    return statistics.fmean(total for _, total in episodes[-20:]) if episodes else float("nan")


def is_solved(episodes, goal):
    return len(episodes) >= 20 and mean_return(episodes) >= goal


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="CartPole-v1", help="a gymnasium id with vector observations")
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the networks and the envs")
    add("--num_nodes", "--num-nodes", type=int, default=2, help=f"nodes of {ENVS_PER_NODE} envs")
    add("--total_frames", "--total-frames", type=float, default=204_800, help="stop here, or at the env's threshold")
    add("--evaluate_every", "--evaluate-every", type=float, default=10_240, help="in frames; 0 means never")
    add("--partition", help="the nodes' partition")
    add_slurm_argument(parser)
    add("--out", type=Path, help="the folder for the checkpoint and the curve; ppo-run/ENV-SEED if unset")
    args = parser.parse_args()
    if not args.evaluate_every >= 0:
        parser.error(f"--evaluate_every must be a number of frames, or 0, not {args.evaluate_every:g}")
    try:
        args.probe = gymnasium.make(args.env)
    except gymnasium.error.Error as error:
        parser.error(str(error))
    if len(args.probe.observation_space.shape or ()) != 1:
        parser.error(f"{args.env} has observations {args.probe.observation_space}, and these networks need a vector")
    return args


def main():
    args = parse()
    out = (args.out or Path("ppo-run", f"{args.env.replace('/', '-')}-{args.seed}")).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these networks are too small for more
    inputs, goal = args.probe.observation_space.shape[0], args.probe.spec.reward_threshold or float("inf")
    checkpoint = out / "checkpoint.pt"
    state = torch.load(checkpoint) if checkpoint.exists() else {}
    is_continuous = not isinstance(args.probe.action_space, gymnasium.spaces.Discrete)
    normalise = "scaler" in state if state else is_continuous  # a resumed run goes on as it began
    actor = Actor(inputs, args.probe.action_space, normalise=normalise)
    model = nn.ModuleDict({"actor": actor, "critic": mlp(inputs, 1)})
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    scaler = RewardScaler(GAMMA) if normalise else None
    episodes, evaluations = state.get("episodes", []), state.get("evaluations", [])  # of (frame count, return)

    collector = DistributedSyncDataCollector(  # it pushes the actor's weights before each batch
        [SerialEnv(ENVS_PER_NODE, GymEnv, {"name": args.env})] * args.num_nodes,
        actor,
        frames_per_batch=args.num_nodes * ENVS_PER_NODE * STEPS,
        total_frames=args.total_frames,
        seed=args.seed,
        launcher=args.launcher,
        run_name=f"ppo-{out.name}",
        slurm_kwargs={"slurm_partition": args.partition, **args.slurm_kwargs},
    )
    parts = {"model": model, "optimizer": optimizer, "collector": collector} | ({"scaler": scaler} if scaler else {})
    if state:
        for name, part in parts.items():
            part.load_state_dict(state[name])
        print(f"resumed from {checkpoint} at frame {collector.stats()['frames']}", flush=True)

    def save_checkpoint():
        curves = {"episodes": episodes, "evaluations": evaluations}
        save(checkpoint, curves | {name: part.state_dict() for name, part in parts.items()})

    collector.requeue_on_signal(save_checkpoint)
    frames = collector.stats()["frames"]
    with make_evaluator(args, actor) if args.evaluate_every else contextlib.nullcontext() as evaluator:
        with collector, tqdm(total=collector.total_frames, initial=frames, unit="frame") as bar:
            while not is_solved(episodes, goal) and (batch := collector.next()) is not None:
                frames += batch.numel()
                episodes += [(frames, each["return"]) for each in collector.pop_episodes() if each["end"] != "lost"]
                train_on(batch, model, optimizer, scaler, remaining=1 - frames / collector.total_frames)
                if evaluator:
                    evaluations += finished_evaluations(evaluator, timeout=0)
                    last_evaluated = evaluations[-1][0] if evaluations else 0
                    if frames >= last_evaluated + args.evaluate_every and not evaluator.pending:
                        evaluator.submit(tag=frames)
                save_checkpoint()  # preemption and a host's failure give no warning
                bar.set_postfix_str(f"mean return {mean_return(episodes):.1f}", refresh=False)
                bar.update(batch.numel())
        if evaluator:
            evaluations += finished_evaluations(evaluator, timeout=None)
            if not evaluations or evaluations[-1][0] < frames:
                evaluations.append((frames, evaluator.evaluate()["mean_return"]))
            save_checkpoint()
            print(f"evaluation return: {evaluations[-1][1]:.1f}")

    plot(episodes, evaluations, f"PPO on {args.env}, seed {args.seed}", out / "learning_curve.png")
    print(f"learning curve: {out / 'learning_curve.png'}")
    print(f"mean return: {mean_return(episodes):.1f}")


if __name__ == "__main__":
    main()
