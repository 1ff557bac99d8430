"""Each trap of PettingZoo's two interfaces, on small envs that follow them without importing it."""

import collections
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import distcollect as dc
from distcollect.loop.errors import raised_by_env
from tests.envs.libs.agents import Lives, Race
from tests.helpers import assert_equal, collect, collector, values


def table(td, *key):
    """A group's entry as a list for each step, with one number for each agent."""
    return td[key].reshape(*td[key[:-1]].shape).int().tolist()


def returning(*, rewards):
    class Misspelt(Lives):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, rewards, *rest

    return Misspelt()


class PaysOnlyThroughLast(Race):
    def last(self, observe=True):
        return None, 7 if self.total else 0, False, False, {}


def playing(**actions):
    """A policy with a fixed action for each group."""

    def policy(td):
        for group, action in actions.items():
            td[group, "action"] = torch.tensor(action).expand(td[group].shape)
        return td

    return policy


def run(env, steps, policy=None, **options):
    return dc.PettingZooWrapper(env, **options).rollout(steps, policy, break_when_any_done=False)


def test_agents_die_and_are_born():
    env = Lives({"runner_0": (0, 1), "runner_1": (0, 4), "runner_2": (2, 3)}, truncates=["runner_1"])
    td = run(env, 5, playing(runner=[0, 1, 2]))
    assert table(td, "runner", "mask") == [[1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 1, 0], [1, 1, 0]]
    assert table(td, "next", "runner", "mask") == [[0, 1, 0], [0, 1, 1], [0, 1, 0], [0, 0, 0], [0, 1, 0]]
    assert table(td, "next", "runner", "observation") == [[1, 1, 0], [0, 2, 2], [0, 3, 3], [0, 4, 0], [1, 1, 0]]
    assert table(td, "next", "runner", "reward") == [[10, 11, 0], [0, 11, 0], [0, 11, 12], [0, 11, 0], [10, 11, 0]]
    assert table(td, "next", "runner", "done") == [[1, 0, 1], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 0, 1]]
    assert table(td, "next", "runner", "terminated") == [[1, 0, 1], [1, 0, 0], [1, 0, 1], [1, 0, 1], [1, 0, 1]]
    assert table(td, "next", "runner", "truncated") == [[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert values(td, "next", "done") == values(td, "next", "truncated") == [False, False, False, True, False]
    assert not td["next", "terminated"].any()


def test_the_layout():
    [batch] = collect("in-process", lambda: dc.SerialEnv(2, Lives), frames=6)
    assert batch["runner"].shape == batch["next", "runner"].shape == (2, 3, 2)
    assert batch["runner", "action"].shape == batch["runner", "mask"].shape == (2, 3, 2)
    assert batch["next", "runner", "reward"].shape == batch["next", "runner", "done"].shape == (2, 3, 2, 1)
    assert [key for key in batch.keys(True, True) if "reward" in key] == [("next", "runner", "reward")]


@pytest.mark.parametrize(
    ("truncates", "flags"), [([], [True, False]), (["a_0"], [False, True]), (["a_0", "a_1"], [False, True])]
)
def test_an_episode_is_terminated_only_if_all_its_last_agents_are(truncates, flags):
    td = run(Lives({"a_0": (0, 1), "a_1": (0, 1)}, truncates=truncates), 1)
    assert [td["next", "terminated"].item(), td["next", "truncated"].item()] == flags


def test_an_agent_that_is_gone_gets_what_the_env_pays_it_but_no_observation():
    class Haunted(Lives):
        def step(self, actions):
            _, _, terminations, truncations, infos = super().step(actions)
            everyone = self.possible_agents
            rewards = collections.defaultdict(float, dict.fromkeys(everyone, 1.0))
            return dict.fromkeys(everyone, self.observe()), rewards, terminations, truncations, infos

    td = run(Haunted({"a_0": (0, 1), "a_1": (0, 3)}), 3)
    assert table(td, "next", "a", "reward") == [[1, 1]] * 3
    assert table(td, "next", "a", "observation") == [[1, 1], [0, 2], [0, 3]]


def test_an_episode_ends_with_its_flags_even_if_agents_is_never_emptied():
    class Untidy(Lives):
        def step(self, actions):
            result = super().step(actions)
            self.agents = list(self.possible_agents)
            return result

    assert values(run(Untidy({"a_0": (0, 2), "a_1": (0, 2)}), 4), "next", "terminated") == [False, True] * 2


def test_an_agent_that_leaves_with_no_flag_is_terminated():
    class Silent(Lives):
        def step(self, actions):
            return *super().step(actions)[:2], {}, {}, {}

    td = run(Silent({"a_0": (0, 1), "a_1": (0, 2)}), 2)
    assert table(td, "next", "a", "terminated") == [[1, 0], [1, 1]] and td["next", "terminated"][-1]


def test_a_move_pays_the_player_who_waits():
    td = run(Race(), 4, playing(player=[1, 0]))
    assert table(td, "player", "mask") == [[1, 0], [0, 1], [1, 0], [1, 0]]
    assert table(td, "next", "player", "reward") == [[0, 0], [0, 0], [1, -1], [0, 0]]
    assert table(td, "next", "player", "terminated") == [[0, 0], [0, 0], [1, 1], [0, 0]]
    assert values(td, "next", "terminated") == [False, False, True, False]
    # The env fills one array for whoever is asked about, with the total and that player's number.
    assert td["next", "player", "observation"][:3].tolist() == [[[total, 0], [total, 1]] for total in (2, 3, 5)]


def test_a_player_drops_out_while_the_others_play_on():
    td = run(Race(players=3, drop_out="player_1"), 5, playing(player=[0, 0, 0]))
    assert table(td, "player", "mask") == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 1]]
    assert table(td, "next", "player", "done") == [[0, 0, 0], [0, 1, 0], [0, 1, 0], [0, 1, 0], [1, 1, 1]]
    assert td["next", "player", "reward"].sum(0).flatten().tolist() == [-1, -5, 1]
    # A player's final observation is the one that `last()` gives it, when the env selects it to be removed.
    assert td["next", "player", "action_mask"].any(-1)[:3].int().tolist() == [[0, 1, 0], [0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize("mask_in", ["observation", "info"])
@pytest.mark.parametrize("group_map", [None, {"first": ["player_0"], "second": ["player_1"]}])
@pytest.mark.parametrize("categorical", [True, False])
def test_masks_are_recorded_and_steer_random_actions(mask_in, group_map, categorical):
    td = run(Race(mask_in=mask_in), 60, group_map=group_map, categorical_action_encoding=categorical)
    for group in group_map or ["player"]:
        moves = td[group][td[group, "mask"]]
        assert (
            set(moves.keys()) >= {"observation", "action_mask", "action"} and moves["action_mask"].dtype is torch.bool
        )
        assert moves["action_mask"].equal(moves["observation"][:, :1] + torch.tensor([1, 2, 3]) <= Race.GOAL)
        chosen = moves["action"] if categorical else moves["action"].argmax(-1)
        assert moves["action_mask"].gather(1, chosen[:, None]).all() and len(chosen.unique()) == 3


def test_a_mask_that_cannot_be_recorded_draws_a_warning():
    class Late(Lives):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"action_mask": np.ones(3)} for agent in actions}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(Late(), 5)
    assert ["is not recorded" in str(each.message) for each in caught] == [True]


class Mixed(Lives):
    """A scout with nested spaces, and two porters whose bounds differ."""

    def __init__(self):
        super().__init__({"scout": (0, 3), "porter_0": (0, 1), "porter_1": (0, 3)})

    def observation_space(self, agent):
        if agent == "scout":
            return spaces.Dict(place=spaces.Discrete(9), view=spaces.Tuple([spaces.Box(0, 255, (2, 2, 3), np.uint8)]))
        return spaces.Box(5 + int(agent[-1]), 20, (1,))

    def action_space(self, agent):
        if agent == "scout":
            return spaces.Dict(turn=spaces.Discrete(3, start=-1), speed=spaces.Box(0, 1, (2,)))
        return spaces.Box(10 * int(agent[-1]), 10 * int(agent[-1]) + 1, (1,))

    def observe(self, agent):
        if agent == "scout":
            return {"place": self.time, "view": (np.full((2, 2, 3), self.time, np.uint8),)}
        return super().observe() + 10

    def pay(self, action):
        return 0.0


def test_groups_of_different_shapes():
    env = Mixed()
    td = run(env, 3)
    assert values(td, "scout", "observation", "place") == [0, 1, 2]
    assert td["next", "scout", "observation", "view", "0"].flatten(1).tolist() == [[t] * 12 for t in (1, 2, 3)]
    assert table(td, "next", "porter", "observation") == [[11, 11], [5, 12], [5, 13]]  # 5 is the bound nearest to 0
    assert [step["scout"]["turn"] + 1 for step in env.received] == values(td, "scout", "action", "turn")
    assert [step["porter_1"].tolist() for step in env.received] == td["porter", "action"][:, 1].tolist()
    assert all(env.action_space(agent).contains(action) for step in env.received for agent, action in step.items())


@pytest.mark.parametrize("factory", [Lives, Race, Mixed])
def test_check_env_takes_the_bare_env(factory):
    dc.check_env(factory)


@pytest.mark.parametrize(
    ("agents", "groups"),
    [
        (["red_team_0", "blue", "red_team_10"], {"red_team": ["red_team_0", "red_team_10"], "blue": ["blue"]}),
        ([("car", 0), ("bus", 0), ("car", 1)], {"car": [("car", 0), ("car", 1)], "bus": [("bus", 0)]}),
        ([0, 1], {"agent": [0, 1]}),
        (["collector_0", "collector_1"], {"collector_agents": ["collector_0", "collector_1"]}),
    ],
)
def test_groups_come_from_names(agents, groups):
    env = dc.PettingZooWrapper(Lives(dict.fromkeys(agents, (0, 2))))
    assert env.group_map == groups
    td = env.rollout(2)
    assert all(table(td, "next", name, "observation") == [[1] * len(g), [2] * len(g)] for name, g in groups.items())


def test_a_group_map_sets_the_order():
    td = run(Lives(), 2, playing(team=[2, 0]), group_map={"team": ["runner_1", "runner_0"]})
    assert table(td, "next", "team", "reward") == [[12, 10], [12, 10]]
    assert table(td, "next", "team", "done") == [[0, 0], [0, 1]]


@pytest.mark.parametrize("space", [None, spaces.Box(0, 99, (2,))])
def test_the_global_state(space):
    env = Lives()
    env.state, env.state_space = lambda: np.array([env.time, len(env.agents)], np.float32), space
    td = run(env, 4, return_state=True)
    assert td["state"].tolist() == [[0, 2], [1, 2], [2, 1], [0, 2]]
    assert td["next", "state"].tolist() == [[1, 2], [2, 1], [3, 0], [1, 2]]


def changed(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (changed(Lives(), possible_agents=None), {}, "set env.possible_agents"),
        (changed(Lives(), possible_agents=["runner_0"]), {}, "agent 'runner_1': add it to possible_agents"),
        (
            changed(Lives(), action_space=lambda agent: spaces.Discrete(2 + int(agent[-1]))),
            {},
            r"'runner' have different action spaces.*group_map=\{'runner_0': \['runner_0'\]",
        ),
        (
            changed(Lives(), observation_space=lambda agent: spaces.Box(0, 9, (1 + int(agent[-1]),))),
            {},
            "different observation spaces",
        ),
        (changed(Lives(), observation_space=lambda agent: spaces.Text(5)), {}, "does not hold arrays"),
        (changed(Lives(), observe=lambda agent: np.zeros(2)), {}, r"'observation'\) should have shape \[1\]"),
        (changed(Lives(), observe=lambda agent: None), {}, "no observation for 'runner_0'"),
        (changed(Lives(), pay=lambda action: [1, 2]), {}, r"'reward'\) should have shape \[1\]"),
        (Lives({"a_0": (1, 2)}), {}, "no living agent after its reset"),
        (Lives({"a_0": (0, 2)}), {"group_map": {"next": ["a_0"]}}, "another name"),
        (Lives({"state_0": (0, 2)}), {"return_state": True}, "another name"),
        (Lives(), {"return_state": True}, r"implements state\(\)"),
        (Lives(), {"group_map": {"a": ["runner_0", "x"]}}, r"leaves out \['runner_1'\] and has the unknown \['x'\]"),
        (Lives(), {"group_map": {"a": ["runner_0", "runner_1"], "b": ["runner_1"]}}, r"repeats \['runner_1'\]"),
        (Lives(), {"group_map": {"a": "runner_0"}}, "a list of one or more agents"),
        (changed(Race(), remove=lambda: None), {}, "again after step.None."),
        (returning(rewards={0: 1.0, 1: 1.0}), {}, r"paid 0, which is not among its possible_agents"),
        (returning(rewards=1.0), {}, "must return five dicts by agent"),
        (changed(Lives(), step=lambda actions: ({}, {}, {}, {})), {}, "must return five dicts by agent"),
        (PaysOnlyThroughLast(), {}, r"last\(\) gives 'player_1' a reward of 7, but .*rewards"),
        (changed(Lives(), observe=lambda agent: np.zeros(2)), {}, r"for agent 'runner_0'"),
        (Lives, {}, "takes a built PettingZoo env"),
    ],
)
def test_an_error_names_the_way_out(env, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        run(env, 10, **options)


@pytest.mark.parametrize("make", [Lives, Race])
def test_what_a_step_raises_counts_as_the_envs(make):
    with pytest.raises(ZeroDivisionError) as caught:
        run(changed(make(), step=lambda action: 1 / 0), 1)
    assert raised_by_env(caught.value)


def test_a_seed_reaches_one_reset_and_the_action_spaces():
    def samples(seed):
        env = dc.PettingZooWrapper(Race())
        env.set_seed(seed)
        env.rollout(20, break_when_any_done=False)
        assert [each for each, _ in env.call("resets")[0][:3]] == [None, seed, None]
        return [[env.env.action_space(agent).sample() for _ in range(20)] for agent in env.env.possible_agents]

    assert samples(0) == samples(0) != samples(1) and samples(0)[0] != samples(0)[1]


@pytest.mark.parametrize(
    ("kind", "batch"), [("dist-sync", dc.SerialEnv), pytest.param("in-process", dc.ParallelEnv, marks=pytest.mark.full)]
)
@pytest.mark.parametrize(("make", "actions"), [(Lives, {"runner": [1, 2]}), (Race, {"player": [1, 0]})])
def test_every_row_of_a_batch_of_envs_equals_the_single_env(kind, batch, make, actions):
    [collected] = collect(kind, lambda: batch(2, make), playing(**actions), frames=14)
    for row in collected.reshape(-1, 7).unbind(0):
        assert_equal(row, run(make(), 7, playing(**actions)), ignore=["collector"])


def test_a_cut_by_the_collector_truncates_the_agents_that_are_still_there():
    [td] = collect("in-process", lambda: Lives({"a_0": (0, 1), "a_1": (0, 9)}), frames=4, max_frames_per_traj=2)
    assert table(td, "next", "a", "done") == [[1, 0], [1, 1]] * 2
    assert table(td, "next", "a", "truncated") == [[0, 0], [0, 1]] * 2
    assert table(td, "a", "mask") == [[1, 1], [0, 1]] * 2


@pytest.mark.parametrize("batch", [dc.SerialEnv, pytest.param(dc.ParallelEnv, marks=pytest.mark.full)])
def test_tasks_reach_the_reset_and_the_log_has_each_agents_return_and_info(batch):
    tasks = [{"options": {"total": total}, "seed": 70 + total} for total in (0, 3, 4)]
    with dc.SyncDataCollector(batch(2, Race), playing(player=[0, 0]), trajs_per_batch=3, tasks=tasks) as running:
        games, episodes = next(running), running.pop_episodes()
        resets = [each[1:] for each in running.call_env("resets")]
    assert resets == [[(70, {"total": 0}), (74, {"total": 4})], [(73, {"total": 3})]]
    assert games["player"].shape == games["next", "player"].shape == (3, 5, 2)
    assert games["next", "player", "observation"][..., 0, 0].tolist() == [
        [1, 2, 3, 4, 5],
        [4, 5, 0, 0, 0],
        [5, 0, 0, 0, 0],
    ]
    assert games["player", "mask"].any(-1).equal(games["collector", "mask"])
    assert [each["returns"] for each in episodes] == [{"player": [1, -1]}, {"player": [-1, 1]}, {"player": [1, -1]}]
    assert all(each["info"] == {"player_0": {"total": 5}, "player_1": {"total": 5}} for each in episodes)


def test_the_log_has_the_last_info_of_an_agent_that_left_early():
    with collector("in-process", Lives, frames=6) as running:
        next(running)
        infos = [each["info"] for each in running.pop_episodes()]
    assert infos == [{"runner_0": {"time": 2}, "runner_1": {"time": 3}}] * 2


@pytest.mark.parametrize("task", [{"player": 0}, {"player": {"observation": {"goal": 1}}}])
def test_a_tasks_entry_may_not_take_the_place_of_a_group_or_lie_inside_an_entry(task):
    with pytest.raises(dc.WorkerError, match="rename the tasks' entry"):
        next(dc.SyncDataCollector(Race, trajs_per_batch=1, tasks=[task]))


def test_gym_wrapper_names_the_right_one():
    with pytest.raises(TypeError, match="PettingZooWrapper"):
        dc.GymWrapper(Lives())


def test_the_log_follows_agents_across_batches():
    def make():
        return Lives({("car", 0): (0, 1), ("car", 1): (0, 3), "bus": (1, 3)})

    with collector("in-process", make, playing(car=[0, 1], bus=[2]), frames=2, batches=3) as running:
        list(running)
        episodes, stats = running.pop_episodes(), running.stats()
    assert [each["returns"] for each in episodes] == [{"car": [10, 33], "bus": [24]}] * 2
    assert [each["return"] for each in episodes] == list(stats["episode_returns"]) == [67 / 3] * 2
    assert episodes[0]["info"] == {"('car', 0)": {"time": 1}, "('car', 1)": {"time": 3}, "bus": {"time": 3}}


def test_an_evaluator_plays_random_legal_games_that_repeat():
    with dc.Evaluator(dc.SerialEnv(3, lambda: Race(mask_in="info")), episodes=20) as evaluator:
        first, second = evaluator.evaluate(), evaluator.evaluate()
    assert_equal(first["batch"], second["batch"], ignore=["collector"])
    paid = first["batch"]["next", "player", "reward"].sum(1)[..., 0].tolist()
    assert [each["returns"]["player"] for each in first["episodes"]] == paid and {*map(tuple, paid)} == {
        (1, -1),
        (-1, 1),
    }
    assert first["returns"] == [0] * 20 and len(set(first["lengths"])) > 1
