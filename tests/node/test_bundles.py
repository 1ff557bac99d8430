import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from distcollect.data.fragment import Fragment, Layout
from distcollect.node.bundler import SMALL_FRAGMENT, Bundler
from distcollect.transport.control import Control
from distcollect.transport.messages import Bundle, Collect, Credits, Joined, LearnedLimits, Lost, Parcel, Reply
from tests.fakes import Const, Count, Sampler, Stamped, Wordy, cartpole
from tests.helpers import assert_equal, collector, rows, until, values


def credit(worker, serial, batch):
    return Collect(worker=worker, serial=serial, random=False, seeds=None, batch=batch)


def fragment(worker, serial, size=8):
    return Fragment(
        worker=worker,
        serial=serial,
        previous=None,
        starts_trajectory=b"",
        version=0,
        cuts=[],
        last_infos=b"",
        final_infos=b"",
        busy_seconds=(0, 0, 0),
        schema=None,
        layout=Layout(rows=1, steps=1, episode_ends=0, compressed={}, pickled={}),
        data=np.full(size, serial % 256, np.uint8),
    )


def joined(worker):
    return Joined(worker=worker, batch_size=(), partial_resets=True)


def bundler_of(workers, send=None):
    """A bundler, and a list with the serials of each message that it sends, or the message if it has none."""
    sent = []

    def note(message):
        fragments = message.open() if isinstance(message, Bundle) else [message]
        if isinstance(fragments[0], Fragment):
            assert all((each.data == each.serial % 256).all() and len(each.data) for each in fragments)
            message = [each.serial for each in fragments]
        sent.append(message)
        if send and isinstance(message, list):
            send()

    bundler = Bundler(send=note, allocate=lambda size: np.empty(size, np.uint8))
    for worker in range(workers):
        bundler.emit(joined(worker))
    sent.clear()
    return bundler, sent


def test_fragments_wait_for_the_rest_of_their_batch():
    bundler, sent = bundler_of(3)
    bundler.expect([credit(worker, serial=worker, batch=0) for worker in range(3)])
    bundler.emit(fragment(2, 2))
    bundler.emit(fragment(0, 0))
    assert sent == []
    bundler.emit(fragment(1, 1))
    assert sent == [[2, 0, 1]]


def test_a_loss_ends_the_wait_and_a_late_credit_for_the_lost_worker_begins_none():
    bundler, sent = bundler_of(3)
    bundler.expect([credit(worker, serial=worker, batch=0) for worker in range(3)])
    bundler.emit(fragment(0, 0))
    bundler.emit(lost := Lost(workers=(1,), reason="killed"))
    bundler.emit(fragment(2, 2))
    bundler.expect([credit(0, serial=3, batch=1), credit(1, serial=4, batch=1)])
    bundler.emit(fragment(0, 3))
    assert sent == [[0], lost, [2], [3]]


@pytest.mark.parametrize(("batch", "size"), [(None, 8), (0, SMALL_FRAGMENT + 1)], ids=["stand-in or group", "large"])
def test_what_is_never_held_back(batch, size):
    bundler, sent = bundler_of(2)
    bundler.expect([credit(0, serial=0, batch=batch), credit(1, serial=1, batch=0)])
    bundler.emit(fragment(0, 0, size))
    assert sent == [[0]]


def test_what_is_ready_while_the_link_is_busy_goes_in_one_message():
    link_is_free = threading.Event()
    bundler, sent = bundler_of(4, send=link_is_free.wait)
    threads = [threading.Thread(target=bundler.emit, args=(fragment(worker, worker),)) for worker in range(4)]
    for number, thread in enumerate(threads):
        thread.start()
        until(lambda number=number: sent and len(bundler._ready) == number)
    link_is_free.set()
    for thread in threads:
        thread.join()
    assert sent == [[0], [1, 2, 3]]


def test_a_limit_that_has_risen_splits_no_bundle():
    bundler, sent = bundler_of(2)
    bundler.expect([credit(0, 0, batch=5), credit(1, 1, batch=5)])
    for event in (fragment(0, 0), limits := LearnedLimits(seconds={"step": 700}), fragment(1, 1)):
        bundler.emit(event)
    assert sent == [limits, [0, 1]]


def test_in_any_schedule_events_keep_their_order_and_none_waits_once_all_credits_are_settled():
    for seed in range(300):
        rng, (bundler, sent) = random.Random(seed), bundler_of(4)
        owed, emitted, serials = {worker: [] for worker in range(4)}, [], iter(range(10**6))
        for batch in range(200):
            worker, choice = rng.randrange(4), rng.random()
            if batch < 60 and choice < 0.15:
                credits = [credit(each, next(serials), rng.choice([batch] * 9 + [None])) for each in range(4)]
                bundler.expect(credits)
                for each in credits:
                    owed.get(each.worker, []).append(each.serial)
                continue
            if worker not in owed:
                event, owed[worker] = joined(worker), []
            elif choice > 0.97:
                event = Lost(workers=(worker,), reason="killed")
                del owed[worker]
            elif owed[worker]:
                event = fragment(worker, owed[worker].pop(0))
            elif batch < 30:
                event = Reply(worker=worker, number=batch)
            else:
                continue
            emitted.append(event.serial if isinstance(event, Fragment) else event)
            bundler.emit(event)
            if not any(owed.values()):
                assert [each for item in sent for each in (item if isinstance(item, list) else [item])] == emitted


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-sync", "rpc-sync"])
def test_a_node_gets_one_message_and_sends_one_and_the_batches_are_those_of_single_workers(kind, monkeypatch):
    messages, send, receive = [], Control.send, Control.receive
    monkeypatch.setattr(Control, "send", lambda self, message: (messages.append(message), send(self, message))[1])
    monkeypatch.setattr(Control, "receive", lambda self: (messages.append(message := receive(self)), message)[1])
    options = {"batches": 5, "seed": 3}
    with collector(kind, cartpole, Sampler(), frames=60, num_workers_per_collector=3, **options) as running:
        bundled, bundled_log = list(running), running.pop_episodes()
    assert [len(each.each) for each in messages if isinstance(each, Credits)] == [3] * 10
    parcels = [each.message for each in messages if isinstance(each, Parcel)]
    assert [len(each.fragments) for each in parcels if isinstance(each, Bundle)] == [3] * 10
    assert not any(isinstance(each, Fragment | Collect) for each in messages + parcels)

    with collector("multi-sync", [cartpole] * 6, Sampler(), frames=20, **options) as running:
        for ours, alone in zip(bundled, running, strict=True):
            assert_equal(ours.reshape(6, 20), alone)
        assert bundled_log == running.pop_episodes() and len(bundled_log) > 10


@pytest.mark.full
def test_objects_travel_in_bundles_too():
    with collector("dist-sync", [Wordy], frames=8, batches=2, num_workers_per_collector=2) as running:
        for batch in running:
            for row in rows(batch):
                assert row["next", "text"] == [f"step {count:.0f}" for count in values(row, "next", "observation")]


def test_a_batch_comes_although_the_worker_that_its_node_waits_for_is_killed():
    with collector("dist-sync", [Stamped], frames=12, num_workers_per_collector=3) as running:
        next(running)
        victim = running.call_env("pid")[1]
        Path(f"hang-{victim}").touch()
        with pytest.raises(TimeoutError):
            running.next(timeout=0.3)
        os.kill(victim, signal.SIGKILL)
        batch = running.next(timeout=60)
    assert values(batch[0, 0], "observation") != values(batch[0, 2], "observation")
    assert (batch["next", "observation"][..., 1] == batch["observation"][..., 1] + 1).all()
    assert batch["observation"][0, [0, 2], 0, 1].tolist() == [4, 4]  # the fragments that had waited


@pytest.mark.full
def test_the_workers_of_a_node_keep_no_copy_of_the_weights():

    policy = Const()
    policy.register_buffer("ballast", torch.zeros(16 << 20, dtype=torch.uint8))

    def private_megabytes(with_policy):
        with collector("dist-async", [Count], with_policy, frames=4, num_workers_per_collector=2) as running:
            for value in range(8):
                with torch.no_grad():
                    for tensor in (*with_policy.parameters(), *with_policy.buffers()):
                        tensor.fill_(value)
                running.update_policy_weights_()
                batch = next(running)
                assert values(batch, "action") == values(batch, "collector", "policy_version")
            node = psutil.Process(running.stats()["nodes"][0]["pid"])
            shared = [Path(f"/proc/{node.pid}/fd", each) for each in os.listdir(f"/proc/{node.pid}/fd")]
            shared_bytes = sum(each.stat().st_size for each in shared if os.readlink(each).startswith("/dev/shm"))
            return psutil.Process(running.call_env("pid")[0]).memory_full_info().uss / 2**20, shared_bytes / 2**20

    (large, shared), (small, _) = private_megabytes(policy), private_megabytes(Const())
    assert 12 < large - small < 24  # the policy itself
    assert 16 <= shared < 4 * 16 + 1  # the versions under way, for both workers
