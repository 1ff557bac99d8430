"""Whatever an env may return under its library's rules is recorded as it was."""

import functools
import inspect
import itertools
import os
import signal
import threading
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

import distcollect as dc
from tests.envs.libs.test_gym import Mirror
from tests.fakes import Count, CountTD
from tests.helpers import collect, collector, rows, sampled, until, values

HOSTS = {
    "single": lambda makers: makers[0],
    "serial": lambda makers: dc.SerialEnv(len(makers), makers),
    "parallel": lambda makers: dc.ParallelEnv(len(makers), makers),
}
PLACES = list(itertools.product(HOSTS, ["in-process", "dist-sync"]))
QUICK_PLACES = [("single", "in-process"), ("serial", "in-process"), ("parallel", "in-process"), ("single", "dist-sync")]


@pytest.fixture
def warned():
    """Lists the warnings so far that hold some words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda words: [str(each.message) for each in caught if words in str(each.message)]


class Changes(Count):
    """Its info entry "x" is `early` up to step `last_early` of its life, and then `late`."""

    def __init__(self, early, late, last_early):
        super().__init__(2)
        self.early, self.late, self.last_early, self.steps = early, late, last_early, 0

    def info(self):
        return {"x": self.early if self.steps <= self.last_early else self.late}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        self.steps += 1
        return *super().step(action)[:4], self.info()


def changes(early, late, last_early):
    return lambda: dc.GymWrapper(Changes(early, late, last_early), info_keys=["x"])


def plain(column):
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in column.tolist()]


CHANGES = {
    "int to float": (0, 0.5, torch.float64),
    "int to float32": (3, np.float32(0.5), torch.float32),
    "bool to int": (True, 7, torch.int64),
    "int8 to int64": (np.int8(-3), 1000, torch.int64),
    "float32 to float64": (np.float32(0.5), 0.1, torch.float64),
    "int that float32 would round": (2**24 + 1, np.float32(0.5), torch.float64),
    "int that every float would round": (2**60 + 1, 0.5, None),
    "negative to uint64": (-1, np.uint64(2**64 - 1), None),
    "number to string": (1.5, "won", None),
    "number to array": (1.5, np.arange(2), None),
    "array that grows": (np.arange(2), np.arange(3), None),
    "number to dict": (2, {"a": 1}, None),
}


@pytest.mark.parametrize(
    ("change", "host", "kind"),
    sampled(
        [(change, *place) for change in CHANGES for place in PLACES[:2] + PLACES[2::2]],
        quick=[
            *((change, "single", "in-process") for change in CHANGES),
            *(("array that grows", *place) for place in QUICK_PLACES),
        ],
    ),
)
def test_an_info_column_widens_with_one_warning(change, host, kind, warned):
    early, late, dtype = CHANGES[change]
    # The first env changes in the middle of the second batch, after an episode has ended there. The other never does.
    makers = [changes(early, late, 6), changes(early, late, 99)]
    factories = [HOSTS[host](makers)] if kind == "in-process" else makers
    batches = collect(kind, factories, frames=4 if host == "single" else 8, batches=3)
    early, late = (value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in (early, late))
    for index, last_early in enumerate([6, 99][: len(rows(batches[0]))]):
        expected = [early if step <= last_early else late for step in range(13)]
        for key, wanted in [("x", expected[:-1]), (("next", "x"), expected[1:])]:
            assert [value for batch in batches for value in plain(rows(batch)[index].get(key))] == wanted
    assert isinstance(batches[0].get("x"), torch.Tensor)
    for batch in batches[1:]:
        assert batch["x"].dtype == dtype if dtype else not isinstance(batch.get("x"), torch.Tensor)
    assert len(warned("'x' changed its type or shape")) == 1


def test_values_that_fit_leave_a_column_as_it_is(warned):
    [batch] = collect("in-process", changes(np.float32(0.5), 3, 1), frames=4)
    assert values(batch, "x") == [0.5, 0.5, 3, 3] and batch["x"].dtype == torch.float32 and not warned("widened")


def test_a_column_stays_wide_after_a_replacement(warned):
    with collector("multi-sync", [changes(0, 0.5, 4)], frames=4) as running:
        assert [next(running)["x"].dtype for _ in range(2)] == [torch.int64, torch.float64]
        os.kill(running.call_env("pid")[0], signal.SIGKILL)
        until(lambda: running.stats()["restarts"])
        batch = next(running)
    assert values(batch, "x") == [0] * 4 and batch["x"].dtype == torch.float64 and len(warned("widened")) == 1


def test_workers_that_share_no_batch_keep_their_own_forms(warned):
    with collector("multi-async", [changes(np.arange(n), None, 10**9) for n in (2, 3)], frames=2) as running:
        shapes = set()
        while len(shapes) < 2:
            batch = next(running)
            shapes.add((batch["collector", "worker_id"].max().item(), batch["x"].shape[-1]))
    assert shapes == {(0, 2), (1, 3)} and not warned("widened")


def test_an_entry_that_only_one_worker_has_is_blank_for_the_other():
    [batch] = collect("multi-sync", [Count, changes(4, 4, 0)], frames=2)
    assert values(batch, "x") == values(batch, "next", "x") == [0, 0, 4, 4]


def test_a_rollout_widens_between_its_chunks():
    class Long(Changes):
        def step(self, action):
            self.length = 70
            return super().step(action)

    result = dc.GymWrapper(Long(np.arange(2), "late", 66), info_keys=["x"]).rollout(100)
    assert plain(result.get(("next", "x"))) == [[0, 1]] * 66 + ["late"] * 4


def test_a_tensordict_envs_undeclared_entry_widens():
    class Scores(CountTD):
        def _state(self, count):
            return super()._state(count).set("score", count.long() if count > 2 else count > 1)

    with pytest.warns(UserWarning, match="'score' changed"):
        [batch] = collect("in-process", Scores, frames=3)
    assert values(batch, "next", "score") == [1, 3, 4]


def with_statistics(mode):
    if mode is None:
        return gymnasium.wrappers.RecordEpisodeStatistics(Count(3))
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Count] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((mode, "in-process") for mode in [None, *AutoresetMode]), (AutoresetMode.SAME_STEP, "dist-sync")],
)
def test_episode_statistics_lie_on_the_step_that_ended(mode, kind, warned):
    keys = {("episode", "r"): ("episode", "r"), "length": ("episode", "l"), "whole": "episode", "n": "count"}
    [batch] = collect(kind, lambda: dc.GymWrapper(with_statistics(mode), info_keys=keys), frames=12)
    expected = [None, None, 3] * 2
    if mode is AutoresetMode.SAME_STEP:  # in gymnasium 1.2.0 the wrapper itself misses a step of its second episode
        plain = with_statistics(mode)
        plain.reset()
        expected[-1] = [plain.step(plain.action_space.sample()) for _ in range(6)][-1][-1]["episode"]["l"][0]
    for row in rows(batch[..., :6]):
        assert row.get(("next", "episode", "r")).tolist() == row.get(("next", "length")).tolist() == expected
        assert [each and each["l"] for each in row.get(("next", "whole")).tolist()] == expected
        assert row.get(("episode", "r")).tolist() == row.get("whole").tolist() == [None] * 6
        assert values(row, "n") == [1, 2, 3] * 2 and values(row, "next", "n") == [2, 3, 4] * 2
    assert not warned("info_keys")


def test_an_entry_of_the_reset_alone_stays_with_the_reset_under_a_wrapper():
    class Levels(Count):
        def reset(self, **options):
            return super().reset(**options)[0], {"level": 7}

    vector = SyncVectorEnv([Levels], autoreset_mode=AutoresetMode.SAME_STEP)
    env = dc.GymWrapper(gymnasium.wrappers.vector.RecordEpisodeStatistics(vector), info_keys=["level"])
    result = env.rollout(6, break_when_any_done=False)
    assert values(result, "level") == [7, 0, 0] * 2 and values(result, "next", "level") == [0] * 6
    assert "step" not in vars(vector)


@pytest.mark.parametrize(
    ("key", "length", "ending"), [("cout", 99, "None. Did you mean 'count'?"), (("a", "b"), 3, "recorded as None.")]
)
def test_an_entry_that_never_comes_gets_one_warning(key, length, ending, warned):
    collect("in-process", lambda: dc.GymWrapper(Count(length), info_keys=[key, "note"]), frames=8, batches=2)
    [message] = warned("info_keys")
    assert repr(key) in message and message.endswith(ending)


@pytest.mark.full
@pytest.mark.parametrize("host", ["serial", "parallel"])
def test_many_envs_on_nodes_share_one_warning_of_a_misspelt_entry(host, caplog):
    collect("dist-sync", HOSTS[host]([lambda: dc.GymWrapper(Count(), info_keys=["cout"])] * 2), frames=8, batches=2)
    assert sum("Did you mean 'count'?" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (["reward"], ValueError, "as in info_keys={'info_reward': 'reward'}"),
        ({"observation": "count"}, ValueError, "as in info_keys={'info_count': 'count'}"),
        (["episode", ("episode", "r")], ValueError, "as in info_keys={'info_episode': 'episode'}"),
        ([()], TypeError, "strings, or tuples of strings"),
    ],
)
def test_bad_info_keys_are_refused(keys, error, message):
    with pytest.raises(error, match=message):
        dc.GymWrapper(Count(), info_keys=keys)


class Pays(Count):
    """Its reward is `form` of its count."""

    def __init__(self, form):
        super().__init__()
        self.form = form

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.form(float(self.count)), *rest


class PaysTD(CountTD):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def _step(self, td):
        result = super()._step(td)
        return result.set("reward", torch.as_tensor(self.form(result["observation"].item())))


REWARDS = {
    "pair": (lambda n: np.array([n, -0.5]), [[2, -0.5], [3, -0.5], [4, -0.5]]),
    "list": (lambda n: [n, -0.5], [[2, -0.5], [3, -0.5], [4, -0.5]]),
    "one by one": (lambda n: np.array([[n]]), [[2], [3], [4]]),
}


@pytest.mark.parametrize("cls", [Pays, PaysTD])
@pytest.mark.parametrize(
    ("name", "host", "kind"),
    sampled(
        [(name, *place) for name in REWARDS for place in PLACES[:2] + PLACES[2::2]],
        quick=[*((name, "single", "in-process") for name in REWARDS), *(("pair", *place) for place in QUICK_PLACES)],
    ),
)
def test_a_reward_keeps_its_shape(name, host, kind, cls):
    form, expected = REWARDS[name]
    with collector(kind, HOSTS[host]([functools.partial(cls, form)] * 2), frames=6) as running:
        for row in rows(next(running)):
            assert row["next", "reward"][:3].tolist() == expected
        assert set(running.stats()["episode_returns"]) == {np.sum(expected)}


def test_several_rewards_from_a_vector_env_by_hand_and_with_frame_skip():
    pair = REWARDS["list"][0]
    vector = gymnasium.wrappers.vector.TransformReward(SyncVectorEnv([Count] * 2), lambda r: np.stack([r, 2 * r], 1))
    assert dc.GymWrapper(vector).rollout(2)["next", "reward"].tolist() == [[[1, 2]] * 2] * 2
    assert dc.GymWrapper(Pays(pair), frame_skip=2).rollout(5)["next", "reward"].tolist() == [[5, -1], [4, -0.5]]
    for env in (dc.GymWrapper(Pays(pair)), PaysTD(pair)):
        assert env.step(env.reset().set("action", torch.zeros(1)))["next", "reward"].tolist() == [2, -0.5]


@pytest.mark.parametrize("cls", [Pays, PaysTD])
@pytest.mark.parametrize("form", [lambda n: [n, n] if n == 2 else n, lambda n: n if n == 2 else [n, n]])
def test_a_reward_that_changes_its_shape_is_never_broadcast(form, cls):
    with pytest.raises(dc.WorkerError, match="'reward' should have shape"):
        collect("in-process", lambda: cls(form), frames=3)


NARROW_SPACES = [spaces.MultiDiscrete([3, 3], dtype=np.int16)]
if "dtype" in inspect.signature(spaces.Discrete).parameters:  # gymnasium 1.2.0 has only int64 there
    NARROW_SPACES += [spaces.Discrete(3, dtype=np.int32), spaces.Discrete(3, start=-1, dtype=np.int8)]


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("space", NARROW_SPACES, ids=str)
def test_actions_have_the_dtype_of_their_space(space, vector):
    def make():
        env = SyncVectorEnv([lambda: Mirror(space)] * 2) if vector else Mirror(space)
        return dc.GymWrapper(env, categorical_action_encoding=True)

    [batch] = collect("in-process", make, frames=20)
    assert (batch["action"].numpy() + space.start).tolist() == batch["next", "observation"].tolist()


@pytest.mark.parametrize("host", [*HOSTS, "vector"])
@pytest.mark.parametrize("policy", [None, lambda td: td.set(("action", "move"), td["move"])])
def test_an_empty_dict_among_the_actions(host, policy):
    class Observant(Mirror):
        def __init__(self):
            self.observation_space = spaces.Dict(move=spaces.Discrete(3))
            self.action_space = spaces.Dict(move=spaces.Discrete(3), nothing=spaces.Tuple([spaces.Dict()]))

    wrap = functools.partial(dc.GymWrapper, categorical_action_encoding=True)
    hosts = HOSTS | {"vector": lambda _: lambda: wrap(SyncVectorEnv([Observant] * 2))}
    factory = hosts[host]([lambda: wrap(Observant())] * 2)
    [batch] = collect("in-process", factory, policy, frames=20)
    assert torch.equal(batch["action", "move"], batch["next", "move"])


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_an_env_whose_only_action_is_an_empty_dict(kind):
    class Watched(Count):
        action_space = spaces.Dict()

        def step(self, action):
            assert action == {}
            return super().step(action)

    for row in rows(collect(kind, Watched, frames=4)[0]):
        assert values(row, "observation") == [1, 2, 3, 1]


class Observes(Count):
    def __init__(self, space, form):
        super().__init__()
        self.observation_space, self.form = space, form

    def observe(self):
        return self.form(self.count)


@pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync"], quick=["in-process"]))
@pytest.mark.parametrize(
    ("space", "form", "expected"),
    [
        (spaces.Box(0, 9, (2,), np.uint8), lambda n: np.full(2, float(n)), torch.tensor([[1, 1], [2, 2]]).byte()),
        (spaces.Discrete(9), float, torch.tensor([1, 2])),
        (spaces.Discrete(9), lambda n: np.array([n]), torch.tensor([1, 2])),
        (spaces.Box(0, 9, (1,)), lambda n: n / 2, torch.tensor([[0.5], [1.0]])),
    ],
)
def test_an_observation_in_a_loose_form(space, form, expected, kind):
    for row in rows(collect(kind, lambda: Observes(space, form), frames=2)[0]):
        assert torch.equal(row["observation"], expected) and row["observation"].dtype == expected.dtype


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, -1.0])
def test_a_float_that_an_integer_space_cannot_hold_is_refused(value):
    with pytest.raises(ValueError, match="dtype uint8, but has"):
        dc.GymWrapper(Observes(spaces.Box(0, 9, (1,), np.uint8), lambda _: value)).reset()


@pytest.mark.parametrize("name", ["reward", "action"])
def test_the_refusal_of_a_reserved_name_has_a_remedy_that_works(name):
    env = Observes(spaces.Dict({name: spaces.Discrete(9)}), lambda n: {name: n})
    with pytest.raises(ValueError, match=f"observation named '{name}'") as caught:
        dc.GymWrapper(env)
    remedy = str(caught.value).partition("under 'obs': ")[2]
    renamed = eval(remedy, {"gymnasium": gymnasium, "env": env})
    dc.check_env(lambda: renamed, steps=4)
    [batch] = collect("in-process", lambda: renamed, frames=3)
    assert values(batch, "next", "obs", name) == [2, 3, 4] and values(batch, "next", "reward") == [1] * 3


class Descends(Count):
    """Observes the gradient of count squared, and reports the loss."""

    def __init__(self, enables):
        super().__init__()
        self.enables = enables

    def step(self, action):
        _, *outcome, _ = super().step(action)
        with torch.set_grad_enabled(self.enables or torch.is_grad_enabled()):
            x = torch.tensor([float(self.count)], requires_grad=True)
            loss = x.square().sum()
            [gradient] = torch.autograd.grad(loss, x, create_graph=True)
        return gradient, *outcome, {"loss": loss}


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_gradient_in_step_needs_enable_grad_and_the_error_says_so(kind):
    with pytest.raises(dc.WorkerError, match=r"does not require grad.*with torch.enable_grad\(\)"):
        collect(kind, lambda: Descends(enables=False), frames=3)
    for row in rows(collect(kind, lambda: dc.GymWrapper(Descends(enables=True), info_keys="loss"), frames=3)[0]):
        assert values(row, "next", "observation") == [4, 6, 8]
        assert [float(loss) for loss in row.get(("next", "loss")).tolist()] == [4, 9, 16]


def test_a_tensordict_env_gets_the_same_advice_and_other_errors_do_not():
    class Learns(CountTD):
        def _step(self, td):
            (torch.ones(1, requires_grad=True) * 2).backward()

    class Fails(CountTD):
        def _step(self, td):
            return TensorDict(observation=torch.ones(2) @ torch.ones(3))

    for cls in (Learns, Fails):
        with pytest.raises(RuntimeError) as caught:
            cls().rollout(1)
        assert ("enable_grad" in str(getattr(caught.value, "__notes__", ""))) == (cls is Learns)


class Keeps(Count):
    def keep(self, items, *, more):
        items.append(1)
        more.append(2)
        return items + more

    def holds(self, lock):
        return lock.locked()


@pytest.mark.parametrize(
    ("host", "kind"),
    [("serial", "in-process"), ("parallel", "in-process"), ("vector", "in-process"), ("serial", "dist-sync")],
)
def test_each_env_of_a_batch_gets_its_own_copy_of_a_calls_arguments(host, kind):
    factory = (lambda: SyncVectorEnv([Keeps] * 2)) if host == "vector" else HOSTS[host]([Keeps] * 2)
    with collector(kind, [factory], frames=2) as running:
        assert running.call_env("keep", [0], more=[]) == [[0, 1, 2]] * 2


def test_an_argument_that_cannot_be_copied_is_shared():
    with (lock := threading.Lock()):
        assert dc.SerialEnv(2, Keeps).call("holds", lock) == [True, True]
