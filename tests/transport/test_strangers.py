import contextlib
import dataclasses
import itertools
import os
import pickle
import socket
import struct
from pathlib import Path

import psutil
import pytest

import distcollect as dc
from distcollect.process import forkserver
from distcollect.transport import listener, messages
from distcollect.transport.control import Control, TooLarge
from distcollect.transport.stream import Stream
from tests.fakes import Const, Count, Stamped
from tests.helpers import collector, sampled, until, values
from tests.oracle import Ledger
from tests.transport import stranger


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


@pytest.mark.full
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
            for secret, is_link in itertools.product(
                ["", listener.Credentials.load(other.run_dir).secret], [False, True]
            ):
                with pytest.raises(dc.LaunchError, match="turned away"):
                    listener.connect(dataclasses.replace(credentials, secret=secret), 0, 0, is_link=is_link)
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
    with contextlib.closing(
        listener.Listener("127.0.0.1", 0, lambda stream, _: stream.close(), is_sealed=True)
    ) as server:
        credentials = listener.Credentials(["127.0.0.1"], server.port, server.secret, True)
        with pytest.raises(dc.LaunchError, match="another run answers there"):
            listener.connect(credentials, 0, 0)


def test_an_old_copy_of_a_node_is_turned_away(caplog):
    with collector("dist-sync", [Count], frames=3) as running:
        next(running)
        with (
            contextlib.closing(Control(listener.connect(listener.Credentials.load(running.run_dir), 0, 0))) as copy,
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
            contextlib.closing(Control(Stream(server.accept()[0], keys=None))) as control,
            pytest.raises(TooLarge, match="limit of 4 GiB"),
        ):
            control.receive()


@pytest.mark.full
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


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-sync", "rpc-sync", "multi-sync"])
def test_once_its_links_are_up_a_run_can_be_called_on_its_control_ports_alone(kind):
    def callable_sockets():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        named = {each.laddr for process in family for each in process.net_connections("unix") if each.laddr}
        # The listeners that stand in the libraries' places have lost their files.
        return listening(each.pid for each in family) | {
            name for name in named if not name.startswith("/proc/self/fd/")
        }

    before, workers = callable_sockets(), {} if kind == "multi-sync" else {"num_workers_per_collector": 2}
    with collector(kind, Count, frames=6, **workers) as running:
        next(running)
        ports = callable_sockets() - before
        assert len(ports) == (3 if workers else 1), "one for the learner, and one for each node with several workers"
        for address, junk in itertools.product(ports, stranger.GREETINGS["noise"] + stranger.GREETINGS["gloo"]):
            with socket.create_connection(address) as sock:
                sock.sendall(junk * 2)
                assert len(heard_until_dropped(sock)) <= 32, "a stranger got more than the nonce"
        assert values(next(running), "observation") == [1, 2, 3] * 4 and running.stats()["restarts"] == 0


@pytest.mark.parametrize("is_sealed", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("kind", "manner"),
    sampled(
        [(kind, manner) for kind in ("dist-sync", "rpc-sync") for manner in ("silence", "hang-up", "noise")]
        + [("dist-sync", "gloo"), ("rpc-sync", "agent")],
        quick=[("dist-sync", "gloo"), ("rpc-sync", "agent")],
    ),
)
def test_a_stranger_who_calls_each_port_first_gets_nothing(kind, manner, is_sealed, monkeypatch, request):
    real_process = forkserver.Process
    request.addfinalizer(real_process(f"{stranger.__name__}:serve", manner).kill)
    until(Path("stranger-listens").exists)
    stranger.let_it_call_first(monkeypatch.setattr, is_agent=manner == "agent")
    monkeypatch.setattr("distcollect.launch.local.LocalLauncher.is_sealed", is_sealed)
    monkeypatch.setattr(
        forkserver, "Process", lambda _, *a, **k: real_process(f"{stranger.__name__}:run_node", *a, **k)
    )
    with collector(kind, [Count], Const(5.0), frames=3) as running:
        for batch in (next(running), next(running)):
            assert values(batch, "observation") == [1, 2, 3] and values(batch, "action") == [5] * 3
        assert running.stats()["restarts"] == (kind == "rpc-sync"), "a node whose agent was called gives way to another"
        heard = stranger.tell(None)
    assert not Path("unpickled").exists()
    if manner != "agent":
        greetings = len(stranger.GREETINGS[manner])
        assert len(heard) >= 4 * greetings and sum(map(len, heard)) <= 32 * greetings, "it got more than the nonce"
