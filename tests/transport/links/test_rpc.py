import psutil
import pytest

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collect, until, values


def listening(pid=None):
    return {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}


def test_neither_agent_keeps_its_port_open(make_pair):
    before = listening()
    pair = make_pair("rpc")
    pair.open()
    assert not listening(pair.pid) and [each.port for each in listening() - before] == [pair.listener.port]


@pytest.mark.parametrize("options", [{"_transports": ["shm", "uv"]}, {"_channels": None}], ids=str)
def test_options_that_would_open_other_ports_are_refused(options):
    with pytest.raises(ValueError, match=f"tensorpipe_options has {next(iter(options))}=.* leave it out"):
        dc.RPCDataCollector([Count], frames_per_batch=1, launcher="mp", tensorpipe_options=options)


def test_the_options_that_open_no_port_are_taken():
    options = {"_transports": ["uv"], "num_worker_threads": 4}
    assert values(collect("rpc-sync", [Count], frames=2, tensorpipe_options=options)[0], "observation") == [1, 2]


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
