import contextlib
import dataclasses
import os
import pickle
import socket
import struct
import time
from pathlib import Path

import psutil
import pytest

import distcollect as dc
from distcollect.transport import listener, messages
from distcollect.transport.control import Control, TooLarge
from distcollect.util import memory
from tests.fakes import Count, Stamped
from tests.helpers import collector, until, values
from tests.oracle import Ledger


class Marker:
    """Leaves a file if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def framed(thing):
    body = pickle.dumps(thing)
    return struct.pack("!Q", len(body)) + body


def heard_until_dropped(sock):
    heard = b""
    sock.settimeout(20)
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(4096):
            heard += more
    return heard


def listening(pids):
    found = (each for pid in pids for each in psutil.Process(pid).net_connections())
    return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}


def test_strangers_are_dropped_unread_and_delay_nobody():
    ledger = Ledger()
    with collector("dist-async", [Stamped], frames=5) as running, collector("dist-async", [Count], frames=1) as other:
        credentials = listener.Credentials.load(running.run_dir)
        address = ("127.0.0.1", credentials.port)
        with contextlib.ExitStack() as stack:
            for _ in range(300):
                stack.enter_context(socket.create_connection(address))
            for junk in (framed(Marker()), os.urandom(4000), b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 76):
                with socket.create_connection(address) as sock:
                    sock.sendall(junk)
                    assert len(heard_until_dropped(sock)) <= 32, "a stranger got more than the nonce"
            for secret in ("", listener.Credentials.load(other.run_dir).secret):
                with pytest.raises(dc.LaunchError, match="turned away"):
                    listener.connect(dataclasses.replace(credentials, secret=secret), 0, 0)
            running.add_nodes(1)
            while 1 not in values(batch := next(running), "collector", "worker_id"):
                ledger.add(batch)
        assert running.stats()["restarts"] == 0
    assert not Path("unpickled").exists()


def test_a_node_does_not_trust_a_learner_without_the_secret(monkeypatch):
    real = listener._proof
    monkeypatch.setattr(
        listener,
        "_proof",
        lambda secret, role, text: os.urandom(32) if role == b"supervisor" else real(secret, role, text),
    )
    with contextlib.closing(listener.Listener("127.0.0.1", 0, lambda control, *_: control.close())) as server:
        credentials = listener.Credentials(["127.0.0.1"], server.port, server.secret)
        with pytest.raises(dc.LaunchError, match="another run answers there"):
            listener.connect(credentials, 0, 0)


def test_an_old_copy_of_a_node_is_turned_away(caplog):
    with collector("dist-sync", [Count], frames=3) as running:
        next(running)
        with (
            contextlib.closing(listener.connect(listener.Credentials.load(running.run_dir), 0, 0)) as copy,
            pytest.raises(ConnectionError),
        ):
            copy.receive()
        until(lambda: "turned away an old copy of node 0" in caplog.text)
        assert values(next(running), "observation") == [1, 2, 3] and running.stats()["restarts"] == 0


def test_another_protocol_version_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("distcollect.supervise.fleet.PROTOCOL", 77)
    with pytest.raises(dc.LaunchError, match=f"node 0 .*protocol version {messages.PROTOCOL}, and the learner 77"):
        next(collector("dist-sync", [Count], frames=3))


def test_a_length_is_checked_before_memory_is_allocated():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        sender.sendall(struct.pack("!Q", 1 << 60))
        with (
            contextlib.closing(Control(server.accept()[0])) as control,
            pytest.raises(TooLarge, match="limit of 4 GiB"),
        ):
            control.receive()


@pytest.mark.parametrize("kind", ["dist-sync", "rpc-sync"])
def test_local_runs_listen_on_loopback_and_keep_the_secret(kind):
    with collector(kind, Count, frames=4, num_workers_per_collector=2) as running:
        next(running)
        secret = listener.Credentials.load(running.run_dir).secret
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert {address.ip for address in listening(process.pid for process in family)} == {"127.0.0.1"}
        assert all(secret not in f"{process.cmdline()}{process.environ()}" for process in family)
        [holder] = [path for path in running.run_dir.iterdir() if secret in path.read_text()]
        assert (holder.stat().st_mode & 0o777, running.run_dir.stat().st_mode & 0o777) == (0o600, 0o700)
    assert not holder.exists()


@pytest.mark.parametrize("kind", ["dist-sync", "rpc-sync"])
def test_junk_on_the_data_planes_ports_disturbs_nothing(kind):
    before = listening([os.getpid()])
    with collector(kind, Count, frames=3) as running:
        next(running)
        ours = listening([os.getpid(), *(node["pid"] for node in running.stats()["nodes"])]) - before
        assert len(ours) == (5 if kind == "dist-sync" else 1), "an RPC agent's port is still open"
        for address in ours:
            for junk in (b"", b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 4000):
                with socket.create_connection(address) as sock:
                    sock.sendall(junk)
        time.sleep(0.5)
        assert values(next(running), "observation") == [1, 2, 3] * 2 and running.stats()["restarts"] == 0


def test_shared_memory_that_does_not_fit_is_an_error():
    space = os.statvfs(memory.SHM_DIR)
    with pytest.raises(MemoryError, match="/dev/shm .* has no room"):
        memory.Segment(space.f_blocks * space.f_frsize + 4096)
