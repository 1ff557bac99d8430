"""A group-relative policy gradient (GRPO) on CartPole, from starts that are much harder than the env's own.

The collector's `tasks` play each start several times. An episode's advantage is how its return compares with the others
from the same start. So an easy start earns the policy no credit, a hopeless one no blame, and there is no critic.
"""

import argparse
import itertools
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

from distcollect import DistributedSyncDataCollector, Evaluator, GymEnv, SerialEnv, add_slurm_argument

ENV, ENVS_PER_NODE, MAX_STEPS = "CartPole-v1", 32, 200
STARTS_PER_BATCH, EPISODES_PER_START = 8, 8
CLIP, LEARNING_RATE, EPOCHS = 0.2, 1e-2, 4
TEST_STARTS, EVALUATE_EVERY = 64, 5


def start(seed):
    """A task. Its entries go to the env's `reset`, which by default draws each state variable within 0.05 of zero."""
    return {"seed": seed, "options": {"low": -0.2, "high": 0.2}}


def training_tasks(run_seed):
    """An endless stream, in which each start comes several times in a row. It holds none of the test starts."""
    for seed in itertools.count(TEST_STARTS + run_seed * 2**32):
        yield from [start(seed)] * EPISODES_PER_START


class Policy(nn.Module):
    """It returns a distribution, so the collector samples the action and records `action_log_prob`."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, observation):
        return Categorical(logits=self.net(observation))


def episode_returns(batch):
    """A batch has a row for each episode, padded to the longest."""
    return (batch["next", "reward"][..., 0] * batch["collector", "mask"]).sum(dim=1)


def advantages(returns):
    """The rows are in the order of their tasks, so the episodes from one start are neighbours."""
    by_start = returns.reshape(-1, EPISODES_PER_START)
    deviation, mean = torch.std_mean(by_start, dim=1, keepdim=True)
    return ((by_start - mean) / (deviation + 1e-8)).flatten()


def update(batch, policy, optimizer):
    """PPO's clipped objective, in which every step has the advantage of its episode."""
    mask = batch["collector", "mask"]
    advantage = advantages(episode_returns(batch))[:, None].expand_as(mask)[mask]
    steps = batch.select("observation", "action", "action_log_prob")[mask]
    for _ in range(EPOCHS):
        ratio = (policy(steps["observation"]).log_prob(steps["action"]) - steps["action_log_prob"]).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def plot(training, evaluations, title, path):
    figure = Figure(figsize=(6, 4), layout="tight")
    axes = figure.subplots()
    axes.plot(training, label="training starts, new in each batch")
    tags, returns = zip(*((result["tag"], result["mean_return"]) for result in evaluations), strict=True)
    axes.plot(tags, returns, "o--", label=f"{TEST_STARTS} test starts")
    axes.axhline(returns[0], color="grey", linestyle=":", label="untrained policy")
    axes.set(xlabel="batches trained on", ylabel=f"mean return, {MAX_STEPS} at most", title=title, ylim=(0, None))
    axes.legend(loc="upper left", fontsize="small")
    figure.savefig(path)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the network, the training starts and the actions")
    add("--num_nodes", "--num-nodes", type=int, default=2, help=f"nodes of {ENVS_PER_NODE} envs")
    add("--batches", type=int, default=20, help=f"each has {STARTS_PER_BATCH * EPISODES_PER_START} episodes")
    add("--partition", help="the nodes' partition")
    add_slurm_argument(parser)
    add("--out", type=Path, default=Path("grpo-run"), help="the folder for the curve")
    args = parser.parse_args()
    if args.batches < 1:
        parser.error(f"--batches must be at least 1, not {args.batches}")
    return args


def main():
    args = parse()
    out = args.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # this network is too small for more
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    envs, episodes_per_batch = SerialEnv(ENVS_PER_NODE, GymEnv, {"name": ENV}), STARTS_PER_BATCH * EPISODES_PER_START

    collector = DistributedSyncDataCollector(  # it pushes the policy's weights before each batch
        [envs] * args.num_nodes,
        policy,
        trajs_per_batch=episodes_per_batch,
        tasks=itertools.islice(training_tasks(args.seed), args.batches * episodes_per_batch),  # the run ends with them
        max_frames_per_traj=MAX_STEPS,
        seed=args.seed,
        launcher=args.launcher,
        run_name="grpo",
        slurm_kwargs={"slurm_partition": args.partition, **args.slurm_kwargs},
    )
    evaluator = Evaluator(  # on this host
        envs,
        policy,
        tasks=[start(seed) for seed in range(TEST_STARTS)],
        max_frames_per_traj=MAX_STEPS,
        exploration_type="random",
    )
    training = []
    with evaluator:
        evaluator.submit(tag=0)  # this copies the untrained weights, and returns at once
        with collector, tqdm(total=args.batches, unit="batch") as bar:
            for number, batch in enumerate(collector, start=1):
                training.append(episode_returns(batch).mean().item())
                update(batch, policy, optimizer)
                if number % EVALUATE_EVERY == 0 or number == args.batches:
                    evaluator.submit(tag=number)
                bar.set_postfix_str(f"mean return {training[-1]:.1f}", refresh=False)
                bar.update()
        evaluations = [evaluator.poll(timeout=None) for _ in range(evaluator.pending)]

    plot(training, evaluations, f"GRPO on {ENV}, seed {args.seed}", out / "learning_curve.png")
    print(f"learning curve: {out / 'learning_curve.png'}")
    print(f"untrained return: {evaluations[0]['mean_return']:.1f}")
    print(f"mean return: {evaluations[-1]['mean_return']:.1f}")


if __name__ == "__main__":
    main()
