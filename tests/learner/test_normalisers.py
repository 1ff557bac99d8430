"""`RunningNorm` and `RewardScaler`, against plain float64 references."""

import io
import itertools
import math
import os
import signal

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import distcollect as dc
from distcollect.learner import normalisers
from tests.episode_fakes import Dice
from tests.fakes import Count
from tests.helpers import collector, sampled, values
from tests.ranks import on_ranks, world

MASK = ("collector", "mask")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def normalised(x, seen, clip=10):
    seen = np.asarray(seen, np.float64)
    return np.clip((np.asarray(x, np.float64) - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8), -clip, clip)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1e5, np.float32), (1e9, np.float64), (100, np.uint8)])
def test_the_norm_agrees_with_numpy_however_the_inputs_are_split(shape, offset, dtype):
    rng, norm, seen = np.random.default_rng(0), dc.RunningNorm(shape, clip=2), []
    for drift, batch_shape in enumerate([(), (7,), (0,), (4, 5), (2, 0), (2, 3, 50)]):
        x = np.asarray(offset + drift + 3 * rng.standard_normal(batch_shape + shape)).astype(dtype)
        norm.update(torch.from_numpy(x))
        seen += list(x.reshape(-1, *shape).astype(np.float64))
        np.testing.assert_allclose(norm.mean, np.mean(seen, 0), rtol=1e-13, atol=1e-13)
        np.testing.assert_allclose(norm.variance, np.var(seen, 0), rtol=1e-6 if offset == 1e9 else 1e-10)
        assert norm.count == len(seen)
    output = norm(torch.from_numpy(x))
    assert output.dtype == (torch.float64 if dtype is np.float64 else torch.float32) and output.abs().max() == 2
    np.testing.assert_allclose(output, normalised(x, seen, clip=2), atol=1e-5)


def test_calling_the_norm_changes_nothing_and_passes_gradients():
    norm, x = dc.RunningNorm(2), torch.tensor([[3.0, -50.0], [7.0, -50.0]], requires_grad=True)
    assert norm(x).tolist() == [[3, -10], [7, -10]] and norm.count == 0
    assert dc.RunningNorm(2, clip=None)(x).tolist() == x.tolist()
    norm.update(x)
    output = norm(x)
    assert output.tolist() == [[-1, 0], [1, 0]] and not norm.mean.requires_grad
    norm.update(x)  # between the forward and the backward pass
    output[:, 0].sum().backward()
    assert x.grad.tolist() == [[0.5, 0], [0.5, 0]]


@pytest.mark.parametrize("mask_shape", [(4, 6), (4,)])
def test_the_norm_ignores_padding_whatever_it_holds(mask_shape):
    rng, norm = np.random.default_rng(1), dc.RunningNorm(3)
    x, mask = rng.standard_normal((4, 6, 3)), np.arange(math.prod(mask_shape)).reshape(mask_shape) % 3 > 0
    x[~mask] = np.nan
    norm.update(x, np.zeros_like(mask))
    assert_same_state(norm.state_dict(), dc.RunningNorm(3).state_dict())
    norm.update(x, mask)
    np.testing.assert_allclose(norm(torch.from_numpy(x[mask])), normalised(x[mask], x[mask].reshape(-1, 3)))


@pytest.mark.parametrize("convert", ["half", "float", "bfloat16"])
def test_the_statistics_stay_float64_when_the_policy_is_converted(convert):
    policy = nn.Sequential(dc.RunningNorm(1), nn.Linear(1, 1))
    policy[0].update(torch.tensor([[-1e5 - 0.1], [1e5 + 0.3]], dtype=torch.float64))
    before = through_a_file(policy[0].state_dict())
    dtype = getattr(policy, convert)()[1].weight.dtype
    assert_same_state(policy[0].state_dict(), before)
    assert policy[0](torch.tensor([2.0**15], dtype=dtype)).item() == pytest.approx(0.32768, rel=1e-2)
    assert policy(torch.ones(1, dtype=dtype)).dtype == dtype
    moved = policy.to("meta", torch.float16)[0].mean
    assert moved.is_meta and moved.dtype == torch.float64


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_norm_can_be_scripted():
    norm = dc.RunningNorm(1)
    norm.update(torch.tensor([[1.0], [5.0]]))
    assert torch.jit.script(norm)(torch.tensor([7.0])).item() == 2


@pytest.mark.parametrize(
    ("x", "mask", "error", "message"),
    [
        ([[0, 1], [math.nan, 1]], None, ValueError, "a NaN"),
        ([[0, -math.inf]], None, ValueError, "an infinity"),
        (np.array([[0, 1e200], [0, -1e200]]), None, ValueError, "too large"),
        (torch.ones(2, 1), None, ValueError, r"end in \[2\], not \[2, 1\]"),
        (torch.ones(4), None, ValueError, r"end in \[2\], not \[4\]"),
        (torch.ones(()), None, ValueError, r"end in \[2\], not \[\]"),
        (torch.ones(3, 2), torch.ones(3, dtype=torch.int64), TypeError, "booleans"),
        (torch.ones(3, 2), torch.ones(3, 2, dtype=torch.bool), ValueError, r"batch shape \[3\], not \[3, 2\]"),
        (torch.ones(3, 4, 2), torch.ones(4, dtype=torch.bool), ValueError, r"batch shape \[3, 4\], not \[4\]"),
        (TensorDict({"observation": torch.ones(2)}), None, TypeError, "not a TensorDict"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(x, mask, error, message):
    norm = dc.RunningNorm(2)
    norm.update(torch.eye(2))
    before = through_a_file(norm.state_dict())
    with pytest.raises(error, match=message):
        norm.update(x, mask)
    assert_same_state(norm.state_dict(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dc.RunningNorm(2)(torch.ones(2, 1)), r"end in \[2\], not \[2, 1\]"),
        (lambda: dc.RunningNorm((2, -1)), "shape must be an integer of at least 1, not -1"),
        (lambda: dc.RunningNorm(None), "shape must be an integer of at least 1, not None"),
        (lambda: dc.RunningNorm(2, clip=0), "clip must be a positive number"),
        (lambda: dc.RewardScaler(0.9, clip=math.nan), "clip must be a positive number"),
        (lambda: dc.RewardScaler(99), "gamma must be a number from 0 to 1"),
        (lambda: dc.RewardScaler(0.9)(torch.ones(3)), "whole batch, not on a Tensor"),
        (lambda: dc.RewardScaler(0.9)(steps([0], [1.0]).exclude("collector")), "needs .*traj_ids"),
        (lambda: dc.RewardScaler(0.9).load_state_dict({"mean": 0}), r"holds the keys \['mean'\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class Reference:
    """What a `RewardScaler` should return, one step at a time, and forgetting nothing."""

    def __init__(self, gamma, clip=10):
        self.gamma, self.clip, self.latest, self.returns = gamma, clip, {}, []

    def __call__(self, batch):
        rewards, ids = batch["next", "reward"].double().numpy(), batch["collector", "traj_ids"].numpy()
        mask = batch.get(MASK, torch.ones(ids.shape, dtype=torch.bool)).numpy()
        for trajectory, reward in zip(ids[mask], rewards[mask], strict=True):
            self.latest[trajectory] = self.gamma * self.latest.get(trajectory, 0) + reward
            self.returns.append(self.latest[trajectory])
        scaled = np.clip(rewards / np.sqrt(np.var(self.returns, 0) + 1e-8), -self.clip, self.clip)
        scaled[~mask] = 0
        return scaled


def steps(ids, rewards, done=None):
    ids, rewards = torch.as_tensor(ids), torch.as_tensor(rewards, dtype=torch.float64)
    done = torch.zeros(ids.shape, dtype=torch.bool) if done is None else torch.as_tensor(done)
    following = {"reward": rewards[..., None] if rewards.shape == ids.shape else rewards, "done": done[..., None]}
    return TensorDict({"collector": {"traj_ids": ids}, "next": following}, ids.shape)


def random_batches(rng, reward_shape):
    """Three workers of two envs deliver in any order, in any layout, and are sometimes lost."""
    new_ids = itertools.count()
    current = [[next(new_ids), next(new_ids)] for _ in range(3)]
    for _ in range(40):
        rows, length = current[rng.integers(3)], rng.integers(1, 20)
        if rng.random() < 0.1:
            rows[:] = next(new_ids), next(new_ids)
        done, ids = rng.random((2, length)) < 0.06, np.empty((2, length), np.int64)
        for row, t in np.ndindex(2, length):
            ids[row, t] = rows[row]
            rows[row] = next(new_ids) if done[row, t] else rows[row]
        rewards = rng.normal(1, 2, (2, length, *reward_shape)) * np.logspace(0, 3, reward_shape[-1])
        batch = steps(ids, rewards, done)
        padding = steps(np.zeros((2, 3), np.int64), np.full((2, 3, *reward_shape), np.nan), np.ones((2, 3), bool))
        padded = torch.cat([batch, padding], 1).set(MASK, (torch.arange(length + 3) < length).expand(2, -1))
        yield [batch, batch.reshape(-1), batch.unsqueeze(0), batch.transpose(0, 1), padded][rng.integers(5)]


@pytest.mark.full
@pytest.mark.parametrize("gamma", [0, 0.9, 1])
@pytest.mark.parametrize("reward_shape", [(1,), (3,), (2, 3)])
def test_the_scaler_agrees_with_the_reference_in_any_layout_and_through_resumes(gamma, reward_shape):
    scaler, resumed, reference = dc.RewardScaler(gamma, clip=2), dc.RewardScaler(gamma, clip=2), Reference(gamma, 2)
    for batch in random_batches(np.random.default_rng(2), reward_shape):
        state, resumed = through_a_file(resumed.state_dict()), dc.RewardScaler(gamma, clip=2)
        resumed.load_state_dict(state)
        given = batch["next", "reward"].clone()
        scaled = scaler(batch)
        np.testing.assert_array_equal(batch["next", "reward"], given)
        np.testing.assert_allclose(scaled, reference(batch), rtol=1e-10)
        assert torch.equal(resumed(batch), scaled)


def test_the_scaler_by_hand():
    scaler = dc.RewardScaler(0.5)
    assert scaler(steps([7, 7], [4, 6])).flatten().tolist() == pytest.approx([2, 3])  # the returns are 4 and 8
    state = scaler.state_dict()
    assert scaler(steps([7, 8], [4, 4], [True, True])).flatten().tolist() == pytest.approx([2, 2])  # 8 and 4
    assert scaler.state_dict()["open_ids"].tolist() == []
    assert state["open_ids"].tolist() == [7] and state["statistics"]["count"] == 2


@pytest.mark.parametrize(
    ("rewards", "message"),
    [([1, math.nan], "a NaN"), ([-math.inf, 1], "an infinity"), ([[1, 2], [3, 4]], r"shape \[1\], not \[2\]")],
)
def test_bad_rewards_are_refused_and_change_nothing(rewards, message):
    scaler = dc.RewardScaler(0.9)
    scaler(steps([0, 0], [1, 2]))
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=message):
        scaler(steps([0, 1], rewards))
    assert scaler(steps([0], [5]).set(MASK, torch.tensor([False]))).tolist() == [[0]]
    assert_same_state(scaler.state_dict(), before)


def test_lost_trajectories_are_forgotten_before_slow_ones(monkeypatch):
    monkeypatch.setattr(normalisers, "_BATCHES_REMEMBERED", 10)
    monkeypatch.setattr(normalisers, "_FEWEST_TRAJECTORIES_REMEMBERED", 5)
    scaler, reference, sizes = dc.RewardScaler(0.99), Reference(0.99), []
    for number in range(100):
        # One worker delivers every tenth batch. All the other batches come from workers that are then lost.
        batch = steps(torch.arange(4) + (4 * number if number % 10 else 0), [1, 2, 3, number])
        np.testing.assert_allclose(scaler(batch), reference(batch), rtol=1e-10)
        sizes.append(len(scaler.state_dict()["open_returns"]))
    assert max(sizes) == sizes[20] == 40


def rewarded_by_its_count():
    class Rewarded(Count):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(self.count), *rest

    return Rewarded(length=7)


@pytest.mark.parametrize(
    ("kind", "split_trajs"),
    sampled(
        [
            ("in-process", True),
            ("multi-sync", False),
            ("multi-async", True),
            ("dist-sync", True),
            ("dist-async", False),
        ],
        quick=[("in-process", True)],
    ),
)
def test_a_run_has_one_set_of_statistics_through_a_replacement_and_a_resume(kind, split_trajs):
    """The policy is the norm itself, so each action shows the statistics that its worker held."""
    reference, seen, state = Reference(0.9), [], None
    by_version = {0: lambda x: x}
    for _ in range(2):
        norm, scaler = dc.RunningNorm(1), dc.RewardScaler(0.9)
        with collector(kind, rewarded_by_its_count, norm, frames=5, split_trajs=split_trajs) as running:
            parts = {"norm": norm, "scaler": scaler, "collector": running}
            for name, part in parts.items() if state else ():
                part.load_state_dict(state[name])
            for number in itertools.count():
                batch = running.next()
                np.testing.assert_allclose(scaler(batch), reference(batch), rtol=1e-6)
                real = batch[batch[MASK]] if split_trajs else batch.reshape(-1)
                for x, action, version in zip(
                    real["observation"], real["action"], values(real, "collector", "policy_version"), strict=True
                ):
                    np.testing.assert_allclose(action, by_version[version](x), atol=1e-6)
                norm.update(batch["observation"], batch.get(MASK, None))
                seen += real["observation"].tolist()
                running.update_policy_weights_()
                by_version[running.policy_version + 1] = lambda x, seen=tuple(seen): normalised(x, seen)
                must_lose_a_worker = kind != "in-process" and state is None
                if number == 1 and must_lose_a_worker:
                    os.kill(running.call_env("pid")[0], signal.SIGKILL)
                is_replaced = running.stats()["restarts"] > 0 and 0 in values(real, "collector", "worker_id")
                if number >= 5 and (is_replaced or not must_lose_a_worker):
                    break
            state = through_a_file({name: part.state_dict() for name, part in parts.items()})
    assert norm.count == len(seen) and len(by_version) > 12


def test_whole_episodes_give_the_same_statistics_padded_as_end_to_end():
    results = []
    for traj_format in ("padded", "cat"):
        norm, scaler, reference = dc.RunningNorm(4), dc.RewardScaler(0.9), Reference(0.9)
        options = {"trajs_per_batch": 5, "traj_format": traj_format, "tasks": [{}] * 15, "seed": 0}
        with dc.SyncDataCollector(lambda: dc.GymEnv("CartPole-v1"), **options) as running:
            for batch in running:
                assert traj_format == "cat" or not batch[MASK].all()
                np.testing.assert_allclose(scaler(batch), reference(batch), rtol=1e-6)
                norm.update(batch["observation"], batch.get(MASK, None))
        assert norm.count == running.stats()["frames"] and len(scaler.state_dict()["open_ids"]) == 0
        results.append([norm.state_dict(), scaler.state_dict()])
    assert_same_state(*results)


def test_ranks_hold_the_statistics_of_all_their_inputs_and_refuse_a_nan_together():
    inputs = torch.randn(3, 2, 6, 4, generator=torch.Generator().manual_seed(0)).double() * 5 + 1e6
    masks = torch.arange(6) < torch.tensor([[6, 2], [0, 5], [3, 0]])[..., None]

    def run(rank):
        norm = dc.RunningNorm(4)
        for x, mask in zip(inputs[rank], masks[rank], strict=True):
            norm.update(x, mask, **world())
            with pytest.raises(ValueError, match="given a NaN"):
                norm.update(x * (math.nan if rank == 1 else 1), **world())
        return norm.mean.tolist(), norm.variance.tolist(), int(norm.count)

    first, second, third = on_ranks(3, run)
    variance, mean = torch.var_mean(inputs[masks], 0, correction=0)
    assert first == second == third and first[2] == 16
    assert first[0] == pytest.approx(mean.tolist(), rel=1e-12) and first[1] == pytest.approx(
        variance.tolist(), rel=1e-8
    )


def test_ranks_scale_their_rewards_as_a_single_learner_would():
    def run(episodes, **options):
        scaler = dc.RewardScaler(0.9, **options)
        with dc.SyncDataCollector(Dice, trajs_per_batch=episodes, tasks=[{}] * 8, seed=0, **options) as running:
            return [scaler(batch)[batch["collector", "mask"]] for batch in running]

    for single, *parts in zip(run(6), *on_ranks(2, lambda rank: run(3, **world())), strict=True):
        torch.testing.assert_close(torch.cat(parts), single)
    assert len(parts[1]) == 0
