"""Nested actions, rewards and flags, in every place where an env can be used."""

import contextlib
import warnings

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import distcollect as dc
from distcollect.data.schema import Role
from tests.agents import SIZES, TeamsArray, TeamsTD, assert_follows_the_rules, first_legal
from tests.helpers import collect, collector, sampled, values

pytestmark = pytest.mark.filterwarnings("ignore:the env gives no reward at the root")

ENVS = [TeamsTD, TeamsArray]
HOSTS = {
    "alone": lambda cls: cls(),
    "serial": lambda cls: dc.SerialEnv(2, cls),
    "two deep": lambda cls: dc.SerialEnv(2, lambda: dc.SerialEnv(3, cls)),
    "parallel": lambda cls: dc.ParallelEnv(2, cls),
}
CASES = [(cls, host) for cls in ENVS for host in HOSTS]
HOSTED = sampled(CASES, quick=[case for case in CASES if case[1] != "parallel"])


@pytest.mark.parametrize(("cls", "host"), HOSTED)
def test_groups_in_rollouts_steps_and_batches(cls, host):
    with contextlib.closing(HOSTS[host](cls)) as env:
        for policy in (None, first_legal, dc.RandomPolicy(env.action_spec)):
            assert_follows_the_rules(env.rollout(7, policy, break_when_any_done=False))
        td = dc.RandomPolicy(env.action_spec, env.action_key)(env.reset())
        following = env.step(td)["next"]
        for group, size in SIZES.items():
            assert env.observation_spec[group].shape == td[group].shape == (*env.batch_size, size)
            assert following[group].shape == td[group].shape
            assert torch.equal(following[group, "reward"][..., 0], td[group, "action"] + 1.0)
        assert ("reward" in following) == (cls is TeamsTD)
        for batch in collect("in-process", env, first_legal, frames=24, batches=2, max_frames_per_traj=3):
            assert_follows_the_rules(batch, cut_at=3)
            assert batch["red"].names[-2:] == ["time", None] and (batch["red", "value"] == 1).all()


@pytest.mark.parametrize("cls", ENVS)
def test_check_env_takes_groups(cls):
    dc.check_env(cls, steps=12)
    dc.check_env(dc.SerialEnv(2, cls), steps=12)

    def wrong():
        env = cls()
        env.observation_spec["blue", "observation"] = dc.BoundedTensorSpec(0, 2, (2, 1))
        return env

    with pytest.raises(ValueError, match=r"\('blue', 'observation'\) is out of bounds after step 3"):
        dc.check_env(wrong)


@pytest.mark.parametrize("cls", ENVS)
@pytest.mark.parametrize("frames", [4, 5])
def test_the_cut_at_the_end_of_a_batch_ends_every_agent(cls, frames):
    for batch in collect("in-process", cls, frames=frames, batches=2, reset_at_each_iter=True):
        assert_follows_the_rules(batch, cut_at=frames)


@pytest.mark.parametrize("cls", ENVS)
def test_split_trajectories_and_the_warm_up_keep_groups(cls):
    options = {"frames": 14, "batches": 2, "split_trajs": True, "init_random_frames": 14}
    for batch in collect("in-process", dc.SerialEnv(2, cls), first_legal, **options):
        assert batch.shape[0] == 4
        assert_follows_the_rules(batch)


@pytest.mark.parametrize("cls", sampled(ENVS, quick=[TeamsTD]))
def test_groups_come_from_nodes(cls):
    options = {"frames": 8, "batches": 2, "init_random_frames": 16, "max_frames_per_traj": 4}
    for batch in collect("dist-sync", dc.SerialEnv(2, cls), first_legal, **options):
        assert batch.shape == (2, 2, 4)
        assert_follows_the_rules(batch, cut_at=4)


@pytest.mark.parametrize(("cls", "host"), sampled(CASES, quick=[case for case in CASES if case[1] != "parallel"]))
def test_whole_episodes_keep_groups_and_the_log_has_each_agents_return(cls, host):
    options = {"trajs_per_batch": 3, "init_random_frames": 1, "max_frames_per_traj": 4, "seed": 0}
    with dc.SyncDataCollector(lambda: HOSTS[host](cls), first_legal, **options) as running:
        for batch in (next(running) for _ in range(2)):
            assert batch.shape == (3, 4)
            assert_follows_the_rules(batch, cut_at=4)
            for row, episode in zip(batch["next"].unbind(0), running.pop_episodes(), strict=True):
                assert episode["returns"] == {group: row[group, "reward"].sum(0)[:, 0].tolist() for group in SIZES}
                total = sum(map(sum, episode["returns"].values()))
                assert episode["return"] == (total if cls is TeamsTD else total / sum(SIZES.values()))
                assert episode["end"] == "truncated"


@pytest.mark.parametrize("cls", ENVS)
@pytest.mark.parametrize("traj_format", ["padded", "cat"])
def test_episodes_of_different_lengths_keep_groups(cls, traj_format):
    lengths = [70, 3]  # one outlasts the tape
    env = dc.SerialEnv(2, cls, [{"length": length} for length in lengths])
    with dc.SyncDataCollector(env, trajs_per_batch=2, traj_format=traj_format) as running:
        batch = next(running)
    episodes = batch.split(lengths) if traj_format == "cat" else batch.unbind(0)
    for episode, length in zip(episodes, lengths, strict=True):
        assert_follows_the_rules(episode, length=length)
        assert values(episode, "next", "done").index(True) == length - 1


def test_nested_rewards_are_summed_at_the_root_with_one_warning():
    with pytest.warns(UserWarning, match=r"sum of all in \('red', 'reward'\) and \('blue', 'reward'\)") as caught:
        [batch] = collect("in-process", TeamsTD, frames=10)
    assert len(caught) == 1
    assert torch.equal(batch["next", "reward"], sum(batch["next", group, "reward"].sum(1) for group in SIZES))


def test_a_root_reward_is_kept_and_an_array_env_needs_none():
    class Shared(TeamsTD):
        def _step(self, td):
            return super()._step(td).set("reward", torch.tensor([0.5]))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert values(Shared().rollout(3), "next", "reward") == [0.5] * 3
        assert "reward" not in TeamsArray().rollout(3)["next"]


def test_an_env_with_flags_only_in_groups_is_told_why_it_is_not_reset():
    class Endless(TeamsTD):
        def _step(self, td):
            return super()._step(td).exclude("done").set("reward", torch.zeros(1))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Endless().rollout(4)
    with pytest.warns(UserWarning, match="not reset, since it gives no 'done' at the root"):
        assert not Endless().rollout(6)["next", "done"].any()


def test_masks_have_their_role():
    masks = TeamsArray().schema.keys_with(Role.MASK)
    assert set(masks) == {(group, name) for group in SIZES for name in ("mask", "action_mask")}


@pytest.mark.parametrize("cls", ENVS)
def test_a_plain_module_serves_one_group_only(cls):
    network = torch.nn.Linear(1, 4)
    result = cls(sizes={"red": 3}).rollout(3, network)
    assert torch.equal(result["red", "action"], network(result["red", "observation"]))
    network.register_forward_hook(lambda module, inputs, logits: torch.distributions.Categorical(logits=logits))
    red = cls(sizes={"red": 3}).rollout(3, network)["red"]
    assert torch.allclose(red["action_log_prob"], network(red["observation"]).log_prob(red["action"]))
    with pytest.raises(TypeError, match="one action tensor, but the env takes several"):
        cls().rollout(3, network)


class Robot(dc.EnvBase):
    """One nested action. It edits its input, and adds each action to the reward that it finds there."""

    action_key = ("robot", "action")

    def __init__(self, whole_spec=True):
        super().__init__()
        number = dc.UnboundedContinuousTensorSpec(1)
        self.observation_spec = dc.CompositeSpec({("robot", "count"): number, ("last", "reward"): number})
        self.action_spec = dc.CompositeSpec({self.action_key: number}) if whole_spec else number

    def _reset(self, td):
        return TensorDict(robot={"count": torch.zeros(1), "reward": torch.zeros(1)}, last={"reward": torch.ones(1)})

    def _step(self, td):
        robot = td["robot"]
        robot["count"], robot["reward"] = robot["count"] + 1, robot["reward"] + robot["action"]
        td["done"] = robot["done"] = robot["count"] == 3
        return td

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("whole_spec", [False, True])
def test_one_nested_action_in_an_env_that_edits_its_input(whole_spec):
    env = dc.SerialEnv(2, lambda: Robot(whole_spec))
    for policy in (None, dc.RandomPolicy(Robot(whole_spec).action_spec)):
        result = env.rollout(6, policy, break_when_any_done=False)
        paid = result["robot", "action"].reshape(2, 2, 3).cumsum(-1).reshape(2, 6, 1)
        assert torch.allclose(result["next", "robot", "reward"], paid, atol=1e-6)
        assert torch.equal(result["next", "reward"], result["next", "robot", "reward"])
        assert values(result[1], "next", "robot", "terminated") == [0, 0, 1] * 2
        assert values(result[1], "last", "reward") == [1] * 6  # it is declared, and so is an observation


def test_a_nested_reward_that_is_left_out_is_zero():
    class Sparse(TeamsTD):
        def _step(self, td):
            result = super()._step(td)
            return result if result["done"] else result.exclude(("blue", "reward"))

    batch = torch.cat(collect("in-process", Sparse, first_legal, frames=6, batches=2))
    assert (batch["next", "blue", "reward"][:, 1, 0] > 0).tolist() == values(batch, "next", "done")


def test_objects_in_a_group_have_its_dimensions():
    class Named(TeamsTD):
        def __init__(self):
            super().__init__()
            self.observation_spec["blue", "name"] = dc.NonTensorSpec((2,))

        def _reset(self, td):
            return self._named(super()._reset(td))

        def _step(self, td):
            return self._named(super()._step(td))

        def _named(self, td):
            td["blue"].batch_size = (2,)
            return td.set(("blue", "name"), NonTensorStack(NonTensorData("a"), NonTensorData("b")))

    [batch] = collect("in-process", Named, frames=6)
    assert batch["blue"].shape == (6, 2) and batch["next", "blue"].get("name").tolist() == [["a", "b"]] * 6


class Cameras(TeamsTD):
    def __init__(self):
        super().__init__()
        self.observation_spec["red", "pixels"] = dc.BoundedTensorSpec(0, 255, (3, 32, 32), dtype=torch.uint8)

    def _reset(self, td):
        return self._film(super()._reset(td))

    def _step(self, td):
        return self._film(super()._step(td))

    def _film(self, td):
        return td.set(("red", "pixels"), pictures(td["red", "observation"]))


def pictures(count):
    return (count + torch.arange(3)[:, None])[..., None].expand(*count.shape[:-1], 32, 32).to(torch.uint8)


@pytest.mark.full
def test_the_images_of_agents_are_compressed():
    with collector("dist-sync", Cameras, frames=12, batches=1, compression="zstd") as running:
        batch = next(running)
        assert running.stats()["bytes_received"] < batch["red", "pixels"].numel() / 4
    assert_follows_the_rules(batch)
    for td in (batch["red"], batch["next", "red"]):
        assert torch.equal(td["pixels"], pictures(td["observation"]))
