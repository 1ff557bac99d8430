"""Stable-Baselines3's policies, as plain modules, act as they do in a loop written by hand."""

import re
from functools import partial

import gymnasium
import pytest
import torch
from tensordict.nn import TensorDictModule

import distcollect as dc
from tests.helpers import ROOT, collect, collector, rows
from tests.policy.third_party import Walk

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
STEPS = 12
ALGORITHMS = [
    ("PPO", False),
    ("PPO", True),
    ("A2C", False),
    ("A2C", True),
    ("SAC", False),
    ("TD3", False),
    ("DQN", True),
]


def policy_of(algorithm, env, kind="MlpPolicy"):
    import stable_baselines3

    options = {} if algorithm in ("PPO", "A2C") else {"buffer_size": 1}
    return getattr(stable_baselines3, algorithm)(kind, env, policy_kwargs={"net_arch": [8]}, seed=0, **options).policy


@torch.no_grad()
def by_hand(env, policy, *, change_at=None, change=None):
    """Each output of the policy on each step."""
    from stable_baselines3.common.utils import obs_as_tensor

    observation, _ = env.reset()
    steps = []
    for t in range(STEPS):
        if t == change_at:
            change(policy)
        one = {key: value[None] for key, value in observation.items()} if env.form == "dict" else observation[None]
        outputs = policy(obs_as_tensor(one, torch.device("cpu")))
        steps.append([output[0] for output in (outputs if isinstance(outputs, tuple) else [outputs])])
        observation, _, terminated, truncated, _ = env.step(steps[-1][0].numpy())
        if terminated or truncated:
            observation, _ = env.reset()
    return dict(zip(["action", "output_1", "output_2"], map(torch.stack, zip(*steps, strict=True)), strict=False))


def assert_same(batch, expected):
    for row in rows(batch):
        for key, values in expected.items():
            assert torch.allclose(row[key], values, atol=1e-6), key


@pytest.mark.parametrize(("algorithm", "discrete"), ALGORITHMS)
def test_a_policy_in_process(algorithm, discrete):
    make = partial(Walk, discrete=discrete)
    policy = policy_of(algorithm, make())
    expected = by_hand(make(), policy)
    for env in (make, dc.SerialEnv(1, make)):
        assert_same(collect("in-process", env, policy, frames=STEPS)[0], expected)
    assert_same(dc.GymWrapper(make()).rollout(STEPS, policy, False), expected)


@pytest.mark.parametrize(("algorithm", "discrete"), [("PPO", True), ("SAC", False), ("DQN", True)])
def test_a_policy_on_nodes_and_after_a_push(algorithm, discrete):
    def negate(policy):
        for parameter in policy.parameters():
            parameter.data.neg_()

    make = partial(Walk, discrete=discrete)
    policy = policy_of(algorithm, make())
    with collector("dist-sync", make, policy, frames=STEPS // 2) as running:
        first = next(running)
        expected = by_hand(make(), policy, change_at=STEPS // 2, change=negate)
        running.update_policy_weights_()
        assert_same(torch.cat([first, next(running)], -1), expected)


def test_a_policy_for_dict_observations_needs_its_keys():
    make = partial(Walk, form="dict")
    policy = policy_of("PPO", make(), "MultiInputPolicy")
    with pytest.raises(dc.WorkerError, match="wrap it in a TensorDictModule"):
        collect("in-process", make, policy, frames=STEPS)
    wrapped = TensorDictModule(
        lambda place, speed: policy({"place": place, "speed": speed}),
        in_keys=["place", "speed"],
        out_keys=["action", "output_1", "output_2"],
    )
    assert_same(collect("dist-sync", dc.SerialEnv(1, make), wrapped, frames=STEPS)[0], by_hand(make(), policy))


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
@pytest.mark.parametrize("algorithm", ["SAC", "TD3", "PPO"])
def test_the_manuals_adapter_acts_as_predict_does(algorithm, kind):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/policies.md").read_text(), re.S)
    exec(next(block for block in blocks if "class Predict" in block), manual := {"__name__": "__main__"})
    make = partial(gymnasium.make, "Pendulum-v1")  # whose actions are from -2 to 2
    policy = policy_of(algorithm, make())
    with collector(kind, [make], manual["Predict"](policy), frames=STEPS, exploration_type="deterministic") as running:
        for _ in range(2):
            [row] = rows(next(running))
            expected, _ = policy.predict(row["observation"].numpy(), deterministic=True)
            assert torch.allclose(row["action"], torch.from_numpy(expected), atol=1e-5)
            for parameter in policy.parameters():
                parameter.data += 1
            running.update_policy_weights_()
    assert row["action"].abs().max() > 1


def test_a_policy_whose_actions_need_rescaling_is_refused_without_it():
    make = partial(gymnasium.make, "Pendulum-v1")
    with pytest.raises(dc.WorkerError, match="gives actions from -1 to 1, not within Box.*predict"):
        collect("in-process", make, policy_of("SAC", make()), frames=1)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "DQN"])
def test_a_whole_model_and_its_normaliser_act_as_they_do_after_learn(algorithm):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    name = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    normaliser = VecNormalize(make_vec_env(name, seed=0))
    options = {"n_steps": 8, "batch_size": 8} if algorithm == "PPO" else {"buffer_size": 100, "learning_starts": 4}
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", normaliser, seed=0, **options)

    def act(observation):
        return torch.as_tensor(model.predict(normaliser.normalize_obs(observation.numpy()), deterministic=True)[0])

    def policy(td):
        return td.update({"action": act(td["observation"]), "count": torch.tensor(normaliser.obs_rms.count)})

    with collector("dist-sync", [partial(gymnasium.make, name)], policy, frames=STEPS) as running:
        for _ in range(3):
            batch = next(running).reshape(-1)
            assert batch["count"].tolist() == pytest.approx([normaliser.obs_rms.count] * STEPS)
            assert torch.allclose(batch["action"], act(batch["observation"]), atol=1e-5)
            model.learn(16)
            running.update_policy_weights_()
