"""Checks batches against a plain PettingZoo loop with their seeds and actions. `benchmarks.agent_envs` uses it too."""

import functools
import importlib
import re

import numpy as np
import torch

import distcollect as dc
from tests.helpers import collector

MPE = [
    "collect_treasure_v1",
    "simple_v3",
    "simple_adversary_v3",
    "simple_crypto_v3",
    "simple_formation_v2",
    "simple_line_v2",
    "simple_push_v3",
    "simple_reference_v3",
    "simple_speaker_listener_v4",
    "simple_spread_v4",
    "simple_tag_v4",
    "simple_world_comm_v3",
]
#: By env: enough steps for an episode to end, and its arguments.
ENVS = {f"mpe2/{name}": (40, {"max_cycles": 3}) for name in MPE} | {
    "classic/chess-v6": (700, {}),
    "classic/connect_four-v3": (60, {}),
    "classic/go-v6": (200, {"board_size": 5}),
    "classic/hanabi-v5": (60, {}),
    "classic/leduc_holdem-v4": (40, {}),
    "classic/rps-v2": (40, {}),
    "classic/texas_holdem-v4": (40, {"num_players": 3}),
    "classic/texas_holdem_no_limit-v6": (40, {}),
    "classic/tictactoe-v3": (40, {}),
    "sisl/multiwalker-v10": (300, {"terminate_on_fall": False, "max_cycles": 90}),
    "sisl/pursuit-v6": (40, {"max_cycles": 3}),
    "butterfly/cooperative_pong-v6": (10, {"max_cycles": 3}),
    "butterfly/knights_archers_zombies-v11": (800, {"spawn_delay": 2, "max_zombies": 20}),
    "butterfly/pistonball-v6": (12, {"max_cycles": 2, "n_pistons": 4}),
}


def make(name, interface, **options):
    """The env, which notes the seed that it is given."""
    import pettingzoo

    if name.startswith("mpe2/"):
        module = importlib.import_module(name.replace("/", "."))
        env = (module.env if interface == "aec" else module.parallel_env)(**options)
    else:
        env = pettingzoo.make(interface, name, **options)
    reset = env.reset

    def noting_reset(seed=None, options=None):
        env.seed_used = getattr(env, "seed_used", None) if seed is None else seed
        if seed is None and "hanabi" in name:  # without a seed, its reset asks the operating system for one
            seed = env.last_seed + 1
        env.last_seed = seed
        return reset(seed=seed, options=options)

    env.reset, env.last_seed = noting_reset, 0
    return env


class Replay:
    """Reads one node's row by agent, beside a plain loop over `env`."""

    def __init__(self, row, env):
        self.row, self.env, self.steps = row, env, len(row)
        self.places, sizes = {}, {}
        for agent in env.possible_agents:
            group = re.sub(r"_\d+$", "", agent).replace("collector", "collector_agents")
            self.places[agent] = group, sizes.get(group, 0)
            sizes[group] = sizes.get(group, 0) + 1
        self.column = functools.cache(lambda *key: row[key].numpy())

    def read(self, agent, t, entry, *prefix):
        group, index = self.places[agent]
        return self.column(*prefix, group, entry)[t, index]

    def assert_observes(self, agent, observation, t, *prefix):
        for entry, value in observation.items() if isinstance(observation, dict) else [("observation", observation)]:
            recorded = self.read(agent, t, entry, *prefix)
            assert np.array_equal(recorded, np.asarray(value, recorded.dtype)), (agent, t, entry, prefix)

    def assert_acting(self, agents, t, *prefix):
        assert {agent for agent in self.places if self.read(agent, t, "mask", *prefix)} == set(agents), t

    def assert_flags(self, agent, t, terminated, truncated):
        flags = [self.read(agent, t, flag, "next")[0] for flag in ("terminated", "truncated", "done")]
        assert flags == [terminated, truncated, terminated or truncated], (agent, t)

    def assert_state(self, t, *prefix):
        if "state" in self.row.keys():  # noqa: SIM118 - iterating a TensorDict yields rows
            recorded = self.column(*prefix, "state")[t]
            assert np.array_equal(recorded, np.asarray(self.env.state(), recorded.dtype)), t

    def assert_episode(self, start, stop, totals):
        assert self.column("next", "done")[start:stop, 0].tolist() == [False] * (stop - start - 1) + [True]
        self.assert_acting([], stop - 1, "next")
        for agent, total in totals.items():
            assert self.read(agent, stop - 1, "done", "next")
            recorded = self.read(agent, slice(start, stop), "reward", "next").sum(dtype=float)
            assert np.isclose(recorded, total, rtol=1e-5, atol=1e-4), agent

    def parallel_episode(self, start, seed):
        """The step after the episode that begins on step `start`, or None if the row ends first."""
        env, t, totals = self.env, start, dict.fromkeys(self.places, 0.0)
        observations, _ = env.reset(seed=seed)
        while env.agents:
            if t == self.steps:
                return None
            acting = list(env.agents)
            self.assert_acting(acting, t)
            self.assert_state(t)
            for agent in acting:
                self.assert_observes(agent, observations[agent], t)
            observations, rewards, terminations, truncations, _ = env.step(
                {agent: self.read(agent, t, "action") for agent in acting}
            )
            self.assert_state(t, "next")
            for agent in acting:
                self.assert_observes(agent, observations[agent], t, "next")
                self.assert_flags(agent, t, terminations[agent], truncations[agent])
                assert self.read(agent, t, "reward", "next") == np.float32(rewards[agent])
            for agent, reward in rewards.items():
                totals[agent] += reward
            t += 1
        self.assert_episode(start, t, totals)
        return t

    def aec_episode(self, start, seed):
        """The same for a turn-based env. Rewards are those of `last()`, which the wrapper does not use."""
        env, t, totals = self.env, start, dict.fromkeys(self.places, 0.0)
        env.reset(seed=seed)
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            totals[agent] += reward
            if t > start:
                self.assert_observes(agent, observation, t - 1, "next")
                self.assert_flags(agent, t - 1, terminated, truncated)
            if terminated or truncated:
                env.step(None)
                continue
            if t == self.steps:
                return None
            self.assert_acting([agent], t)
            self.assert_state(t)
            for each in env.agents:
                self.assert_observes(each, env.observe(each), t)
            env.step(self.read(agent, t, "action"))
            t += 1
        self.assert_episode(start, t, totals)
        return t


def assert_two_nodes_equal_a_plain_loop(name):
    """One node has the turn-based form of the env, and the other its parallel form if there is one."""
    steps, options = ENVS[name]
    is_classic = name.startswith("classic")
    interfaces = ["aec", "aec" if is_classic and "rps" not in name else "parallel"]

    def factory(interface):
        has_state = not is_classic and "multiwalker" not in name  # whose `state()` raises once a walker has fallen
        return dc.PettingZooWrapper(make(name, interface, **options), return_state=has_state)

    factories = [functools.partial(factory, interface) for interface in interfaces]
    with collector("dist-sync", factories, frames=steps // 2, seed=0) as running:
        batch = torch.cat([next(running), next(running)], dim=1)
        seeds = running.call_env("seed_used")
    assert seeds[0] != seeds[1]
    for row, interface, seed in zip(batch.unbind(0), interfaces, seeds, strict=True):
        replay = Replay(row, make(name, interface, **options))
        episode = getattr(replay, f"{interface}_episode")
        start = episode(0, seed)
        assert start, "no episode ended"
        while start is not None and start < steps:
            start = episode(start, None)
        replay.env.close()
    return batch


def assert_no_random_move_is_illegal(name, *, moves):
    checked = 0
    with collector("in-process", lambda: make(name, "aec"), frames=500, batches=moves // 500, seed=0) as running:
        for batch in running:
            movers = batch["player"][batch["player", "mask"]]
            assert movers["action_mask"].gather(1, movers["action"][:, None]).all()
            assert not batch["next", "truncated"].any()  # PettingZoo truncates a game that is forfeited
            checked += len(movers)
    assert checked == moves
