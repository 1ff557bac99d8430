"""A few real envs of mpe2 and PettingZoo. `python -m benchmarks.agent_envs` checks them all."""

import pytest
import torch

import distcollect as dc
from tests.envs.libs.plain_pettingzoo import assert_no_random_move_is_illegal, assert_two_nodes_equal_a_plain_loop, make
from tests.helpers import collect

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", ["mpe2/simple_speaker_listener_v4", "classic/tictactoe-v3"])
def test_two_nodes_equal_a_plain_loop(name):
    assert_two_nodes_equal_a_plain_loop(name)


def test_no_random_move_of_tic_tac_toe_is_illegal():
    assert_no_random_move_is_illegal("classic/tictactoe-v3", moves=1000)


def test_call_env_reaches_the_env_inside_a_parallel_wrapper():
    env = dc.PettingZooWrapper(make("mpe2/simple_spread_v4", "parallel", max_cycles=3))
    assert not hasattr(env.env, "max_cycles") and env.call("max_cycles") == [3]


@pytest.mark.parametrize(
    ("name", "interface", "group"),
    [("mpe2/simple_spread_v4", "parallel", "agent"), ("classic/tictactoe-v3", "aec", "player")],
)
def test_batches_go_unchanged_through_torchrls_modules_and_losses(name, interface, group):
    from tensordict.nn import TensorDictModule
    from torchrl.modules import MaskedCategorical, MultiAgentMLP, ProbabilisticActor
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    torch.manual_seed(0)
    probe = dc.PettingZooWrapper(make(name, interface))
    observed = probe.observation_spec[group, "observation"]
    agents, inputs = observed.shape[0], observed.shape[1:].numel()

    def network(outputs, key, centralized):
        net = MultiAgentMLP(inputs, outputs, agents, centralized=centralized, share_params=True, num_cells=[16])
        in_float32 = torch.nn.Sequential(ToFloat(), torch.nn.Flatten(1 - len(observed.shape)), net)
        return TensorDictModule(in_float32, [(group, "observation")], [(group, key)])

    masked = "action_mask" in probe.observation_spec[group]
    actor = ProbabilisticActor(
        network(probe.action_spec[group, "action"].n, "logits", centralized=False),
        in_keys={"logits": (group, "logits")} | ({"mask": (group, "action_mask")} if masked else {}),
        out_keys=[(group, "action")],
        distribution_class=MaskedCategorical if masked else torch.distributions.Categorical,
        distribution_kwargs={"neg_inf": -1e9} if masked else {},
        return_log_prob=True,
    )
    critic = network(1, "state_value", centralized=True)
    [batch] = collect("dist-sync", lambda: dc.SerialEnv(2, lambda: make(name, interface)), actor, frames=60, seed=0)

    keys = {key: (group, key) for key in ("reward", "done", "terminated", "advantage", "value_target")}
    keys["value"] = (group, "state_value")
    gae = GAE(gamma=0.9, lmbda=1.0, value_network=critic)
    gae.set_keys(**keys)
    with torch.no_grad():
        gae(batch)
        after = critic(batch["next"].clone())[group]
    assert after["done"].any()
    target = after["state_value"][..., -1, :, :]
    for t in reversed(range(batch.shape[-1])):
        step = after[:, :, t]
        target = step["reward"] + 0.9 * ~step["terminated"] * step["state_value"].where(step["done"], target)
        torch.testing.assert_close(batch[group, "value_target"][:, :, t], target, rtol=1e-4, atol=1e-4)

    loss = ClipPPOLoss(actor, critic, normalize_advantage=False)
    loss.set_keys(action=(group, "action"), **keys)
    losses = loss(batch)
    # The weights are those that collected the batch, so every ratio is 1.
    torch.testing.assert_close(losses["loss_objective"], -batch[group, "advantage"].mean(), rtol=1e-3, atol=1e-4)
    loss.loss_mask_key = (group, "mask")
    losses = loss(batch)
    of_movers = batch[group, "advantage"][batch[group, "mask"]]
    torch.testing.assert_close(losses["loss_objective"], -of_movers.mean(), rtol=1e-3, atol=1e-4)
    (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in loss.parameters())


class ToFloat(torch.nn.Module):
    def forward(self, observation):
        return observation.float()
