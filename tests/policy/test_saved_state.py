"""What a policy remembers in its attributes: each group starts without it, and no call of ours adds to it."""

import collections
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.fakes import Const, Count
from tests.helpers import collector, episode_collector, on_nodes_if_full, values


def planned(plan, observation):
    """Plans 4 actions at a time. Each is the observation that it is meant for."""
    if not plan:
        plan.extend(observation + ahead for ahead in range(4))
    return plan.popleft()


class Planner(nn.Module):
    def __init__(self, *, has_weights=True):
        super().__init__()
        self.net, self.plan = Const() if has_weights else None, collections.deque()

    def forward(self, observation):
        return planned(self.plan, observation)

    def reset(self):
        raise AssertionError("this is the user's to call")


def closure():
    plan = collections.deque()
    return lambda td: td.set("action", planned(plan, td["observation"]))


def nonlocal_counter():
    steps = 0

    def policy(td):
        nonlocal steps
        steps += 1
        return td.set("action", torch.tensor([float(steps)]))

    return policy


class Counts(Const):
    """Counts its calls in every way at once."""

    def __init__(self):
        super().__init__()
        self.number, self.array, self.tensor, self.nested = 0, np.zeros(1), torch.zeros(1), {"lists": [[]]}
        self.cycle = itertools.cycle(range(1, 100))
        self.register_buffer("buffer", torch.zeros(1))
        self.register_buffer("replaced", torch.zeros(1))

    def forward(self, observation):
        self.number += 1
        self.array += 1
        self.tensor += 1
        self.buffer += 1
        self.replaced = self.replaced + 1
        self.nested["lists"][0].append(None)
        self.late = getattr(self, "late", 0) + 1
        counts = self.number, self.array[0], self.tensor, self.buffer, self.replaced, self.late, next(self.cycle)
        return torch.tensor([max(*map(float, counts), len(self.nested["lists"][0]))], dtype=torch.float32)


POLICIES = {
    "module": Planner,
    "module without weights": partial(Planner, has_weights=False),
    "closure": closure,
    "nonlocal": nonlocal_counter,
    "counters": Counts,
}


@pytest.mark.filterwarnings("ignore:.*itertools")
@on_nodes_if_full
@pytest.mark.parametrize("name", POLICIES)
def test_each_group_starts_with_the_policy_as_it_was_pushed(name, kind):
    with episode_collector(kind, [lambda: Count(6)], POLICIES[name](), episodes=4) as running:
        for _ in range(2):
            assert values(next(running), "action") == [1, 2, 3, 4, 5, 6] * 4
            running.update_policy_weights_({}, strict=False)


@on_nodes_if_full
def test_so_does_one_that_a_factory_built_and_one_with_a_pushed_value(kind):
    policy = Counts()
    with episode_collector(kind, [Count], policy, episodes=2, policy_factory=Counts) as running:
        assert values(next(running), "action") == [1, 2, 3] * 2
        policy.nested["lists"][0] += [None] * 10
        running.update_policy_weights_()
        assert values(next(running), "action") == [11, 12, 13] * 2


@on_nodes_if_full
def test_the_warm_up_leaves_no_trace(kind):
    with collector(kind, [Count], Counts(), frames=3, init_random_frames=3) as running:
        next(running)
        assert values(next(running), "action") == [1, 2, 3]


def test_a_call_that_is_tried_again_leaves_no_trace():
    class NeedsABatch(Counts):
        def forward(self, observation):
            return super().forward(observation) + 0 * observation.flatten(1)

    class TakesEveryEntry(Counts):
        def forward(self, td):
            action = super().forward(None)
            [_] = td.exclude("done", "terminated", "truncated").values()
            return td.set("action", action)

    assert values(next(collector("in-process", Count, NeedsABatch(), frames=3)), "action") == [1, 2, 3]
    with pytest.warns(UserWarning, match="so it will not get them"):
        assert values(next(collector("in-process", Count, TakesEveryEntry(), frames=3)), "action") == [1, 2, 3]


def test_weights_are_not_copied_and_a_log_and_the_stepped_env_keep_their_state():
    net, env, log = Const(), Count(), []

    def policy(td):
        log.append(env.count)
        return td.set("action", torch.tensor([float(env.count)]))

    with episode_collector("in-process", [env], policy, episodes=2) as running:
        assert values(next(running), "action") == [1, 2, 3] * 2 and log[-6:] == [1, 2, 3] * 2 and env.count == 4

    def tells_the_address(td):
        return td.set("action", td["observation"]).set("address", torch.tensor(net.weight.data_ptr()))

    with episode_collector("in-process", Count, tells_the_address, episodes=3) as running:
        assert len(set(values(next(running), "address"))) == 1


@on_nodes_if_full
def test_a_table_counts_as_weights_and_a_large_array_does_not(kind):
    visits, stack = dict.fromkeys(range(1025), 0), np.zeros(1_000_000)

    def policy(td):
        visits[0] += 1
        stack[0] += 1
        return td.set("action", torch.tensor([float(stack[0])])).set("visits", torch.tensor(visits[0]))

    with episode_collector(kind, [Count], policy, episodes=2) as running:
        batch = next(running)
    assert values(batch, "action") == [1, 2, 3] * 2 and values(batch, "visits") == [1, 2, 3, 4, 5, 6]
