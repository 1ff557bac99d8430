"""Which network a link's streams take."""

import contextlib
import functools
import os
import re
import subprocess
import sys

import psutil
import pytest

from distcollect.transport.links import streams
from distcollect.transport.links.base import LinkSettings
from tests.fakes import Count
from tests.helpers import SYSTEM_PATH, collect, values
from tests.transport.links.ends import Pair
from tests.transport.links.test_contract import assert_echoes

CONTROL, FAST, OTHER = "10.0.1.1", "10.0.2.1", "10.0.3.1"
NETWORK = f"""
ip link set lo up
ip link add control type veth peer name bare
ip link add fast type veth peer name other
ip address add {CONTROL}/24 dev control
ip address add {FAST}/24 dev fast
ip address add {OTHER}/24 dev other
ip link set control up; ip link set fast up; ip link set other up
exec "$@"
"""


def test_a_local_run_stays_on_loopback_whatever_the_variable_says(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    assert values(collect("dist-sync", [Count], frames=2)[0], "observation") == [1, 2]


def set_on_the_node(value, control):
    os.environ["GLOO_SOCKET_IFNAME"] = value


def lack_every_interface(control):
    streams._address_of = lambda interface: None


def data_addresses(value, before=None, kind="gloo"):
    """The learner's and the node's address for a working link, or the error that prevents it."""
    os.environ["GLOO_SOCKET_IFNAME" if kind == "gloo" else "TP_SOCKET_IFNAME"] = value
    with contextlib.ExitStack() as stack:
        pair = Pair(stack, f"sealed {kind}", before, host=CONTROL)
        try:
            assert_echoes(pair.open())
        except RuntimeError as error:
            return str(error)
        last = max(
            (each for each in psutil.Process(pair.pid).net_connections() if each.raddr.port == pair.listener.port),
            key=lambda each: each.fd,
        )
        return [last.raddr.ip, last.laddr.ip]


def check_in_a_network_of_our_own():
    from distcollect.process import forkserver

    with contextlib.closing(forkserver.Lease()):
        for value, address in [("", CONTROL), ("lo", CONTROL), ("fast", FAST), ("ib9, bare,other,fast,", OTHER)]:
            assert (found := data_addresses(value)) == [address] * 2, (value, found)
        assert data_addresses("fast", functools.partial(set_on_the_node, "other")) == [FAST, OTHER]
        assert data_addresses("fast", lack_every_interface) == [CONTROL] * 2
        assert "GLOO_SOCKET_IFNAME=ib8,ib9 names no interface" in data_addresses("ib8,ib9")
        assert "GLOO_SOCKET_IFNAME=ib7 names no" in data_addresses("fast", functools.partial(set_on_the_node, "ib7"))
        assert data_addresses("other", kind="rpc") == [OTHER] * 2

        firewall = ["ip", "rule", "add", "priority"]
        subprocess.run([*firewall, "1", "to", FAST, "ipproto", "tcp", "prohibit"], check=True)
        subprocess.run([*firewall, "2", "lookup", "local"], check=True)
        subprocess.run(["ip", "rule", "delete", "priority", "0"], check=True)
        LinkSettings.connect_timeout = 1
        assert re.search(rf"call to port \d+ of {FAST} did not get through, so a firewall", data_addresses("fast"))


@pytest.mark.full
def test_the_link_uses_the_first_listed_interface_that_exists():
    code = f"import {__name__} as tests; tests.check_in_a_network_of_our_own()"
    command = ["unshare", "--net", "sh", "-ec", NETWORK, "sh", sys.executable, "-c", code]
    result = subprocess.run(command, env=os.environ | {"PATH": SYSTEM_PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("GLOO_SOCKET_IFNAME=fast names no interface") == 1  # the warning of a fallback
