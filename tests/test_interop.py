"""Our batches and collectors with TorchRL's parts."""

import gymnasium
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

import distcollect as dc
from tests.fakes import Count, cartpole, echo
from tests.helpers import collect, rows, values

pytestmark = pytest.mark.full


def test_ppo_parts_take_our_batches_unchanged():
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    critic = ValueOperator(torch.nn.Linear(4, 1), ["observation"])
    [batch] = collect("dist-sync", dc.SerialEnv(2, cartpole), actor, frames=120, seed=0)
    assert batch["action"].argmax(-1).unique().tolist() == [0, 1]

    with torch.no_grad():
        GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch)
        now, later = critic.module(batch["observation"]), critic.module(batch["next", "observation"])
    expected = batch["next", "reward"] + 0.9 * later * ~batch["next", "terminated"] - now
    for t in reversed(range(59)):
        expected[:, :, t] += 0.72 * ~batch["next", "done"][:, :, t] * expected[:, :, t + 1]
    assert batch["next", "done"].any() and torch.allclose(batch["advantage"], expected, atol=1e-4)

    replay = ReplayBuffer(storage=LazyTensorStorage(240, ndim=3))
    replay.extend(batch)
    assert torch.equal(replay[:]["next", "observation"], batch["next", "observation"])
    losses = ClipPPOLoss(actor, critic)(replay.sample(64))
    assert losses["kl_approx"].abs() < 1e-5 and losses["clip_fraction"] == 0  # the recorded log-probabilities are right
    losses["loss_objective"].backward()
    assert logits.module.weight.grad.any()


@pytest.mark.parametrize("transformed", [False, True])
def test_lstm_module_as_a_policy(transformed):
    from torchrl.envs import GymWrapper, InitTracker, TransformedEnv
    from torchrl.modules import LSTMModule, set_recurrent_mode

    lstm = LSTMModule(input_size=1, hidden_size=3, in_key="observation", out_key="features")
    policy = TensorDictSequential(lstm, TensorDictModule(torch.nn.Linear(3, 1), ["features"], ["action"]))

    def make():
        return TransformedEnv(GymWrapper(Count(5)), InitTracker()).append_transform(lstm.make_tensordict_primer())

    batches = collect("dist-sync", make if transformed else lambda: Count(5), policy, frames=7, batches=2)
    episode, _ = lstm.lstm(torch.arange(1.0, 6)[None, :, None])
    for row in rows(torch.cat(batches, -1)):
        assert torch.allclose(row["features"], episode[0].repeat(3, 1)[:14], atol=1e-6)
    with set_recurrent_mode(True):
        assert torch.allclose(lstm(batches[1].exclude("features"))["features"], batches[1]["features"], atol=1e-6)


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_transformed_envs_keep_their_transforms(kind):
    from torchrl.envs import CatFrames, Compose, GymWrapper, RewardSum, SerialEnv, StepCounter, TransformedEnv

    def make():
        batch = SerialEnv(2, [lambda: GymWrapper(Count(2)), lambda: GymWrapper(Count(100))])
        frames = CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["frames"])
        return TransformedEnv(batch, Compose(StepCounter(3), RewardSum(), frames))

    short, long = rows(collect(kind, make, echo, frames=12)[0])[:2]
    assert values(short, "next", "observation") == [2, 3] * 3 and values(short, "next", "terminated") == [0, 1] * 3
    assert values(long, "next", "observation") == [2, 3, 4] * 2 and values(long, "next", "truncated") == [0, 0, 1] * 2
    assert values(short, "next", "episode_reward") == [1, 2] * 3 and values(long, "step_count") == [0, 1, 2] * 2
    assert long["frames"].tolist() == [[1, 1], [1, 2], [2, 3]] * 2
    dc.check_env(make, steps=8)


@pytest.mark.parametrize("categorical", [False, True])
def test_a_torchrl_env_with_random_discrete_actions(categorical):
    from torchrl.envs import GymEnv

    [batch] = collect("dist-sync", lambda: GymEnv("CartPole-v1", categorical_action_encoding=categorical), frames=60)
    action = batch["action"] if categorical else batch["action"].argmax(-1)
    assert torch.equal(batch["next", "observation"][..., 1] > batch["observation"][..., 1], action == 1)
    assert batch["next", "terminated"].any()


def test_a_task_starts_torchrls_gym_env_as_it_starts_the_plain_one():
    from torchrl.envs import GymEnv, StepCounter, TransformedEnv

    def make():
        return TransformedEnv(GymEnv("CartPole-v1"), StepCounter())

    tasks = [{"seed": 3}, {"seed": 4, "options": {"low": 0.1, "high": 0.15}}]
    with dc.SyncDataCollector(make, trajs_per_batch=2, tasks=tasks) as running:
        starts = next(running)["observation"][:, 0].tolist()
    assert starts == [gymnasium.make("CartPole-v1").reset(**task)[0].tolist() for task in tasks]
