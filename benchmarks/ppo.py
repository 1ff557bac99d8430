"""PPO on two local nodes, against CleanRL's published returns: python -m benchmarks.ppo [--envs ...] [--seeds ...].

The settings are those of CleanRL's `ppo_continuous_action`, but a batch is 1,024 steps of each of two envs, not 2,048
of one. And the statistics of observations and rewards change once for each batch, in the learner, not on every step.
A run has 1M steps, and its score is the mean return of its last 100 training episodes. The seeds are 1, 2 and 3.

Each run saves its episodes in the folder `--out`, and a run that is already there is not repeated. So several commands
can share the runs, and a last one reports on them all. The figures are returns, so the machine need not be idle.

The networks are so small that torch's cost for each call would double the time of a run. So the two inner loops, acting
and the optimiser's step, are in numpy, and each batch checks the actions and a gradient against torch.
"""

import argparse
import functools
import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import distcollect as dc
from benchmarks.measure import write_atomically

#: CleanRL's mean and standard deviation over three seeds, each scored by its last 100 training episodes.
PUBLISHED = {"Hopper-v4": (2382.86, 271.74), "HalfCheetah-v4": (1442.64, 46.03)}
SCORED_EPISODES, SEEDS, FRAMES = 100, [1, 2, 3], 1_000_000

NODES, FRAMES_PER_BATCH, MINIBATCH, EPOCHS = 2, 2048, 64, 10
GAMMA, LAMBDA, CLIP, VALUE_WEIGHT, LEARNING_RATE, MAX_GRADIENT_NORM = 0.99, 0.95, 0.2, 0.5, 3e-4, 0.5


def network(inputs, outputs, last_gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [math.sqrt(2), math.sqrt(2), last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class ArrayNetwork:
    """A `network` in numpy, on the same memory."""

    def __init__(self, module):
        self.weights = [layer.weight.detach().numpy() for layer in module[::2]]
        self.biases = [layer.bias.detach().numpy() for layer in module[::2]]

    def forward(self, x):
        first = np.tanh(x.dot(self.weights[0].T) + self.biases[0])
        second = np.tanh(first.dot(self.weights[1].T) + self.biases[1])
        self.inputs = x, first, second
        return second.dot(self.weights[2].T) + self.biases[2]

    def backward(self, gradient):
        """From the gradient of the last output, those of the parameters, in their order."""
        gradients = []
        for layer in (2, 1, 0):
            x = self.inputs[layer]
            gradients[:0] = gradient.T.dot(x), gradient.sum(0)
            if layer:
                gradient = gradient.dot(self.weights[layer]) * (1 - x * x)
        return gradients


class Actor(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.norm = dc.RunningNorm(inputs)
        self.log_std = nn.Parameter(torch.zeros(actions))
        self.mean = network(inputs, actions, last_gain=0.01)
        self.arrays = None

    def forward(self, observation):
        """A sample of the distribution that `deviations` defines. It is recorded as it is, and the env clips it."""
        if self.arrays is None:  # made on the worker, whose pushes then write into the same memory
            tensors = self.norm.mean, self.norm.variance, self.log_std.detach()
            self.arrays = ArrayNetwork(self.mean), *(tensor.numpy() for tensor in tensors)
        mean, norm_mean, norm_variance, log_std = self.arrays
        normalised = (observation.numpy() - norm_mean) / np.sqrt(norm_variance + 1e-8)
        normalised = np.minimum(np.maximum(normalised, -10), 10).astype(np.float32)
        noise = np.random.standard_normal(len(log_std)).astype(np.float32)
        return torch.from_numpy(mean.forward(normalised) + np.exp(log_std) * noise)

    def deviations(self, normalised, action):
        return (action - self.mean(normalised)) / self.log_std.exp()

    def log_prob(self, normalised, action):
        """Up to a constant, which PPO's ratio cancels."""
        return -0.5 * self.deviations(normalised, action).square().sum(-1) - self.log_std.sum()


class ArrayAdam:
    """Adam on one array, with torch's default betas and an epsilon of 1e-5."""

    def __init__(self, vector):
        self.vector, self.average, self.square_average = vector, np.zeros_like(vector), np.zeros_like(vector)
        self.steps = 0

    def step(self, gradient, learning_rate):
        self.steps += 1
        self.average += 0.1 * (gradient - self.average)
        self.square_average += 0.001 * (gradient * gradient - self.square_average)
        size = np.sqrt(self.square_average / (1 - 0.999**self.steps)) + 1e-5
        self.vector -= learning_rate / (1 - 0.9**self.steps) * self.average / size


def advantages(*, reward, done, value, last_value):
    """GAE over arrays of [rows, steps]. As in CleanRL, nothing is bootstrapped at an episode's end, even a timeout."""
    discount = GAMMA * ~done
    result = reward + discount * np.concatenate([value[:, 1:], last_value[:, None]], axis=1) - value
    for t in reversed(range(result.shape[1] - 1)):
        result[:, t] += LAMBDA * discount[:, t] * result[:, t + 1]
    return torch.from_numpy(result).float()


class Learner:
    """`_loss` defines the algorithm. `_gradient` is its derivative by hand, and is checked against it on each batch."""

    def __init__(self, inputs, actions):
        self.actor, self.critic = Actor(inputs, actions), network(inputs, 1, last_gain=1)
        self.scaler = dc.RewardScaler(GAMMA)
        # The parameters become views of one vector, so that clipping and Adam are a few operations on that.
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        vector = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(vector, self.parameters)
        self.optimizer = ArrayAdam(vector.numpy())
        self.array_mean, self.array_critic = ArrayNetwork(self.actor.mean), ArrayNetwork(self.critic)
        self.array_log_std = self.actor.log_std.detach().numpy()
        self.last_check_differed = False

    def learn(self, batch, learning_rate):
        columns = self._columns(batch)
        for _ in range(EPOCHS):
            order = torch.randperm(FRAMES_PER_BATCH)
            parts = {name: column[order].unflatten(0, (-1, MINIBATCH)) for name, column in columns.items()}
            deviation, mean = torch.std_mean(parts["advantage"], dim=1, keepdim=True)
            parts["advantage"] = (parts["advantage"] - mean) / (deviation + 1e-8)
            for arrays in zip(*(part.numpy() for part in parts.values()), strict=True):
                minibatch = dict(zip(parts, arrays, strict=True))
                gradient = self._gradient(**minibatch)
                norm = math.sqrt(gradient.dot(gradient))
                self.optimizer.step(gradient * min(1.0, MAX_GRADIENT_NORM / (norm + 1e-6)), learning_rate)
        self._check_gradient(minibatch)
        self.actor.norm.update(batch["observation"])

    @torch.no_grad()
    def _columns(self, batch):
        """What the loss needs, with a row for each frame. The weights are still those that collected the batch."""
        normalised = self.actor.norm(batch["observation"]).float()
        if abs(self.actor.deviations(normalised, batch["action"]).square().mean() - 1) > 0.15:
            raise AssertionError("the nodes did not sample from the learner's policy")
        value = self.critic(normalised)[..., 0]
        advantage = advantages(
            reward=self.scaler(batch)[..., 0].numpy(),
            done=batch["next", "done"][..., 0].numpy(),
            value=value.numpy(),
            last_value=self.critic(self.actor.norm(batch["next", "observation"][:, -1]).float())[:, 0].numpy(),
        )
        columns = {
            "normalised": normalised,
            "action": batch["action"],
            "old_log_prob": self.actor.log_prob(normalised, batch["action"]),
            "old_value": value,
            "advantage": advantage,
            "target": advantage + value,
        }
        return {name: column.flatten(0, 1) for name, column in columns.items()}

    def _loss(self, *, normalised, action, old_log_prob, old_value, advantage, target):
        ratio = (self.actor.log_prob(normalised, action) - old_log_prob).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        value = self.critic(normalised).squeeze(-1)
        clipped_value = value.clamp(old_value - CLIP, old_value + CLIP)
        error = torch.maximum((value - target).square(), (clipped_value - target).square())
        return (VALUE_WEIGHT / 2 * error - gain).mean()

    def _gradient(self, *, normalised, action, old_log_prob, old_value, advantage, target):
        std = np.exp(self.array_log_std)
        deviations = (action - self.array_mean.forward(normalised)) / std
        squares = deviations * deviations
        ratio = np.exp(-0.5 * squares.sum(1) - self.array_log_std.sum() - old_log_prob)
        is_unclipped = np.where(advantage > 0, ratio <= 1 + CLIP, ratio >= 1 - CLIP)
        by_log_prob = ratio * advantage * is_unclipped / -MINIBATCH

        value = self.array_critic.forward(normalised)[:, 0]
        clipped_value = np.minimum(np.maximum(value, old_value - CLIP), old_value + CLIP)
        error = value - target
        by_value = error * (abs(error) >= abs(clipped_value - target)) * (VALUE_WEIGHT / MINIBATCH)
        parts = [
            by_log_prob.dot(squares - 1),
            *self.array_mean.backward(by_log_prob[:, None] * deviations / std),
            *self.array_critic.backward(by_value[:, None]),
        ]
        return np.concatenate(parts, axis=None)

    def _check_gradient(self, minibatch):
        """One batch may differ, if rounding puts a frame on the other side of a clip. Two in a row may not."""
        loss = self._loss(**{name: torch.from_numpy(array) for name, array in minibatch.items()})
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, self.parameters)]).numpy()
        differs = np.linalg.norm(self._gradient(**minibatch) - expected) > 1e-3 * np.linalg.norm(expected)
        if differs and self.last_check_differed:
            raise AssertionError("the gradient by hand is not that of the loss")
        self.last_check_differed = differs


def make_env(name):
    env = gymnasium.make(name, disable_env_checker=True)
    low, high = env.action_space.low, env.action_space.high
    return gymnasium.wrappers.TransformAction(env, lambda action: action.clip(low, high), None)


def train(name, seed, frames):
    """The frame count at which each training episode ended, and its raw return."""
    torch.manual_seed(seed)
    with gymnasium.make(name) as probe:
        learner = Learner(probe.observation_space.shape[0], probe.action_space.shape[0])
    batches, episodes, running = frames // FRAMES_PER_BATCH, [], np.zeros(NODES)
    with dc.DistributedSyncDataCollector(
        [functools.partial(make_env, name)] * NODES,
        learner.actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=batches * FRAMES_PER_BATCH,
        seed=seed,
        launcher="mp",
        max_restarts=0,  # so each row continues the same row of the batch before
    ) as collector:
        for number, batch in enumerate(collector):
            rewards, done = (batch["next", key][..., 0].numpy() for key in ("reward", "done"))
            for t in range(batch.shape[-1]):
                running += rewards[:, t]
                for row in done[:, t].nonzero()[0]:
                    episodes.append((number * FRAMES_PER_BATCH + (t + 1) * NODES, float(running[row])))
                    running[row] = 0
            learner.learn(batch, LEARNING_RATE * (1 - number / batches))
            if number % 25 == 24:
                print(f"{name}, seed {seed}: {score(episodes):.0f} at frame {episodes[-1][0]}", flush=True)
    return episodes


def score(episodes):
    return np.mean([total for _, total in episodes[-SCORED_EPISODES:]])


def report(name, runs, frames):
    scores, (their_mean, their_deviation) = [score(episodes) for episodes in runs.values()], PUBLISHED[name]
    verdict = "met" if np.mean(scores) >= their_mean - their_deviation else "missed"
    if len(runs) < len(SEEDS) or frames != FRAMES:
        verdict = f"not judged: that takes {len(SEEDS)} seeds of {FRAMES:,} frames"
    print(
        f"{name}: {np.mean(scores):.0f} ± {np.std(scores):.0f}, from {', '.join(f'{each:.0f}' for each in scores)}. "
        f"CleanRL: {their_mean:.0f} ± {their_deviation:.0f}. The target is {verdict}."
    )


def plot(results, path):
    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for seed, episodes in runs.items():
            curve = [score(episodes[: end + 1]) for end in range(len(episodes))]
            axes.plot([frame / 1e6 for frame, _ in episodes], curve, label=f"seed {seed}")
        mean, deviation = PUBLISHED[name]
        axes.axhspan(mean - deviation, mean + deviation, color="0.85", label="CleanRL at 1M, mean ± deviation")
        axes.set(title=name, xlabel="million frames", ylabel=f"mean return of the last {SCORED_EPISODES} episodes")
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", nargs="+", default=list(PUBLISHED), choices=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--frames", type=int, default=FRAMES)
    parser.add_argument("--saved-only", action="store_true", help="train nothing, and report on the runs in --out")
    parser.add_argument("--out", type=Path, default=Path("ppo-run/benchmark"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    results = {}
    for name in args.envs:
        for seed in args.seeds:
            path = args.out / f"{name}-{seed}-{args.frames}.json"
            if not path.exists() and not args.saved_only:
                write_atomically(path, json.dumps(train(name, seed, args.frames)).encode())
            if path.exists():
                results.setdefault(name, {})[seed] = json.loads(path.read_text())
        if name in results:
            report(name, results[name], args.frames)
    if not results:
        parser.error(f"{args.out} holds none of these runs")
    plot(results, args.out / "ppo.png")


if __name__ == "__main__":
    main()
