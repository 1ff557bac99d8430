"""What separates the collector from the bare loop: python -m benchmarks.gap [WORKLOAD ...], on an idle machine.

Three loops take 200 turns in one process: the bare loop, a storing loop that also writes each step into arrays, and
ours. Ours checks each observation, reward and action, gives the policy copies, and keeps each episode's last info.

A run on two nodes gives the learner's share of the two cores, and packing's share of the workers' time. For Pong, the
learner mostly writes 100 kB for each frame, and as much again for the copy under `next`.
"""

import contextlib
import sys
import time

import gymnasium
import numpy as np
import torch
from tensordict.nn import InteractionType, TensorDictModule, set_interaction_type

import distcollect as dc
from benchmarks.measure import batches, rate, ratios
from benchmarks.subjects import bare_loop, choose_actions
from benchmarks.workloads import NODES, WORKLOADS, Workload
from distcollect.process import forkserver

TURNS, SECONDS = 200, 5
USUAL = ("cartpole", "cartpole-mlp", "cartpole-own", "cheetah", "pendulum", "pong", "pong-once")


class OwnNetwork(torch.nn.Sequential):
    pass


class OwnClasses(Workload):
    """Its env's outer wrapper and its network are of the user's classes, so we call both just as the bare loop does."""

    def plain_env(self):
        return gymnasium.Wrapper(super().plain_env())

    def our_env(self):
        return dc.SerialEnv(self.envs, self.plain_env)

    def policy(self):
        return TensorDictModule(OwnNetwork(*super().policy().module), ["observation"], ["action"])


SUBJECTS = WORKLOADS | {"cartpole-own": OwnClasses("The same, of your own classes", "CartPole-v1", 16, 128, (4, 2))}


def storing_loop(workload):
    """The bare loop, keeping the least that a batch needs in arrays that it uses again and again."""
    envs = [workload.plain_env() for _ in range(workload.envs)]
    first, space = np.stack([env.reset()[0] for env in envs]), envs[0].action_space
    observations = np.stack([first] * (workload.steps + 1))
    size = workload.steps, len(envs)
    rewards, terminations, truncations = np.zeros(size, np.float32), np.zeros(size, bool), np.zeros(size, bool)
    if workload.envs == 1:
        [env], drawn = envs, np.random.randint(space.n, size=workload.steps).tolist()
        seen, paid, ended, cut = (each[:, 0] for each in (observations[1:], rewards, terminations, truncations))

        def advance():
            finals = []
            for t, action in enumerate(drawn):
                observation, paid[t], terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    ended[t], cut[t] = terminated, truncated
                    finals.append(observation)
                    observation = env.reset()[0]
                seen[t] = observation
            return len(drawn)

        return advance
    act, all_actions = choose_actions(workload, space, len(envs)), np.zeros((*size, *space.shape), space.dtype)

    def advance():
        observations[0], finals = observations[-1], []
        for t in range(workload.steps):
            all_actions[t] = actions = act(observations[t])
            seen, paid = observations[t + 1], rewards[t]
            for i, action in enumerate(actions.tolist() if actions.ndim == 1 else actions):
                observation, paid[i], terminated, truncated, _ = envs[i].step(action)
                if terminated or truncated:
                    terminations[t, i], truncations[t, i] = terminated, truncated
                    finals.append(observation)
                    observation = envs[i].reset()[0]
                seen[i] = observation
        return workload.frames

    return advance


def in_turns(workload):
    """In one process, a fragment at a time: a storing loop's and our loop's shares of the bare loop's rate."""
    plain, storing = bare_loop(workload), storing_loop(workload)

    @torch.inference_mode()
    @set_interaction_type(InteractionType.RANDOM)
    def timed(advance):
        frames, began = 0, time.perf_counter()
        while frames < workload.frames:
            frames += advance()
        return frames / (time.perf_counter() - began)

    def seconds_stepping():
        busy = collector.stats()["nodes"][0]["busy_seconds"]
        return busy["env"] + busy["policy"]

    def ours():
        before = seconds_stepping()
        return next(collector).numel() / (seconds_stepping() - before)

    with dc.SyncDataCollector(workload.our_env, workload.policy(), frames_per_batch=workload.frames) as collector:
        of_bare, *others = zip(*[(timed(plain), timed(storing), ours()) for _ in range(TURNS)], strict=True)
    return [np.percentile(ratios(rates, of_bare), [50, 25, 75]) for rates in others]


def on_nodes(workload):
    """The learner's share of the CPUs that it shares with the nodes, and packing's share of the workers' time."""
    with workload.collector() as collector:
        rate(batches(collector), 2, backlog=20)
        cpu, wall, before = time.process_time(), time.perf_counter(), collector.stats()["nodes"][0]["busy_seconds"]
        rate(batches(collector), SECONDS, backlog=0)
        learner = (time.process_time() - cpu) / (time.perf_counter() - wall) / NODES
        busy = {name: value - before[name] for name, value in collector.stats()["nodes"][0]["busy_seconds"].items()}
    return learner, busy["packing"] / sum(busy.values())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Workload, per node | Storing loop / bare | Our loop / bare | Learner | Packing |\n|---|---|---|---|---|")
    with contextlib.closing(forkserver.Lease()):
        for workload in (SUBJECTS[chosen] for chosen in sys.argv[1:] or USUAL):
            loops = ["{:.2f} ({:.2f}-{:.2f})".format(*quartiles) for quartiles in in_turns(workload)]
            shares = [f"{share:.1%}" for share in on_nodes(workload)]
            print(f"| {' | '.join([workload.name, *loops, *shares])} |", flush=True)
