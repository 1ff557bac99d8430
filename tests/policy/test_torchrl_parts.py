"""TorchRL's modules and transforms give the batches that its own collector gives.

Each is compared alone in process. A node takes seconds to import TorchRL, so there they are compared stacked.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential, set_interaction_type
from torch import nn

import distcollect as dc
from tests.helpers import collect
from tests.policy.third_party import Walk

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
STEPS = 8


def linear(source, target, inputs=3, outputs=3):
    return TensorDictModule(nn.Linear(inputs, outputs), [source], [target])


def modules(name):
    """The modules that take the policy from "features" to new features, or to the action."""
    from torchrl import modules as m
    from torchrl.data import Bounded, OneHot
    from torchrl.modules.models.exploration import gSDEModule

    box, act = Bounded(-1, 1, (2,)), linear("features", "action", outputs=2)
    logits = linear("features", "logits")
    normal = TensorDictModule(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["features"], ["loc", "scale"])
    values = [linear("features", "action_value"), m.QValueModule(spec=OneHot(3))]
    probabilistic = partial(m.ProbabilisticActor, return_log_prob=True)
    sde = TensorDictModule(
        gSDEModule(2, 3), ["action", "features", "_eps_gSDE"], ["mu", "sigma", "action", "_eps_gSDE"]
    )
    return {
        "lstm": [m.LSTMModule(3, 3, in_key="features", out_key="features"), act],
        "lstm of two layers": [m.LSTMModule(3, 3, num_layers=2, in_key="features", out_key="features"), act],
        "gru": [m.GRUModule(3, 3, in_key="features", out_key="features"), act],
        "consistent dropout": [m.ConsistentDropoutModule(0.5, ["features", "mask"], input_shape=(3,)), act],
        "noisy linear": [TensorDictModule(m.NoisyLinear(3, 3), ["features"], ["features"]), act],
        "gsde": [act, sde],
        "tanh normal": [probabilistic(normal, ["loc", "scale"], distribution_class=m.TanhNormal)],
        "truncated normal": [probabilistic(normal, ["loc", "scale"], distribution_class=m.TruncatedNormal)],
        "tanh": [act, m.TanhModule(["action"], low=-1, high=1)],
        "additive gaussian": [act, m.AdditiveGaussianModule(box)],
        "ornstein-uhlenbeck": [act, m.OrnsteinUhlenbeckProcessModule(box, sigma_min=0.05, n_steps_annealing=9)],
        "discrete q-values": values,
        "discrete epsilon-greedy": [*values, m.EGreedyModule(OneHot(3), eps_init=0.5)],
        "discrete categorical": [probabilistic(logits, ["logits"], distribution_class=m.OneHotCategorical)],
    }[name]


CONTINUOUS = ["lstm", "lstm of two layers", "gru", "consistent dropout", "noisy linear", "gsde", "tanh normal"]
CONTINUOUS += ["truncated normal", "tanh", "additive gaussian", "ornstein-uhlenbeck"]
DISCRETE = ["discrete q-values", "discrete epsilon-greedy", "discrete categorical"]


def policy_of(*names):
    torch.manual_seed(0)
    return TensorDictSequential(linear("observation", "features"), *(part for name in names for part in modules(name)))


def their_env(policy, *, discrete=False, batched=False):
    """TorchRL's env, with the transforms that its collector needs for `policy`."""
    from torchrl import envs
    from torchrl.modules import get_primers_from_module

    makers = [lambda offset=offset: envs.GymWrapper(Walk(discrete=discrete, offset=offset)) for offset in (0, 1)]
    env = envs.TransformedEnv(envs.SerialEnv(2, makers) if batched else makers[0](), envs.InitTracker())
    if "_eps_gSDE" in policy.in_keys:
        return env.append_transform(envs.gSDENoise(state_dim=3, action_dim=2))
    primers = get_primers_from_module(policy)
    return env if primers is None else env.append_transform(primers)


def our_env(*, discrete=False, batched=False):
    makers = [partial(Walk, discrete=discrete, offset=offset) for offset in (0, 1)]
    return dc.SerialEnv(2, makers) if batched else dc.GymWrapper(makers[0]())


def their_batch(env, policy):
    from torchrl.collectors import Collector

    frames = STEPS * env.batch_size.numel()
    with set_interaction_type("random"):  # for the constructor's trial of the policy
        collector = Collector(env, copy.deepcopy(policy), frames_per_batch=frames, total_frames=2 * frames)
    collector.reset()  # its constructor has tried the policy, and drawn from the generator
    batch = torch.cat([batch.clone() for batch in collector], -1)
    collector.shutdown()
    return batch


def assert_as_in_torchrl(expected, kind, make, policy, *, absent=()):
    """Every entry of TorchRL's batch is in each node's, with the same values."""
    batch = torch.cat(collect(kind, make, policy, frames=expected.numel() // 2, batches=2), -1)
    assert expected["next", "done"].sum() >= 2
    for ours in batch.unbind(0) if kind == "dist-sync" else [batch]:
        for key, value in expected.exclude("collector", *absent).items(True, True):
            assert ours[key].dtype == value.dtype and torch.allclose(ours[key], value, atol=1e-6), key
    return batch


UNRECORDED = ["is_init", ("next", "is_init")]


#: With several envs, TorchRL's primers draw these for all rows at once, so the numbers cannot be compared.
EPISODE_NOISE = {"consistent dropout": "mask", "gsde": "_eps_gSDE"}
SAMPLE_ANYWAY = [*EPISODE_NOISE]
MODULE_CASES = [(name, False) for name in CONTINUOUS + DISCRETE]
MODULE_CASES += [(name, True) for name in CONTINUOUS + DISCRETE if name not in EPISODE_NOISE]


@pytest.mark.parametrize(("name", "batched"), MODULE_CASES)
def test_a_module(name, batched):
    policy, options = policy_of(name), {"discrete": name in DISCRETE, "batched": batched}
    expected = their_batch(their_env(policy, **options), policy)
    assert_as_in_torchrl(expected, "in-process", partial(their_env, policy, **options), policy)
    absent = [*UNRECORDED, *(("next", key) for key in EPISODE_NOISE.values())]
    assert_as_in_torchrl(expected, "in-process", partial(our_env, **options), policy, absent=absent)


@pytest.mark.parametrize(
    "names", [["lstm", "tanh normal", "additive gaussian", "ornstein-uhlenbeck"], ["gru", "discrete epsilon-greedy"]]
)
def test_modules_on_nodes(names):
    policy, options = policy_of(*names), {"discrete": names[-1] in DISCRETE, "batched": True}
    expected = their_batch(their_env(policy, **options), policy)
    assert_as_in_torchrl(expected, "dist-sync", partial(our_env, **options), policy)


@pytest.mark.parametrize("name", CONTINUOUS + DISCRETE)
def test_a_served_module_records_what_a_workers_own_does(name):
    make, policy = partial(our_env, discrete=name in DISCRETE), policy_of(name)
    own, served = (
        collect("multi-sync", make, policy, frames=STEPS, exploration_type="deterministic", inference=inference)[0]
        for inference in ("worker", "node")
    )
    assert set(own.keys(True, True)) == set(served.keys(True, True))
    for key, value in own.items(True, True):
        assert value.shape == served[key].shape, key
        assert name in SAMPLE_ANYWAY or torch.allclose(served[key], value, atol=1e-5), key


@pytest.mark.parametrize("inference", ["worker", "node"])
@pytest.mark.parametrize(("name", "key"), EPISODE_NOISE.items())
def test_noise_that_lasts_an_episode_is_drawn_anew_for_the_next(name, key, inference):
    options = {"frames_per_batch": 60, "init_random_frames": 60, "inference": inference}
    with dc.MultiSyncDataCollector([our_env(batched=True)], policy_of(name), **options) as collector:
        next(collector)
        batch = next(collector).reshape(-1)
    ids = batch["collector", "traj_ids"]
    episodes = [batch[key][ids == each] for each in ids.unique()]
    assert all((noise == noise[0]).all() for noise in episodes)
    firsts = torch.stack([noise[0] for noise in episodes])
    assert len(firsts.unique(dim=0)) > 3 and (firsts != 0).float().mean() > 0.3


def test_gae_with_an_lstm_critic():
    from torchrl.modules import set_recurrent_mode
    from torchrl.objectives.value import GAE

    policy = policy_of("lstm")
    critic = TensorDictSequential(*list(policy.module)[:2], linear("features", "state_value", outputs=1))
    theirs = their_batch(their_env(policy, batched=True), policy)
    ours = assert_as_in_torchrl(theirs, "in-process", partial(our_env, batched=True), policy)
    [inside_a_function] = collect("in-process", partial(our_env, batched=True), lambda td: policy(td), frames=32)
    with torch.no_grad(), set_recurrent_mode(True):
        for batch in (theirs, ours, inside_a_function):
            GAE(gamma=0.9, lmbda=0.8, value_network=critic, deactivate_vmap=True)(batch)
            assert torch.allclose(batch["advantage"], theirs["advantage"], atol=1e-5) and batch["advantage"].any()


def transforms():
    from torchrl import envs as e
    from torchrl.data import Unbounded

    def to(name):
        return {"in_keys": ["observation"], "out_keys": [name]}

    return {
        "DoubleToFloat": e.DoubleToFloat,
        "FrameSkipTransform": lambda: e.FrameSkipTransform(2),
        "StepCounter": lambda: e.StepCounter(5),
        "InitTracker": e.InitTracker,
        "RewardSum": e.RewardSum,
        "RewardScaling": lambda: e.RewardScaling(1.0, 0.5),
        "RewardClipping": lambda: e.RewardClipping(-0.5, 0.5),
        "SignTransform": lambda: e.SignTransform(**to("sign")),
        "ObservationNorm": lambda: e.ObservationNorm(0.5, 2.0, in_keys=["observation"]),
        "CatFrames": lambda: e.CatFrames(3, dim=-1, **to("frames")),
        "ClipTransform": lambda: e.ClipTransform(low=-0.3, high=0.3, **to("clipped")),
        "TimeMaxPool": lambda: e.TimeMaxPool(T=2, **to("pooled")),
        "UnsqueezeTransform": lambda: e.UnsqueezeTransform(-1, **to("column")),
        "CatTensors": lambda: e.CatTensors(["observation"], "joined", del_keys=False),
        "RenameTransform": lambda: e.RenameTransform(create_copy=True, **to("copy")),
        "TensorDictPrimer": lambda: e.TensorDictPrimer(noise=Unbounded(2), random=True, expand_specs=True),
        "TargetReturn": lambda: e.TargetReturn(5.0, out_keys=["target"]),
        "ToTensorImage": lambda: e.Compose(e.ToTensorImage(), e.GrayScale()),
        "ExcludeTransform": lambda: e.ExcludeTransform("pixels"),
        "FiniteTensorDictCheck": e.FiniteTensorDictCheck,
    }


TRANSFORMS = """DoubleToFloat FrameSkipTransform StepCounter InitTracker RewardSum RewardScaling RewardClipping
    SignTransform ObservationNorm CatFrames ClipTransform TimeMaxPool UnsqueezeTransform CatTensors RenameTransform
    TensorDictPrimer TargetReturn ToTensorImage ExcludeTransform FiniteTensorDictCheck""".split()  # noqa: SIM905


def transformed(names, *, batched):
    from torchrl import envs

    dtype = np.float64 if "DoubleToFloat" in names else np.float32
    makers = [
        lambda offset=offset: envs.GymWrapper(Walk(offset=offset, dtype=dtype, form="pixels")) for offset in (0, 1)
    ]
    base = envs.SerialEnv(2, makers) if batched else makers[0]()
    return envs.TransformedEnv(base, envs.Compose(*(transforms()[name]() for name in names)))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, batched):
    make, policy = partial(transformed, [name], batched=batched), policy_of("tanh")
    assert_as_in_torchrl(their_batch(make(), policy), "in-process", make, policy)


def test_transforms_on_nodes():
    names = [name for name in TRANSFORMS if name != "ExcludeTransform"]
    make, policy = partial(transformed, names, batched=False), policy_of("tanh")
    assert_as_in_torchrl(their_batch(make(), policy), "dist-sync", make, policy)
