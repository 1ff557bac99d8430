"""The shortcuts that a long tape takes give what a plain loop gives, and refuse what it would trip over."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import distcollect as dc
from distcollect.compat.modules import bound_forward
from distcollect.compat.wrappers import past_idle_wrappers

STEPS = 30


class Counter(gymnasium.Env):
    """Shows its count of steps in one array that it reuses. From step 20 on, `later` changes what it returns."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, later=lambda seen: seen, shape=(3,), info=lambda count: {}):
        self.observation_space = gymnasium.spaces.Box(-99, 99, shape, np.float32)
        self.later, self.info, self.seen, self.count = later, info, np.zeros(shape, np.float32), 0

    def show(self, value):
        self.seen[...] = value
        return self.later(self.seen) if self.count >= 20 else self.seen

    def reset(self, *, seed=None, options=None):
        return self.show(-self.count), {}

    def step(self, action):
        assert type(action) is int
        self.count += 1
        return self.show(self.count), self.count, self.count % 7 == 0, False, self.info(self.count)


def first_batch(make, policy=None, *, rows=1):
    env = make if rows == 1 else lambda: dc.SerialEnv(rows, make)
    with dc.SyncDataCollector(env, policy, frames_per_batch=rows * STEPS) as collector:
        return next(collector).reshape(rows, STEPS)


def assert_counts(batch):
    counts = torch.arange(STEPS, dtype=torch.float32)
    for key, expected in (
        ("observation", counts.where(counts % 7 > 0, -counts)),
        (("next", "observation"), counts + 1),
    ):
        assert (batch[key].reshape(*batch.shape, -1) == expected[:, None]).all()
    assert (batch["next", "reward"][..., 0] == counts + 1).all()


SAME_VALUES = {
    "reused": lambda seen: seen,
    "list": lambda seen: seen.tolist(),
    "float64": lambda seen: seen.astype(np.float64),
    "int32, of the same width": lambda seen: seen.astype(np.int32),
    "big-endian": lambda seen: seen.astype(">f4"),
    "one more dimension": lambda seen: seen[None],
    "strided": lambda seen: np.stack([seen, seen + 1], axis=-1)[..., 0],
    "tensor": torch.from_numpy,
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("form", SAME_VALUES)
def test_an_observation_may_come_in_another_form_in_mid_run(form, shape, rows):
    assert_counts(first_batch(lambda: Counter(SAME_VALUES[form], shape), rows=rows))


@pytest.mark.parametrize(
    "later", [lambda seen: seen[:1], lambda seen: np.tile(seen, 2), lambda seen: seen + 1j, lambda seen: seen.tobytes()]
)
def test_one_that_no_longer_fits_is_refused_by_name(later):
    with pytest.raises(dc.WorkerError, match="'observation' should have shape"):
        first_batch(lambda: Counter(later), rows=2)


def test_an_entry_that_widens_after_some_ends_keeps_their_final_values():
    def make():
        return dc.GymWrapper(Counter(info=lambda count: {"n": count + (0.5 if count > 15 else 0)}), info_keys=["n"])

    with pytest.warns(UserWarning, match="widened"):
        batch = first_batch(make, rows=2)
    assert batch["next", "n"].tolist() == [[count + (0.5 if count > 15 else 0) for count in range(1, STEPS + 1)]] * 2


class Scores(nn.Module):
    def __init__(self, later):
        super().__init__()
        self.later = later

    def forward(self, seen):
        scores = seen[..., :2].clone()
        is_late = seen.max() > 20
        seen.zero_()  # which must not reach the batch
        return self.later(scores) if is_late else scores


def test_a_policy_that_edits_its_input_spoils_nothing():
    assert_counts(first_batch(Counter, Scores(lambda scores: scores), rows=2))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda scores: scores * torch.nan, "NaN in 'action'"),
        (lambda scores: scores[..., :1], r"wrote 'action' with shape \[2\] .* later with shape \[1\]"),
        (lambda scores: scores.double(), "wrote 'action' .* later .* float64"),
    ],
)
def test_scores_that_go_wrong_in_mid_run_are_refused_by_name(later, message):
    with pytest.raises(dc.WorkerError, match=message):
        first_batch(Counter, Scores(later), rows=2)


def test_the_time_limit_counts_on_through_batches_and_resets():
    env, plain = (gymnasium.make("CartPole-v1", max_episode_steps=13) for _ in range(2))
    with dc.SyncDataCollector(lambda: env, frames_per_batch=STEPS, seed=0) as collector:
        batch = torch.cat(list(itertools.islice(collector, 8)))
        assert past_idle_wrappers(env) == (env.unwrapped, env)
    plain.reset()
    for step in batch:
        plain.unwrapped.state = step["observation"].double().numpy()
        seen, _, terminated, truncated, _ = plain.step(int(step["action"].argmax()))
        assert np.allclose(step["next", "observation"], seen, atol=1e-6)
        assert (step["next", "terminated"].item(), step["next", "truncated"].item()) == (terminated, truncated)
        if terminated or truncated:
            plain.reset()
    assert batch["next", "truncated"].any() and batch["next", "terminated"].any()


@pytest.mark.parametrize("depth", range(4))
@pytest.mark.parametrize("on_its_class", [False, True])
def test_a_step_that_is_replaced_between_batches_is_called(depth, on_its_class, monkeypatch):
    layer = env = gymnasium.make("Pendulum-v1")
    for _ in range(depth):
        layer = layer.env
    original = type(layer).step

    def step(self, action):
        seen, _, *rest = original(self, action)
        return seen, 7.0, *rest

    with dc.SyncDataCollector(lambda: env, frames_per_batch=STEPS) as collector:
        next(collector), next(collector)
        monkeypatch.setattr(*((type(layer), "step", step) if on_its_class else (layer, "step", step.__get__(layer))))
        assert (next(collector)["next", "reward"] == 7).all()


def stack():
    inner = nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.5), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), inner, nn.Linear(8, 1, bias=False))


def test_a_bound_stack_gives_the_same_bits():
    net, seen = stack(), torch.randn(5, 3)
    bound = bound_forward(net)
    assert bound is not net
    outputs = [(torch.manual_seed(0), call(seen))[1] for call in (net, bound)]
    assert torch.equal(*outputs)


class Doubled(nn.Linear):
    def forward(self, seen):
        return 2 * super().forward(seen)


CHANGES = {
    "hook": lambda net, patch: net[1].register_forward_hook(lambda module, inputs, output: output * 2),
    "hook on the whole": lambda net, patch: net.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2),
    "own forward": lambda net, patch: patch.setattr(net[3], "forward", lambda seen: seen[..., :1]),
    "patched class": lambda net, patch: patch.setattr(nn.Linear, "forward", lambda self, seen: seen @ self.weight.T),
    "subclass": lambda net, patch: net.__setitem__(0, Doubled(3, 8)),
    "parametrized": lambda net, patch: nn.utils.parametrizations.weight_norm(net[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_module_is_called_as_it_is(change, monkeypatch):
    CHANGES[change](net := stack(), monkeypatch)
    assert bound_forward(net) is net


def test_a_global_hook_sees_every_layer():
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: None):
        net = stack()
        assert bound_forward(net) is net


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: TensorDictModule(net, ["observation"], ["action"])])
def test_a_bound_stack_acts_with_each_push(wrap):
    net = stack().eval()
    with dc.SyncDataCollector(lambda: gymnasium.make("Pendulum-v1"), wrap(net), frames_per_batch=100) as collector:
        for batch in itertools.islice(collector, 3):
            torch.testing.assert_close(batch["action"], net(batch["observation"]).detach())
            net[0].weight.data += 1
            collector.update_policy_weights_()


@pytest.mark.parametrize("options", [{"frames_per_batch": STEPS}, {"trajs_per_batch": 1}])
@pytest.mark.parametrize(("later", "message"), [(torch.nan, "policy wrote NaN in 'action'"), (torch.inf, "Overflow")])
def test_an_env_that_trips_over_a_nan_action_is_not_blamed(later, message, options):
    class Rounding(Counter):
        action_space = gymnasium.spaces.Box(-1, 1, (2,))

        def step(self, action):
            seen, reward, *_ = super().step(int(action[0]))
            return seen, reward, False, False, {}

    with (
        dc.SyncDataCollector(Rounding, Scores(lambda scores: scores * later), **options) as collector,
        pytest.raises(dc.WorkerError) as raised,
    ):
        next(collector)
    assert message in raised.value.message.splitlines()[0]
