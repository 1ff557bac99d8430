"""What passes between the cluster's hosts."""

import contextlib
import socket
import struct
import threading

import psutil
import pytest

from distcollect.launch.base import Launcher
from tests.cluster.lab import NODES, SCRIPT, run
from tests.fakes import Const, Stamped
from tests.helpers import collector, values
from tests.oracle import Ledger
from tests.transport import middle
from tests.transport.test_seal import MARKER, Marked, marked_policy

pytestmark = [pytest.mark.full, pytest.mark.on_login_host]
LOGIN, PORT = "192.168.77.10", 4711
SLURMS_PORTS = "6817-6819"
ON_NODE_1 = {"launcher": "submitit", "slurm_kwargs": {"nodelist": NODES[0]}, "tcp_port": PORT}


@contextlib.contextmanager
def captured():
    """All the packets that reach or leave this host of the test cluster."""

    def capture():
        while not done.is_set():
            with contextlib.suppress(TimeoutError):
                packets.append(tap.recv(1 << 17))

    packets, done = [], threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.bind(("eth0", 0))
        tap.settimeout(0.1)
        (thread := threading.Thread(target=capture)).start()
        yield packets
        done.set()
        thread.join()
        assert struct.unpack("II", tap.getsockopt(263, 6, 8))[1] == 0, "the capture dropped packets"


@contextlib.contextmanager
def firewall():
    """Node 1 may call only SLURM and PORT, and answer only on SLURM's own ports."""

    def rule(action, *words):
        run(SCRIPT, "on", "1", "ip", "rule", action, "to", LOGIN, "ipproto", "tcp", *words)

    rules = [("priority", "9", "prohibit")] + [
        ("priority", "8", end, ports, "lookup", "main")
        for end, ports in (("dport", str(PORT)), ("dport", SLURMS_PORTS), ("sport", SLURMS_PORTS))
    ]
    with contextlib.ExitStack() as stack:
        for words in rules:
            rule("add", *words)
            stack.callback(rule, "delete", *words)
        yield


def test_a_marker_shows_in_no_packet_and_one_port_is_all_that_a_firewall_must_open(monkeypatch):
    for kind, is_sealed in [("dist-sync", False), ("dist-sync", True), ("rpc-sync", True)]:
        monkeypatch.setattr(Launcher, "is_sealed", is_sealed)
        with (
            firewall(),
            captured() as packets,
            collector(kind, [Marked], marked_policy(), frames=3, compression=None, **ON_NODE_1) as running,
        ):
            batch = next(running)
            ends = {each.laddr.port for each in psutil.Process().net_connections() if each.laddr.ip != "127.0.0.1"}
        assert bytes(batch["array"][0, 0]) == MARKER and batch["text"] == [[MARKER.decode()] * 3]
        assert values(batch, "action") == [2] * 3 and ends == {PORT}
        senders = {socket.inet_ntoa(packet[26:30]) for packet in packets if MARKER in packet}
        assert len(senders) == (0 if is_sealed else 2), (kind, is_sealed, senders)


def test_an_altered_a_repeated_and_a_reordered_message_each_cost_one_node(monkeypatch, caplog):
    """Nodes reach the learner by way of another address of its host, where a `Middle` listens."""
    run("ip", "address", "add", "192.168.77.20/24", "dev", "eth0")
    try:
        monkeypatch.setattr(Launcher, "listen_on", LOGIN)
        between = middle.Middle((LOGIN, PORT), ("192.168.77.20", PORT))
        ledger, policy = Ledger(), Const(0.0)
        with collector("dist-async", [Stamped], policy, frames=20, master_addr="192.168.77.20", **ON_NODE_1) as running:

            def take():
                ledger.add(batch := next(running))
                assert values(batch, "action") == values(batch, "collector", "policy_version")
                policy.weight.data += 1
                running.update_policy_weights_()

            # A node has two streams, and the second carries the data.
            changes = [(1, "up", middle.alter(30)), (1, "down", middle.repeat), (0, "up", middle.reorder)]
            for restarts, (number, direction, change) in enumerate(changes):
                for _ in range(4):
                    take()
                assert running.stats()["restarts"] == restarts
                between.tamper(2 * restarts + number, direction, change)
                while running.stats()["restarts"] == restarts:
                    take()
                assert between.has_changed.is_set()
            for _ in range(4):
                take()
    finally:
        run("ip", "address", "delete", "192.168.77.20/24", "dev", "eth0")
    assert caplog.text.count("was lost") == 3 and caplog.text.count("altered, repeated or reordered") == 2
