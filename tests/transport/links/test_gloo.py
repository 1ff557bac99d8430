import contextlib
import functools
import os
import threading

import psutil
import pytest

from distcollect.transport.links.base import LinkSettings
from distcollect.transport.messages import Rendezvous
from tests.helpers import until


def die_after_giving_this_address(address, control):
    def send(message):
        real_send(message)
        if isinstance(message, Rendezvous):
            os._exit(1)

    real_send, control.send, control.local_address = control.send, send, address


@pytest.mark.parametrize("node_address", ["127.0.0.1", "127.0.0.3"])  # their order decides which end calls the other
def test_a_node_that_dies_while_connecting_leaves_no_thread_behind(make_pair, monkeypatch, node_address):
    monkeypatch.setattr(LinkSettings, "connect_timeout", 0.3)
    pair = make_pair("gloo", functools.partial(die_after_giving_this_address, node_address), host="127.0.0.2")
    python_threads, all_threads = set(threading.enumerate()), psutil.Process().num_threads()
    with contextlib.suppress(ConnectionError, RuntimeError):  # the end that calls may get through just in time
        pair.connect().result().link.close()
    until(lambda: set(threading.enumerate()) <= python_threads and psutil.Process().num_threads() <= all_threads, 30)
