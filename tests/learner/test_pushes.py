"""What a push sends, and what the workers hold after it."""

import contextlib
import io
import logging
import os
import signal
import socket
import struct

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from distcollect.supervise.handover import HandoverClock
from tests.fakes import Const, Count
from tests.helpers import ENGINES_AND_ASYNC, collector, rows, sampled, until, values

BALLAST_BYTES = 1_000_000


class Shows(nn.Module):
    """Records its weights as each step finds them. Then its BatchNorm, in train mode, moves, and it edits `c`."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.tensor([value])) for value in (1.0, 2.0, 3.0))
        self.norm = nn.BatchNorm1d(1)
        self.register_buffer("ballast", torch.ones(BALLAST_BYTES // 4))

    def shown(self):
        return torch.cat([self.a, self.b, self.c, self.norm.running_mean, self.ballast[-1:]]).detach()

    def forward(self, td):
        td["shown"], td["action"] = self.shown(), td["observation"]
        self.norm(torch.tensor([[5.0], [7.0]]))
        self.c.data += 1
        return td


class Metered(Count):
    def bytes_received(self):
        """By the kernel's count, on all the TCP sockets of this process."""
        total = 0
        for descriptor in os.listdir("/proc/self/fd"):
            with (
                contextlib.suppress(OSError),
                socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as end,
            ):
                total += struct.unpack_from("Q", end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]
        return total


class Trainer:
    """Changes one tensor for each version, in turn, and checks each worker's first step under every version."""

    def __init__(self, running, policy):
        self.running, self.policy = running, policy
        self.versions = {0: policy.shown()}
        #: The versions that each worker has acted with.
        self.acted = {}

    def step(self):
        batch = next(self.running)
        # A survivor that fills a lost worker's row collects twice. `c` rises with each step, and so gives their order.
        for row in sorted(rows(batch), key=lambda row: float(row["shown"][0, 2])):
            worker, version = (int(row["collector", key][0]) for key in ("worker_id", "policy_version"))
            if version not in self.acted.setdefault(worker, []):
                self.acted[worker].append(version)
                assert row["shown"][0].tolist() == self.versions[version].tolist()
            assert row["shown"][1, 3] != row["shown"][0, 3], "the BatchNorm should move"
        number = self.running.policy_version + 1
        (self.policy.a, self.policy.b, self.policy.ballast)[number % 3].data[-1] += 10
        self.versions[number] = self.policy.shown()
        self.running.update_policy_weights_()

    def until(self, condition):
        until(lambda: self.step() or condition())

    def go_on_until_all_have_acted_again(self, workers):
        version = self.running.policy_version
        self.until(lambda: sum(acted[-1] > version for acted in self.acted.values()) == workers)


@pytest.mark.parametrize("kind", sampled(ENGINES_AND_ASYNC, quick=["in-process", "dist-sync"]))
def test_a_push_undoes_what_the_policy_did_to_itself(kind):
    policy = Shows()
    with collector(kind, Count, policy, frames=2) as running:
        trainer = Trainer(running, policy)
        for _ in range(8):
            trainer.step()
    assert sum(map(len, trainer.acted.values())) > 3


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_push_that_changes_nothing_still_undoes_it_and_nothing_else_does(kind):
    with collector(kind, [Count], Shows(), frames=2) as running:
        assert [values(next(running), "shown")[2] for _ in range(2)] == [3, 5]
        running.update_policy_weights_({}, strict=False)
        assert values(next(running), "shown")[:4] == [1, 2, 3, 0] and running.policy_version == 1


@pytest.mark.full
@pytest.mark.parametrize("workers", [1, 2], ids=["nodes", "workers of a node"])
def test_one_that_skipped_versions_gets_what_changed_in_them(workers):
    policy = Shows()
    options = {"num_workers_per_collector": workers, "collector_class": "async", "max_policy_lag": 0}
    with collector("dist-async", [Count] * (2 // workers), policy, frames=2, **options) as running:
        until(lambda: len(running.call_env("pid")) == 2)
        trainer = Trainer(running, policy)
        trainer.until(lambda: len(trainer.acted) == 2 and all(len(acted) > 3 for acted in trainer.acted.values()))
    assert all(acted[-1] - acted[0] >= len(acted) for acted in trainer.acted.values()), trainer.acted


@pytest.mark.parametrize(
    ("kind", "workers", "has_factory"),
    sampled(
        [*(("dist-sync", workers, has) for workers in (1, 2) for has in (False, True)), ("rpc-async", 2, False)],
        quick=[("dist-sync", 1, True)],
    ),
)
def test_a_replaced_node_or_worker_gets_every_tensor(kind, workers, has_factory):
    policy = Shows()
    policy.c.data += 100  # it never changes again, and is not what the factory builds
    options = {"num_workers_per_collector": workers, "policy_factory": Shows if has_factory else None}
    with collector(kind, [Count], policy, frames=2 * workers, **options) as running:
        trainer = Trainer(running, policy)
        for _ in range(4):
            trainer.step()
        victim = running.call_env("pid")[0]
        os.kill(victim, signal.SIGKILL)
        trainer.until(lambda: running.stats()["restarts"] and len(running.call_env("pid")) == workers)
        trainer.go_on_until_all_have_acted_again(workers)
        assert victim not in running.call_env("pid")


@pytest.mark.full
def test_a_successor_gets_every_tensor(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "distcollect")
    policy = Shows()
    with collector("dist-sync", [Count], policy, frames=2) as running:
        trainer = Trainer(running, policy)
        for _ in range(4):
            trainer.step()
        before = running.call_env("pid")
        monkeypatch.setattr(HandoverClock, "is_still_needed", lambda self, incarnation, now: True)
        monkeypatch.setattr(HandoverClock, "is_due", lambda self, incarnation, now: incarnation.id.incarnation == 0)
        trainer.until(lambda: running.stats()["restarts"])
        trainer.go_on_until_all_have_acted_again(1)
        assert running.call_env("pid") != before
    assert "successor" in caplog.text and "was lost" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_resumed_run_starts_from_every_saved_tensor_and_compares_with_those(kind):
    with collector("in-process", Count, Shows(), frames=2) as running:
        next(running)
        running.update_policy_weights_({"a": torch.tensor([7.0])}, strict=False)
        next(running)
        running.update_policy_weights_({"b": torch.tensor([8.0])}, strict=False)
        torch.save(running.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    assert state["policy_weights"].keys() == Shows().state_dict().keys()
    with collector(kind, [Count], Shows(), frames=2) as running:
        running.load_state_dict(state)
        assert values(next(running), "shown")[:5] == [7, 8, 3, 0, 1]
        running.update_policy_weights_()  # the policy has not changed, and yet it differs from the version
        assert values(next(running), "shown")[:5] == [1, 2, 3, 0, 1]


def test_a_node_is_sent_the_weights_once_and_then_only_what_differs():
    policy = Shows()
    with collector("dist-sync", [Metered], policy, frames=2) as running:
        counts = running.call_env("bytes_received")  # the script's state, which grows with the envs that tests register
        assert counts[0] < BALLAST_BYTES, "the policy's pickle holds its weights"

        def ballasts_sent():
            assert values(next(running), "shown")[:5] == policy.shown().tolist()
            counts.extend(running.call_env("bytes_received"))
            return round((counts[-1] - counts[-2]) / BALLAST_BYTES, 1)

        assert ballasts_sent() == 1
        for change, expected in ((policy.a, 0), (policy.ballast, 1), (torch.zeros(1), 0)):
            change.data[-1] += 1
            running.update_policy_weights_()
            assert ballasts_sent() == expected
        for step in (1, -1):  # a change that is undone before any node gets it
            policy.ballast[0] += step
            running.update_policy_weights_()
        assert ballasts_sent() == 0


@pytest.mark.parametrize("kind", ["in-process", "always-sync"])
def test_partial_pushes_add_up(kind):
    policy = Shows()
    with collector(kind, [Count], policy, frames=2) as running:
        running.update_policy_weights_({"a": torch.tensor([4.0])}, strict=False)
        assert values(next(running), "shown")[:4] == [4, 2, 3, 0]
        policy.c.data.fill_(50)  # neither of these is pushed
        policy.norm.running_mean.fill_(60)
        running.update_policy_weights_({"b": torch.tensor([5], dtype=torch.int64)}, strict=False)
        running.update_policy_weights_(TensorDict(a=torch.tensor([6.0])), strict=False)
        with pytest.raises(ValueError, match=r"unknown \['d'\]"):
            running.update_policy_weights_({"a": torch.zeros(1), "d": torch.zeros(1)}, strict=False)
        with pytest.raises(ValueError, match=r"missing \['b', 'c', .*strict=False"):
            running.update_policy_weights_({"a": torch.zeros(1)})
        with pytest.raises(ValueError, match="'b' is not a tensor"):
            running.update_policy_weights_({"a": torch.zeros(1), "b": 1.0}, strict=False)
        with pytest.raises(TypeError, match="strict must be True or False"):
            running.update_policy_weights_({}, strict="no")
        assert values(next(running), "shown")[:4] == [6, 5, 3, 0] and running.policy_version == 1


def test_changes_are_judged_by_their_bits():
    policy = Const(0.0)
    with collector("dist-sync", [Count], policy, frames=1) as running:
        assert not next(running)["action"].signbit()
        policy.weight.data.neg_()
        running.update_policy_weights_()
        assert next(running)["action"].signbit()


def test_a_shared_tensor_may_be_pushed_under_any_of_its_names():
    policy = nn.Sequential(Const(1.0), Const())
    policy[1].weight = policy[0].weight
    with collector("in-process", Count, policy, frames=1) as running:
        running.update_policy_weights_({"1.weight": torch.tensor([2.0])}, strict=False)
        assert values(next(running), "action") == [2]
        running.update_policy_weights_(policy.state_dict() | {"0.weight": torch.tensor([3.0])})
        assert values(next(running), "action") == [3]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_compiled_and_uncompiled_state_dicts_fit_each_other(kind, is_compiled):
    def make(value, is_compiled):
        return torch.compile(Const(value), backend="eager") if is_compiled else Const(value)

    with collector(kind, [Count], make(1.0, is_compiled), frames=1) as running:
        assert values(next(running), "action") == [1]
        running.update_policy_weights_(make(2.0, not is_compiled).state_dict())
        assert values(next(running), "action") == [2]
