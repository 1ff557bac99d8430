"""Tic-tac-toe against a pool of the agent's earlier versions. It needs `pip install pettingzoo pygame-ce`."""

import argparse
import copy
import random
from pathlib import Path

import pettingzoo
import torch
from matplotlib.figure import Figure
from tensordict.nn import InteractionType, interaction_type
from torch import nn
from torch.distributions import Categorical
from tqdm import trange

from distcollect import DistributedSyncDataCollector, Evaluator, SerialEnv, add_slurm_argument

ENVS_PER_NODE, GAMES_PER_BATCH, POOL, TEST_GAMES = 64, 256, 10, 1000
CLIP, ENTROPY, LEARNING_RATE, EPOCHS, MINIBATCH = 0.2, 0.05, 3e-3, 4, 256


def make_envs():
    return SerialEnv(ENVS_PER_NODE, lambda: pettingzoo.make("aec", "classic/tictactoe-v3"))


class Player(nn.Module):
    """It starts with outputs of zero, and so as a player that chooses any legal move with equal chance."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
        nn.init.zeros_(self.net[-1].weight)
        nn.init.zeros_(self.net[-1].bias)

    def forward(self, board, legal):
        """The logits of the nine moves, and the value. The player who waits has no legal move, so -inf would be NaN."""
        out = self.net(board.flatten(-3).float())
        return out[..., :9].masked_fill(~legal, -1e9), out[..., 9]


class League(nn.Module):
    """Plays both sides. A game's task says which `seat` the agent has, and which `opponent` of the pool it meets."""

    def __init__(self):
        super().__init__()
        self.agent = Player()
        self.pool = nn.ModuleList(copy.deepcopy(self.agent) for _ in range(POOL))
        self.versions = 1  # how many places of the pool are in use; the first stays the random player

    def add_version(self):
        self.pool[self.versions].load_state_dict(self.agent.state_dict())
        self.versions += 1

    def forward(self, td):
        boards, legal = td["player", "observation"], td["player", "action_mask"]
        logits, _ = self.agent(boards, legal)
        is_agent = td["seat"][:, None] == torch.arange(2)
        for opponent in td["opponent"].unique().tolist():
            seats = (td["opponent"] == opponent)[:, None] & ~is_agent
            logits[seats], _ = self.pool[opponent](boards[seats], legal[seats])
        distribution = Categorical(logits=logits)
        action = distribution.sample()
        if interaction_type() is InteractionType.DETERMINISTIC:  # in a test, the agent plays its best move
            action = logits.argmax(-1).where(is_agent, action)
        td["player", "action"], td["player", "log_prob"] = action, distribution.log_prob(action)
        return td


def training_games(league):
    """Tasks are drawn only when they are needed, so each sees the pool as it is then."""
    while True:
        yield {"seat": random.randrange(2), "opponent": random.randrange(league.versions)}


def agent_moves(batch):
    """The moves that the agent made in a batch of shape [game, time], each with the result of its game."""
    # A defeat is paid on the opponent's move, so rewards are summed before anything is masked. Padding is zeros.
    rewards = batch["next", "player", "reward"][..., 0]
    batch["player", "result"] = rewards.sum(1, keepdim=True).expand_as(rewards)
    is_agent = batch["seat"][..., None] == torch.arange(2)
    return batch["player"][batch["player", "mask"] & is_agent & batch["collector", "mask"][..., None]]


def update(moves, agent, optimizer):
    """PPO, with the game's result less the value as the advantage."""
    with torch.no_grad():
        moves["advantage"] = moves["result"] - agent(moves["observation"], moves["action_mask"])[1]
    for _ in range(EPOCHS):
        for part in moves[torch.randperm(len(moves))].split(MINIBATCH):
            logits, value = agent(part["observation"], part["action_mask"])
            distribution, advantage = Categorical(logits=logits), part["advantage"]
            ratio = (distribution.log_prob(part["action"]) - part["log_prob"]).exp()
            policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_loss = (value - part["result"]).square().mean()
            optimizer.zero_grad()
            (policy_loss + 0.5 * value_loss - ENTROPY * distribution.entropy().mean()).backward()
            optimizer.step()


def score(result, tests):
    """The percentages of an evaluation's games that the agent won, drew and lost."""
    totals = [
        episode["returns"]["player"][task["seat"]] for episode, task in zip(result["episodes"], tests, strict=True)
    ]
    return {name: 100 * totals.count(total) / len(totals) for name, total in (("won", 1), ("drew", 0), ("lost", -1))}


def plot(scores, title, path):
    figure = Figure(figsize=(6, 4), layout="tight")
    axes = figure.subplots()
    for name in ("won", "drew", "lost"):
        axes.plot(list(scores), [each[name] for each in scores.values()], marker="o", label=name)
    axes.set(xlabel="training games", ylabel="% of games against a random player", ylim=(0, 100), title=title)
    axes.legend()
    figure.savefig(path)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--launcher", default="mp", choices=["mp", "submitit", "srun"], help="where the nodes run")
    add("--seed", type=int, default=0, help="for the network, the opponents and the moves")
    add("--num_nodes", "--num-nodes", type=int, default=2, help=f"nodes of {ENVS_PER_NODE} envs")
    add("--batches", type=int, default=100, help=f"batches of {GAMES_PER_BATCH} games")
    add("--test_games", "--test-games", type=int, default=TEST_GAMES, help="games of each evaluation")
    add_slurm_argument(parser)
    add("--out", type=Path, help="the folder for the curve; self-play-run/SEED if unset")
    return parser.parse_args()


def main():
    args = parse()
    out = (args.out or Path("self-play-run", str(args.seed))).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # this network is too small for more
    league = League()
    optimizer = torch.optim.Adam(league.agent.parameters(), LEARNING_RATE)
    tests = [{"seat": game % 2, "opponent": 0} for game in range(args.test_games)]
    scores = {}  # by the number of training games before each evaluation

    collector = DistributedSyncDataCollector(  # a push sends only the tensors that changed, so the pool costs little
        [make_envs] * args.num_nodes,
        league,
        trajs_per_batch=GAMES_PER_BATCH,
        tasks=training_games(league),
        seed=args.seed,
        launcher=args.launcher,
        slurm_kwargs=args.slurm_kwargs,
    )
    with collector, Evaluator(make_envs, league, tasks=tests, seed=args.seed) as evaluator:
        evaluator.submit(tag=0)
        evaluations = 1
        for done in trange(1, args.batches + 1, unit="batch"):
            update(agent_moves(next(collector)), league.agent, optimizer)
            if done * POOL >= league.versions * args.batches and league.versions < POOL and done < args.batches:
                league.add_version()
                evaluator.submit(tag=done * GAMES_PER_BATCH)  # it plays while the training goes on
                evaluations += 1
        evaluator.submit(tag=args.batches * GAMES_PER_BATCH)
        for _ in range(evaluations + 1):
            result = evaluator.poll(timeout=None)
            scores[result["tag"]] = last = score(result, tests)

    plot(scores, f"Self-play on tic-tac-toe, seed {args.seed}", out / "learning_curve.png")
    print(f"learning curve: {out / 'learning_curve.png'}")
    print(f"of {len(tests)} games against a random player:", ", ".join(f"{name} {n:.1f}%" for name, n in last.items()))


if __name__ == "__main__":
    main()
