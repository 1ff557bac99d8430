"""What every link must do, between two real processes. NCCL's runs over a stand-in."""

import functools
import os
import signal
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.table import LINKS
from distcollect.transport.messages import Parcel
from tests.helpers import alive, sampled, until
from tests.transport.links.ends import PATIENCE, in_thread, message, payload, receive, stop_after_rendezvous

KINDS = [*LINKS, "sealed gloo", "sealed rpc"]
every_link = pytest.mark.parametrize("kind", sampled(KINDS, quick=["shm", "gloo", "sealed rpc"]))
# Shared memory has no set-up, and its calls never wait.
every_link_that_waits = pytest.mark.parametrize("kind", sampled([kind for kind in KINDS if kind != "shm"], ["gloo"]))
BROKEN = (OSError, RuntimeError)
SIZES = [1, 5_000_000, 1 << 14, (1 << 14) + 1, 0, 300_000, 7]


def take(channel):
    return channel.unwrap(receive(channel.control))


def assert_is(received, seed, size):
    assert received.version == seed and np.array_equal(np.concatenate(received.data), payload(seed, size))


def assert_echoes(channel, seed=0, size=100_000):
    in_thread(channel.send, message(seed, size)).result(PATIENCE)
    assert_is(in_thread(take, channel).result(PATIENCE), seed, size)


def freeze(pair):
    os.kill(pair.pid, signal.SIGSTOP)
    wait_until_frozen(pair)


def wait_until_frozen(pair):
    until(lambda: psutil.Process(pair.pid).status() == psutil.STATUS_STOPPED)


def stop_at_once(control):
    os.kill(os.getpid(), signal.SIGSTOP)


def send_one(channel):
    channel.send(message(3, 200_000))


def announce_only(channel):
    channel.control.send(Parcel(message=replace(message(0, 1_000_000), data=None), size=1_000_000, note=None))


def start_a_take_that_waits(pair, channel):
    pair.control.send(announce_only)
    taking = in_thread(channel.unwrap, receive(pair.control))
    until(channel.transferring)
    time.sleep(0.05)
    return taking


@every_link
def test_data_of_any_size_goes_both_ways(kind, make_pair):
    channel = make_pair(kind).open()
    for seed, size in enumerate(SIZES):
        assert_echoes(channel, seed, size)


@every_link
def test_a_node_may_send_first(kind, make_pair):
    channel = make_pair(kind).open()
    channel.send(send_one)
    assert_is(in_thread(take, channel).result(PATIENCE), 3, 200_000)


@every_link
def test_transfers_that_cross_arrive_in_order_and_stay_intact(kind, make_pair):
    channel, sizes = make_pair(kind).open(), SIZES * 3
    sending = in_thread(lambda: [channel.send(message(seed, size)) for seed, size in enumerate(sizes)])
    kept = in_thread(lambda: [take(channel) for _ in sizes]).result(PATIENCE)
    sending.result(PATIENCE)
    for seed, size in enumerate(sizes):
        assert_is(kept[seed], seed, size)


@every_link
def test_one_thread_may_send_while_the_node_is_sending(kind, make_pair):
    channel = make_pair(kind).open()
    in_thread(lambda: [channel.send(message(seed, 2_000_000)) for seed in range(3)]).result(PATIENCE)
    for seed in range(3):
        assert_is(in_thread(take, channel).result(PATIENCE), seed, 2_000_000)


@every_link_that_waits
def test_an_interrupt_ends_a_take_and_later_calls(kind, make_pair):
    pair = make_pair(kind)
    channel = pair.open()
    taking = start_a_take_that_waits(pair, channel)
    channel.link.interrupt()
    assert isinstance(taking.exception(PATIENCE), BROKEN)
    assert isinstance(in_thread(channel.link.take, 8, None).exception(PATIENCE), BROKEN)


@every_link_that_waits
def test_an_interrupt_ends_sends_to_a_frozen_node(kind, make_pair):
    pair = make_pair(kind)
    channel = pair.open()
    freeze(pair)
    sending = in_thread(lambda: [channel.send(message(seed, 5_000_000)) for seed in range(3)])
    time.sleep(0.2)
    channel.link.interrupt()
    assert isinstance(sending.exception(PATIENCE), BROKEN)


@every_link_that_waits
def test_a_nodes_death_is_an_error_in_a_take(kind, make_pair):
    pair = make_pair(kind)
    channel = pair.open()
    taking = start_a_take_that_waits(pair, channel)
    pair.kill()
    assert isinstance(taking.exception(PATIENCE), BROKEN)


def assert_comes_to_nothing(connecting):
    error = connecting.exception(PATIENCE / 3)  # sooner than the set-up's own time limit
    if error is None:  # the node had done its part just before it froze
        channel = connecting.result()
        error = in_thread(channel.send, message(0, 0)).exception(PATIENCE)
        error = error or in_thread(receive, channel.control).exception(PATIENCE)
        channel.link.interrupt()
    assert isinstance(error, BROKEN)


@every_link_that_waits
def test_a_nodes_death_ends_the_set_up(kind, make_pair):
    pair = make_pair(kind, stop_after_rendezvous)
    connecting = pair.connect()
    wait_until_frozen(pair)
    pair.kill()
    assert_comes_to_nothing(connecting)


@every_link_that_waits
def test_hanging_up_ends_the_set_up(kind, make_pair):
    pair = make_pair(kind, stop_after_rendezvous)
    connecting = pair.connect()
    wait_until_frozen(pair)
    pair.control.hang_up()
    assert_comes_to_nothing(connecting)


@every_link_that_waits
def test_a_set_up_that_gets_nowhere_times_out(kind, make_pair, monkeypatch):
    monkeypatch.setattr(LinkSettings, "connect_timeout", 0.2)
    pair = make_pair(kind, stop_at_once)
    with pytest.raises(RuntimeError, match=f"the {pair.spec.kind} link did not connect"):
        pair.connect().result(PATIENCE / 3)


@every_link_that_waits
def test_a_node_gives_up_its_set_up_when_the_supervisor_hangs_up(kind, make_pair):
    pair = make_pair(kind)
    pair.control.hang_up()
    until(lambda: not alive(pair.pid))


@every_link_that_waits
def test_a_push_that_never_arrives_counts_as_stalled(kind, make_pair):
    pair = make_pair(kind)
    channel = pair.open(timeout=0.2)
    freeze(pair)
    in_thread(channel.send, message(0, 100))
    until(channel.stalled)


@every_link
def test_a_push_that_has_arrived_never_counts_as_stalled(kind, make_pair):
    channel = make_pair(kind).open(timeout=0.3)
    assert_echoes(channel, size=100)
    for _ in range(10):
        assert not channel.stalled()
        time.sleep(0.05)
    assert_echoes(channel)


def test_a_pause_of_the_supervisor_does_not_count_towards_a_stall(make_pair, monkeypatch):
    pair = make_pair("gloo")
    channel = pair.open(timeout=30)
    start_a_take_that_waits(pair, channel)
    clock = [time.monotonic()]
    monkeypatch.setattr("distcollect.util.waiting.time", type("Time", (), {"monotonic": lambda: clock[0]}))

    def stalled_after(seconds):
        clock[0] += seconds
        return channel.stalled()

    assert not stalled_after(3600)
    # The limit is 30 s, and 4 s for the megabyte. The pause counted as 1.5 s.
    assert [stalled_after(1) for _ in range(33)] == [False] * 32 + [True]


def wait_for_a_late_supervisor(seconds, control):
    LinkSettings.connect_timeout = seconds


@every_link_that_waits
def test_a_node_waits_for_a_supervisor_that_is_paused_in_the_set_up(kind, make_pair, monkeypatch):
    pair = make_pair(kind, functools.partial(wait_for_a_late_supervisor, 0.05))
    real_receive = pair.control.receive

    def late():
        time.sleep(0.3)
        return real_receive()

    with monkeypatch.context() as patch:
        patch.setattr(pair.control, "receive", late)
        channel = pair.open()
    assert_echoes(channel)
