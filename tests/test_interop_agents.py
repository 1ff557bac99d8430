"""TorchRL's envs with groups of agents give the same data through our collectors as through their own `rollout`."""

import pytest
import torch
from tensordict import TensorDict

import distcollect as dc
from tests.helpers import collect, rows

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:the env gives no reward at the root")]


def zoo(make, **options):
    """TorchRL's wrapper of a PettingZoo env, whose episodes all start alike whatever it is seeded with."""
    from torchrl.envs import PettingZooWrapper

    env = make()
    reset = env.reset
    env.reset = lambda seed=None, options=None: reset(seed=7)
    return PettingZooWrapper(env, **options)


def spread(**options):
    from mpe2 import simple_spread_v4

    return zoo(lambda: simple_spread_v4.parallel_env(max_cycles=5, **options), return_state=True)


def tag():
    from mpe2 import simple_tag_v4

    return zoo(lambda: simple_tag_v4.parallel_env(max_cycles=5), categorical_actions=False)


def tictactoe(**options):
    import pettingzoo

    return zoo(lambda: pettingzoo.make("aec", "classic/tictactoe-v3"), use_mask=True, **options)


def games():
    """A batched env that resets some of its envs only."""
    from torchrl.envs import SerialEnv

    return SerialEnv(3, tictactoe)


def robot():
    from torchrl.data import Bounded, Composite, Unbounded
    from torchrl.envs import EnvBase

    class Robot(EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = Composite(robot=Composite(place=Unbounded(1)))
            self.reward_spec = Unbounded(1)
            self.action_spec = Composite(robot=Composite(action=Bounded(0.5, 1, (1,))))

        def _reset(self, td):
            return TensorDict(robot={"place": torch.zeros(1)})

        def _step(self, td):
            place = td["robot", "place"] + td["robot", "action"]
            return TensorDict(robot={"place": place}, reward=-place, done=place > 3)

        def _set_seed(self, seed):
            pass

    return Robot()


ENVS = {
    "robot": robot,
    "spread": spread,
    "continuous spread": lambda: spread(continuous_actions=True),
    "tag, in two groups": tag,
    "tic-tac-toe": tictactoe,
    "a batch of games": games,
}


def assert_equals_own_rollout(make, batch):
    """Replay the batch's actions through the env's own `rollout`."""
    env, steps = make(), iter(batch.unbind(-1))
    env.set_seed(0)
    own = env.rollout(
        batch.shape[-1], lambda td: td.update(next(steps).select(*env.action_keys)), break_when_any_done=False
    )
    assert own["next", "done"].any()
    for key, value in own.items(True):
        assert batch[key].shape == value.shape, key
        assert not isinstance(value, torch.Tensor) or torch.equal(batch[key], value), key
    added = set(batch.exclude("collector").keys(True, True)) - set(own.keys(True, True))
    assert all(key in ("truncated", ("next", "reward")) or key[-1] == "truncated" for key in added), added
    total = sum(own["next"][key].reshape(*own.shape, -1).sum(-1, keepdim=True) for key in env.reward_keys)
    assert torch.allclose(batch["next", "reward"], total, atol=1e-5)


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_batches_equal_the_envs_own_rollout(make):
    batches = collect("in-process", make, frames=12 * make().batch_size.numel(), batches=2, seed=0)
    assert_equals_own_rollout(make, torch.cat(batches, -1))
    dc.check_env(make, steps=12)


def test_batches_of_such_envs_equal_their_own_rollouts():
    policy = dc.RandomPolicy(tag().full_action_spec)
    for row in rows(collect("in-process", dc.SerialEnv(2, tag), policy, frames=24)[0]):
        assert_equals_own_rollout(tag, row)


def test_our_cuts_end_the_returns_of_gae():
    from tensordict.nn import TensorDictModule
    from torchrl.objectives.value import GAE

    [batch] = collect("in-process", spread, frames=6, max_frames_per_traj=3)
    batch["next", "agent", "reward"] = torch.ones(6, 3, 1)
    critic = TensorDictModule(lambda seen: 0 * seen[..., :1], [("agent", "observation")], [("agent", "value")])
    gae = GAE(gamma=1.0, lmbda=1.0, value_network=critic)
    gae.set_keys(**{name: ("agent", name) for name in ("reward", "done", "terminated", "value")})
    assert gae(batch)["value_target"][..., 0].T.tolist() == [[3, 2, 1, 3, 2, 1]] * 3


@pytest.mark.parametrize("categorical", [False, True])
def test_random_games_of_tic_tac_toe_are_never_forfeited(categorical):
    [batch] = collect("in-process", lambda: tictactoe(categorical_actions=categorical), frames=100, seed=0)
    assert (batch["next", "reward"] == 0).all() and batch["next", "done"].sum() > 10  # a forfeit sums to -1
    for player in (batch["player_1"], batch["player_2"]):
        action = player["action"] if categorical else player["action"].argmax(-1)
        assert player["action_mask"].gather(-1, action[..., None]).all()


def test_a_group_whose_agents_differ_gets_an_error_that_names_the_way_out():
    from mpe2 import simple_tag_v4
    from torchrl.envs import MarlGroupMapType

    with pytest.raises(ValueError, match="give them groups of their own"):
        dc.check_env(lambda: zoo(simple_tag_v4.parallel_env, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP))
