"""A served policy gives what a plain loop does."""

import copy
import os
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from tensordict import NonTensorData

import distcollect as dc
from distcollect.collectors.cluster import ClusterPlan
from tests.agents import TeamsTD, assert_follows_the_rules, first_legal
from tests.episode_fakes import WORKER_ID, episodes_of
from tests.fakes import Const, Count, ObjectCounter, Sampler, Wordy, cartpole, echo
from tests.helpers import assert_equal, collect, collector, episode_collector, sampled, streams, until, values
from tests.oracle import SeedSpy
from tests.served_fakes import (
    SERVED,
    Drift,
    Pilot,
    assert_plain_episodes,
    assert_same_steps,
    plain_steps,
    tasks,
    wait_at,
)

KINDS = ["multi-sync", "multi-async", "dist-sync", "dist-async", "always-sync", "rpc-sync"]
VERSION = ("collector", "policy_version")


def with_workers(kind):
    return SERVED | ({} if kind.startswith("multi") else {"num_workers_per_collector": 2})


@pytest.mark.parametrize("kind", sampled(KINDS, quick=["multi-async", "dist-sync"]))
def test_episodes_equal_a_plain_loops_though_their_rows_share_calls(kind):
    policy, given = Pilot(delay=0.005), tasks(24)
    envs = [lambda: Drift(delay=0.002)] * (4 if kind.startswith("multi") else 2)
    with episode_collector(kind, envs, policy, episodes=12, tasks=given, **with_workers(kind)) as running:
        batches = list(running)
    for batch in batches:
        assert_plain_episodes(batch, given, Pilot())
    assert len(batches) == 2 and max(batch["rows"].max() for batch in batches) > 1


@pytest.mark.parametrize("kind", sampled(KINDS, quick=["multi-sync", "dist-async"]))
def test_frames_equal_a_plain_loops(kind):
    with collector(kind, lambda: SeedSpy(Drift()), Pilot(), frames=8, **with_workers(kind)) as running:
        batches = [next(running) for _ in range(4)]
        seeds = running.call_env("seed_used")
    workers = sorted({worker for batch in batches for worker in values(batch, *WORKER_ID)})
    for worker, stream in zip(workers, streams(batches), strict=True):
        assert_same_steps(stream, plain_steps(Drift(), Pilot(), seed=seeds[worker]))


def test_with_one_row_for_a_call_they_are_equal_bit_for_bit():
    given = tasks(12)
    options = {"tasks": given, "max_inference_rows": 1, **SERVED}
    with episode_collector("multi-sync", [Drift] * 3, Pilot(delay=0.002), episodes=12, **options) as running:
        batch = next(running)
    assert_plain_episodes(batch, given, Pilot(), exact=True)
    assert batch["rows"].max() == 1


class Noisy(Sampler):
    """Draws from every generator, one of which it makes on its first call."""

    def __init__(self):
        super().__init__()
        self.own, self.late = torch.Generator().manual_seed(0), None

    def forward(self, td):
        self.late = self.late or np.random.default_rng(0)
        draws = [random.random(), np.random.random(), torch.rand((), generator=self.own).item(), self.late.random()]
        return super().forward(td).set("draws", torch.tensor(draws).expand(*td.shape, 4))


@pytest.mark.parametrize("size", [{"frames_per_batch": 60}, {"trajs_per_batch": 5}], ids=["frames", "episodes"])
def test_and_a_sampling_policy_repeats(size):
    def run(seed):
        with dc.MultiSyncDataCollector(
            [cartpole] * 3, Noisy(), seed=seed, max_inference_rows=1, **size, **SERVED
        ) as each:
            return [next(each) for _ in range(2)][-1]

    first, other = run(1), run(2)
    assert_equal(first, run(1), ignore=[WORKER_ID])
    draws = [batch["draws"][batch["draws"].any(-1)] for batch in (first, other)]
    assert len(torch.cat(draws).unique()) >= torch.cat(draws).numel() - 2  # but for chance


def test_a_request_is_never_split_and_the_others_keep_to_the_limit():
    def rows_of_calls(envs, most):
        options = {"frames": 24, "max_inference_rows": most, **SERVED}
        [batch] = collect("multi-sync", [dc.SerialEnv(envs, Drift)] * 4, Pilot(delay=0.01), **options)
        return set(values(batch, "rows"))

    assert {4} <= rows_of_calls(2, 5) <= {2, 4} and rows_of_calls(3, 2) == {3}


def test_finished_rows_are_not_sent():
    given = tasks(3)
    with episode_collector(
        "multi-sync", [dc.SerialEnv(4, Drift)], Pilot(), episodes=3, tasks=given, **SERVED
    ) as running:
        batch = next(running)
    mask = batch["collector", "mask"]
    assert len(mask.sum(1).unique()) > 1 and torch.equal(batch["rows"], mask.sum(0) * mask)
    assert_plain_episodes(batch, given, Pilot())


class Picky(gymnasium.Env):
    """Allows one action on each step, and raises on any other."""

    observation_space = gymnasium.spaces.Dict(action_mask=gymnasium.spaces.MultiBinary(5))
    action_space = gymnasium.spaces.Discrete(5)

    def observe(self):
        self.legal = self.np_random.integers(5)
        return {"action_mask": (np.arange(5) == self.legal).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert action == self.legal
        return self.observe(), 1.0, self.np_random.random() < 0.2, False, {}


def test_but_an_env_that_steps_them_anyway_gets_legal_actions():
    def vector():
        return gymnasium.vector.SyncVectorEnv([Picky] * 3, autoreset_mode="SameStep")

    def policy(td):
        td["action"] = td["action_mask"].int().argmax(-1)

    with episode_collector("multi-sync", vector, policy, episodes=8, seed=0, **SERVED) as running:
        episodes = episodes_of(next(running))
    assert len({len(each) for each in episodes}) > 2
    assert all(torch.equal(each["action"], each["action_mask"].int().argmax(-1)) for each in episodes)


def test_agents_objects_and_envs_of_different_forms():
    for batch in collect("multi-sync", TeamsTD, first_legal, frames=7, batches=2, **SERVED):
        assert_follows_the_rules(batch)

    def speak(td):
        td["action"] = torch.stack([NonTensorData(f"I heard {each}") for each in td["heard"]])

    [batch] = collect("multi-sync", ObjectCounter, speak, frames=2, **SERVED)
    assert batch["action"] == [["I heard None", "I heard I heard None"]] * 2

    with collector("multi-async", [Count, Wordy], echo, frames=3, interchangeable=True, **SERVED) as running:
        batches = {}
        while len(batches) < 2:
            batch = next(running)
            batches["text" in batch] = values(batch, "action")
    assert batches == {False: [1, 2, 3], True: [1, 2, 3]}


class Choice(torch.nn.Linear):
    def forward(self, observation):
        return torch.distributions.Categorical(logits=super().forward(observation))


def test_a_distribution_is_sampled_in_a_collector_and_not_in_an_evaluation():
    policy = torch.nn.Sequential(torch.nn.Dropout(0.5), Choice(4, 2))
    with (
        dc.Evaluator([cartpole] * 2, policy, episodes=4, **SERVED) as served,
        dc.Evaluator(cartpole, policy, episodes=4) as own,
    ):
        for _ in range(2):
            assert served.evaluate()["returns"] == own.evaluate()["returns"]
            policy[1].weight.data *= -1
    [batch] = collect("multi-sync", cartpole, policy.eval(), frames=100, **SERVED)
    distribution = policy(batch["observation"])
    torch.testing.assert_close(batch["action_log_prob"], distribution.log_prob(batch["action"]))
    assert (batch["action"] != distribution.mode).any()


@pytest.mark.parametrize("kind", ["multi-sync", "dist-sync"])
def test_a_factory_runs_in_the_server_alone(kind):
    def factory():
        Path(f"built-by-{os.getpid()}").touch()
        return Const(3.0)

    with collector(kind, [Count], policy_factory=factory, frames=2, **with_workers(kind)) as running:
        assert values(next(running), "action") == [3, 3]
        running.update_policy_weights_({"weight": torch.tensor([4.0])})
        assert values(next(running), "action") == [4, 4]
        with pytest.raises(ValueError, match="unknown .*bias"):
            running.update_policy_weights_({"bias": torch.zeros(1)}, strict=False)
        [server] = running.stats()["servers"]
    assert [path.name for path in Path().glob("built-by-*")] == [f"built-by-{server['pid']}"]


class Looks(Count):
    def has_seen_the_policy(self):
        return "tests.policy.imported_networks" in sys.modules


def test_workers_never_load_the_policy():
    from tests.policy import imported_networks

    def policy(td):
        td["action"] = torch.full((*td.shape, 1), len(imported_networks.__name__))

    for inference in ("worker", "node"):
        with collector("multi-sync", [Looks], policy, frames=1, inference=inference) as running:
            next(running)
            assert running.call_env("has_seen_the_policy") == [inference == "worker"]


class Versioned(torch.nn.Module):
    """Shows its version in a weight, in a view of another, in a buffer, in a plain value and in its mode."""

    def __init__(self):
        super().__init__()
        self.weight, self.viewed = (torch.nn.Parameter(torch.zeros(size)) for size in (1000, 1))
        self.register_buffer("buffer", torch.zeros(1))
        self.number, self.view, self.layer = 0, None, torch.nn.Identity()

    def forward(self, td):
        self.view = self.viewed.detach()[:1] if self.view is None else self.view
        shown = torch.cat([self.weight[-1:], self.view, self.buffer, torch.tensor([self.number, self.layer.training])])
        td["shown"], td["action"] = shown.expand(*td.shape, 5), td["observation"]

    def advance(self):
        for tensor in (self.weight, self.viewed, self.buffer):
            tensor.data += 1
        self.number += 1
        self.layer.train(self.number % 2 == 0)


def assert_shows_its_version(batch):
    version = batch[VERSION][..., None].float()
    assert torch.equal(batch["shown"], torch.cat([version] * 4 + [1 - version % 2], -1))


class Waits(Count):
    """Waits at a gate on its second step."""

    def step(self, action):
        if self.count == 2 and self.length == 3:
            wait_at("step")
        return super().step(action)


def test_two_versions_are_in_use_at_once():
    policy, options = Versioned(), {"frames": 3, "interchangeable": True, **SERVED}
    with collector("multi-async", [Waits, lambda: Count(4)], policy, **options) as running:
        until(lambda: len(running.call_env("pid")) == 2)
        batches = []
        while not batches or not batches[-1][VERSION].any():  # worker 0 has acted on two steps with version 0
            batches.append(next(running))
            if policy.number == 0:
                until(Path("at-step").exists)
                policy.advance()
                running.update_policy_weights_()
        policy.advance()
        running.update_policy_weights_()
        while batches[-1][VERSION].max() < 2:
            batches.append(next(running))
        assert {worker for batch in batches for worker in values(batch, *WORKER_ID)} == {1}
        Path("open-step").touch()
        while (batch := next(running))[WORKER_ID].any():
            pass
    assert values(batch, *VERSION) == [0, 0, 0]
    for each in (*batches, batch):
        assert_shows_its_version(each)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("multi-async", {}), ("multi-sync", {"max_policy_lag": 3}), ("dist-async", {"num_workers_per_collector": 3})],
)
def test_each_fragment_is_acted_by_the_version_that_it_names(kind, options):
    policy, factories = Versioned(), [lambda: Count(delay=0.003 * random.random())] * (1 if "dist" in kind else 4)
    with collector(kind, factories, policy, frames=6, **options, **SERVED) as running:
        versions = {}
        for _ in range(30):
            assert_shows_its_version(batch := next(running))
            for worker, version in zip(values(batch, *WORKER_ID), values(batch, *VERSION), strict=True):
                assert version >= versions.get(worker, 0)
                versions[worker] = version
            assert kind == "multi-async" or len(batch[VERSION].unique()) == 1
            policy.advance()
            running.update_policy_weights_()
    assert min(versions.values()) > 10


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [None, False])
def test_a_compiled_policy_is_compiled_for_a_few_sizes_only(dynamic):
    def backend(graph, inputs):
        with open("compiled", "a") as file:
            file.write(".")
        return graph.forward

    network, given = torch.nn.Linear(3, 2), [{"seed": seed} for seed in range(32)]
    options = {"tasks": given, "episodes": 16, **SERVED}
    envs = [dc.SerialEnv(16, lambda: Drift(range(1, 17)))]
    with episode_collector(
        "multi-sync", envs, torch.compile(network, backend=backend, dynamic=dynamic), **options
    ) as running:
        for batch in running:
            mask = batch["collector", "mask"]
            assert len(mask.sum(0).unique()) > 8
            torch.testing.assert_close(batch["action"][mask], network(batch["observation"])[mask])
            network.bias.data += 1
            running.update_policy_weights_()
    assert 1 <= len(Path("compiled").read_text()) <= (3 if dynamic is None else 5)


@pytest.mark.parametrize(("policy_delay", "env_delay"), [(0.02, 0), (0, 0.1)])
def test_stats_name_a_slow_server_and_not_a_quick_one(policy_delay, env_delay):
    envs, policy = [lambda: Drift(delay=env_delay)] * 3, Pilot(delay=policy_delay)
    with collector("multi-sync", envs, policy, frames=20, **SERVED) as running:
        batch = next(running)
        until(lambda: running.stats()["servers"][0]["calls"] == round((1 / batch["rows"]).sum().item()))
        [server] = running.stats()["servers"]
        assert server["calls"] * server["mean_rows"] == pytest.approx(60) and 0 < server["busy_share"] <= 1
        assert (server["workers"], server["device"], server["state"]) == ([0, 1, 2], "cpu", "running")
        assert server["is_bottleneck"] == bool(policy_delay)
    assert running.stats()["servers"][0]["state"] == "stopped"


def test_there_is_no_server_where_there_is_nothing_to_share():
    for kind, policy in (("in-process", Sampler()), ("multi-sync", None)):
        [plain] = collect(kind, cartpole, copy.deepcopy(policy), frames=30, seed=0)
        with collector(kind, cartpole, policy, frames=30, seed=0, **SERVED) as running:
            assert_equal(next(running), plain)
            assert running.stats()["servers"] == []


def test_added_workers_join_the_server():
    with collector("multi-async", [Count], echo, frames=3, **SERVED) as running:
        running.add_nodes(1)
        while not (batch := next(running))[WORKER_ID].any():
            pass
        assert values(batch, "action") == [1, 2, 3] and [each["workers"] for each in running.stats()["servers"]] == [
            [0, 1]
        ]


def test_nothing_of_the_servers_has_a_name_that_another_account_could_use():
    with collector("multi-sync", Count, Const(), frames=2, **SERVED) as running:
        next(running)
        server = psutil.Process(running.stats()["servers"][0]["pid"])
        sockets = server.net_connections("all")
        assert len(sockets) > 3 and not any(each.status == "LISTEN" for each in sockets)
        assert not any(each.laddr for each in sockets if each.family.name == "AF_UNIX")
        files = [path for path in Path(f"/proc/{server.pid}/fd").iterdir() if os.readlink(path).startswith("/dev/shm")]
        assert files and all(path.stat().st_nlink == 0 and not path.stat().st_mode & 0o077 for path in files)
    assert not server.is_running()


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ({}, 1),
        (SERVED, 3),
        ({"num_workers_per_collector": 4, **SERVED}, 6),
        ({"num_workers_per_collector": 4, "collector_kwargs": {"devices": ["cuda", "cuda:0", 1, 1]}, **SERVED}, 7),
    ],
)
def test_the_request_for_cpus_counts_each_server(options, cpus):
    plan = ClusterPlan.of({"create_env_fn": [Count], "policy": echo, "frames_per_batch": 4, **options})
    assert plan._cpus_per_node() == cpus
