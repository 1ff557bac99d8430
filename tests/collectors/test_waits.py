"""Timeouts and signals while the learner waits for a batch."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import distcollect as dc
from distcollect.supervise.peer import Peer
from tests.fakes import Const, Count, Sampler, cartpole
from tests.helpers import assert_equal, collector, until, values, workers_alive


class Gated(Count):
    """Steps only while there is no file named "closed"."""

    def step(self, action):
        until(lambda: not Path("closed").exists())
        return super().step(action)


def poll(running):
    while True:
        try:
            return running.next(timeout=0.001)
        except TimeoutError:
            pass


@pytest.fixture
def usr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "lag"), [("always-sync", 0), ("rpc-sync", 1)])
def test_a_run_that_polls_equals_one_that_does_not(kind, lag):
    def run(take):
        policy, batches = Sampler(), []
        with collector(kind, cartpole, policy, frames=100, batches=6, seed=3, max_policy_lag=lag) as running:
            while (batch := take(running)) is not None:
                batches.append(batch)
                policy.weight.data *= 1.5
                running.update_policy_weights_()
        return torch.stack(batches)

    assert_equal(run(poll), run(lambda running: running.next()))


def test_a_request_that_timed_out_keeps_its_version():
    policy = Const(0.0)
    with collector("dist-sync", Gated, policy, frames=2) as running:
        next(running)
        policy.weight.data.fill_(1)
        running.update_policy_weights_()
        before = running.state_dict()
        Path("closed").touch()
        with pytest.raises(TimeoutError, match=r"timeout=0.05 s: node 0 .* is collecting"):
            running.next(timeout=0.05)
        policy.weight.data.fill_(2)
        running.update_policy_weights_()
        during = running.state_dict()
        Path("closed").unlink()
        batches = torch.stack([next(running), next(running)])
    assert values(batches, "action") == values(batches, "collector", "policy_version") == [1] * 4 + [2] * 4
    assert during == before and during["frames"] == 4 and during["policy_weights"]["weight"] == 1


def test_a_timeout_covers_the_wait_for_nodes_and_is_ignored_in_process():
    Path("closed").touch()
    with collector("dist-sync", [lambda: until(lambda: not Path("closed").exists()) and Count()], frames=3) as running:
        with pytest.raises(TimeoutError, match="node 0 .* is (pending|starting|building)"):
            running.next(timeout=0)
        with pytest.raises(ValueError, match="timeout must be a number of seconds"):
            running.next(timeout="5")
        Path("closed").unlink()
        assert running.call_env("length") == [3] and values(poll(running), "observation") == [1, 2, 3]
    with collector("in-process", lambda: Count(delay=0.01), frames=3) as running:
        assert values(running.next(timeout=0), "observation") == [1, 2, 3]


@pytest.mark.full
@pytest.mark.timeout(60)
@pytest.mark.parametrize("kind", ["dist-async", "multi-sync", "rpc-sync"])
def test_shutdown_in_a_signal_handler_that_interrupts_the_sending_of_credits(kind, monkeypatch, usr1):
    policy, states, send = Const(0.0), [], Peer.send_credits

    def send_and_be_interrupted(self, command, weights):
        send(self, command, weights)
        time.sleep(0.2)  # the fragment arrives, and its thread waits for the lock that this one holds
        signal.raise_signal(usr1)

    def handler(*_):
        running.shutdown()
        states.append(running.state_dict())

    signal.signal(usr1, handler)
    with collector(kind, Count, policy, frames=2, update_after_each_batch=True) as running:
        next(running)
        policy.weight.data.fill_(1)
        expected = running.state_dict()
        monkeypatch.setattr(Peer, "send_credits", send_and_be_interrupted)
        with pytest.raises(RuntimeError, match="shut down"):
            next(running)
    assert states[0] == expected and expected["batches"] == 1 and not workers_alive()


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "when"), [("in-process", "training"), ("dist-sync", "training"), ("dist-sync", "waiting")]
)
def test_requeue_on_signal_saves_the_last_delivered_batch_and_exits(kind, when, usr1):
    saved = []
    running = collector(kind, Gated, Const(5.0), frames=2, batches=3)
    running.requeue_on_signal(lambda: saved.append(running.state_dict()))
    first = next(running)
    if when == "training":
        signal.raise_signal(usr1)
        assert not saved, "the model may be half updated"
    else:
        Path("closed").touch()
        threading.Timer(0.1, os.kill, (os.getpid(), usr1)).start()
    with pytest.raises(SystemExit) as caught:
        next(running)
    assert caught.value.code == 0 and not workers_alive()
    with collector(kind, Count, Const(), frames=2, batches=3) as resumed:
        resumed.load_state_dict(*saved)
        rest = torch.stack(list(resumed))
    assert rest.numel() == 2 * first.numel() and set(values(rest, "action")) == {5}


def test_requeue_on_signal_takes_names_and_refuses_what_cannot_work(usr1):
    with dc.SyncDataCollector(Count, frames_per_batch=1) as running:
        with pytest.raises(ValueError, match="signal must be one that a program can catch"):
            running.requeue_on_signal(print, signal.SIGKILL)
        with pytest.raises(TypeError, match="save must be a function"):
            running.requeue_on_signal("checkpoint.pt")
        running.requeue_on_signal(lambda: 1 / 0, "usr1")
        signal.raise_signal(usr1)
        with pytest.raises(ZeroDivisionError):
            next(running)
