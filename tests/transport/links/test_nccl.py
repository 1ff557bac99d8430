"""What is special to NCCL, over its stand-in. `test_contract.py` has the rest."""

import dataclasses
import os
import signal
import time

import pytest
import torch.distributed as dist

from distcollect import LaunchError
from distcollect.transport.seal import Keys
from tests.helpers import until
from tests.transport.links import nccl_stand_in
from tests.transport.links.ends import PATIENCE, in_thread, message, payload, receive
from tests.transport.links.nccl_stand_in import getenv
from tests.transport.links.test_contract import assert_echoes


def test_the_users_own_groups_keep_their_error_handling(make_pair, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    before = dict(os.environ)
    make_pair("nccl").open()
    assert getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1" and not getenv("TORCH_NCCL_BLOCKING_WAIT")
    assert dict(os.environ) == before


@pytest.mark.full
def test_links_take_turns_though_each_has_threads_of_its_own(make_pair):
    channels = [connecting.result(PATIENCE) for connecting in [make_pair("nccl").connect() for _ in range(3)]]
    echoes = [
        in_thread(lambda each=each: [assert_echoes(each, seed, 2_000_000) for seed in range(5)]) for each in channels
    ]
    for channel, echoing in zip(channels, echoes, strict=True):
        echoing.result(PATIENCE)
        channel.link.close()
    assert not nccl_stand_in.OVERLAPS


def freeze_in_the_next_transfer(channel):
    nccl_stand_in.Group.recv = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    channel.control.send("ready")


def test_a_node_that_freezes_in_a_transfer_is_the_only_one_to_stall(make_pair):
    frozen, healthy = make_pair("nccl"), make_pair("nccl")
    stuck, waiting = frozen.open(timeout=0.5), healthy.open(timeout=0.5)
    frozen.control.send(freeze_in_the_next_transfer)
    assert receive(frozen.control) == "ready"
    in_thread(stuck.send, message(0, 100))
    until(lambda: nccl_stand_in.BUSY)
    echoing = in_thread(assert_echoes, waiting)
    until(waiting.link.awaits_its_turn)
    for _ in range(3):
        until(lambda: waiting.stalled() or stuck.stalled())
        assert not waiting.stalled() and not time.sleep(0.3)
    stuck.link.interrupt()
    echoing.result(PATIENCE)


def test_one_gpu_for_both_ends_is_an_error_that_names_gloo(make_pair, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPU", "the only one")
    with pytest.raises(LaunchError, match="share one GPU.*backend='gloo'"):
        make_pair("nccl").open()


def test_a_script_with_an_nccl_group_of_its_own_is_refused(make_pair, monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    with pytest.raises(ValueError, match="own NCCL group.*backend='gloo'"):
        make_pair("nccl")


def test_nccl_carries_only_sealed_data_and_a_far_end_without_the_keys_gets_none(make_pair, monkeypatch):
    sent, send = [], nccl_stand_in.Group.send
    monkeypatch.setattr(nccl_stand_in.Group, "send", lambda *call: (sent.append(bytes(call[1][0])), send(*call))[1])
    assert_echoes(make_pair("nccl").open(), seed=1, size=1000)
    assert [len(each) for each in sent] == [17, 1016] and bytes(payload(1, 1000))[:16] not in sent[1]
    with pytest.raises((ConnectionError, RuntimeError)):
        make_pair("nccl", forget_the_secret).open()
    assert [len(each) for each in sent[2:]] == [17], "only the proof"


def forget_the_secret(control):
    seals = Keys.seals
    Keys.seals = lambda self, purpose: seals(dataclasses.replace(self, secret=""), purpose)
