import os
import threading

import psutil
import pytest

from distcollect.transport.links import descriptors
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.messages import Rendezvous
from tests.helpers import python, until
from tests.transport.links.test_contract import assert_echoes


def die_after_the_rendezvous(control):
    def send(message):
        real_send(message)
        if isinstance(message, Rendezvous):
            os._exit(1)

    real_send, control.send = control.send, send


def test_a_node_that_dies_while_connecting_leaves_no_thread_behind(make_pair, monkeypatch):
    monkeypatch.setattr(LinkSettings, "connect_timeout", 0.3)
    pair = make_pair("gloo", die_after_the_rendezvous)
    python_threads, all_threads = set(threading.enumerate()), psutil.Process().num_threads()
    with pytest.raises((ConnectionError, RuntimeError)):
        pair.connect().result()
    until(lambda: set(threading.enumerate()) <= python_threads and psutil.Process().num_threads() <= all_threads, 30)


@pytest.mark.parametrize("kind", ["gloo", "sealed gloo"])
def test_a_closed_link_leaves_no_thread_or_descriptor(kind, make_pair):
    pair, me = make_pair(kind), psutil.Process()
    threads, files = me.num_threads(), me.num_fds()
    channel = pair.connect().result()
    assert_echoes(channel)
    channel.link.interrupt()
    channel.link.close()
    until(lambda: me.num_threads() <= threads and me.num_fds() <= files, 20)


def see_no_epoll_entries(_=None, set_attribute=setattr):
    set_attribute(descriptors, "hand_over", lambda *args, **kwargs: False)


@pytest.mark.parametrize("kind", ["gloo", "sealed gloo"])
def test_a_kernel_that_lists_no_entries_of_an_epoll_gets_a_relay(kind, make_pair, monkeypatch):
    see_no_epoll_entries(set_attribute=monkeypatch.setattr)
    assert_echoes(make_pair(kind, see_no_epoll_entries).open(), size=5_000_000)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["TORCH_GLOO_LAZY_INIT", pytest.param("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", marks=pytest.mark.full)]
)
def test_gloos_variables_for_large_groups_make_no_difference(name):
    code = """from tests.fakes import Count
from tests.helpers import collect, values
print(values(collect("dist-sync", Count, frames=2)[0], "observation"))"""
    assert python("-c", code, env=os.environ | {name: "1"}).stdout == "[1.0, 2.0, 1.0, 2.0]\n"
