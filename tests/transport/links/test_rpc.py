import socket

import psutil
import pytest

from distcollect.transport.links import rpc
from tests.helpers import until


def listening(pid=None):
    return {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}


def test_neither_agent_keeps_its_port_open(make_pair, caplog):
    before = listening()
    pair = make_pair("rpc")
    pair.open()
    pair.control.send(report_ports)
    while not isinstance(ports := pair.control.receive(), set):
        pass
    assert not ports and listening() <= before and not caplog.records


def report_ports(channel):
    channel.control.send(listening())


@pytest.mark.parametrize("url", ["uv://127.0.0.1:1", "ibv://127.0.0.1:1", "uv://somewhere"])
def test_a_port_that_cannot_be_closed_is_named_in_a_warning(url, caplog):
    rpc._stop_listening(url)
    assert f"still listens at {url}" in caplog.text


def test_only_the_agents_port_is_closed(caplog):
    with socket.create_server(("127.0.0.1", 0)) as agent, socket.create_server(("127.0.0.1", 0)) as other:
        address = agent.getsockname()
        rpc._stop_listening(f"uv://127.0.0.1:{address[1]}")
        assert address not in listening() and other.getsockname() in listening() and not caplog.records


def test_the_sockets_to_a_node_that_never_closes_its_own_are_freed(make_pair):
    def connections():
        return {each.raddr for each in psutil.Process().net_connections() if each.raddr}

    pair = make_pair("rpc")
    before = connections()
    link = pair.connect().result().link
    assert connections() - before
    psutil.Process(pair.pid).suspend()  # as good as a node that ended while its host was cut off
    link.interrupt()
    link.close()
    until(lambda: connections() <= before, 20)
