"""What a host between the learner and a node can read and change."""

import contextlib
import dataclasses
import os
import socket
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distcollect.launch.local import LocalLauncher
from distcollect.transport.seal import RECORD_BYTES, BrokenSeal, Keys
from distcollect.transport.stream import SealedStream
from tests.fakes import Const, Count, Stamped
from tests.helpers import collector, sampled, values
from tests.oracle import Ledger
from tests.transport import middle

MARKER = b"only-the-run-may-read-this-text!"


def keys(**changes):
    return Keys(**{"secret": "secret", "transcript": b"nonces", "is_supervisor": True} | changes)


@contextlib.contextmanager
def connection(keys):
    """A sealed end, and the bare socket at the other."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as bare,
        contextlib.closing(SealedStream(server.accept()[0], keys)) as stream,
    ):
        yield stream, bare


def records(*messages):
    with connection(keys()) as (stream, bare):
        return [stream.write(message) or bare.recv(1000) for message in messages]


def read(data, size, **changes):
    with connection(keys(**{"is_supervisor": False} | changes)) as (stream, bare):
        threading.Thread(target=bare.sendall, args=[data]).start()
        stream.expect_traffic(20)
        return bytes(stream.read(size))


def test_records_open_in_order_and_show_nothing():
    first, second = records(MARKER, MARKER)
    assert MARKER not in first and first[20:] != second[20:]
    assert read(first + second, 2 * len(MARKER)) == 2 * MARKER


def test_a_write_of_several_records_is_read_in_pieces_of_any_size():
    data, wire = os.urandom(2 * RECORD_BYTES + 5), bytearray()
    with connection(keys()) as (stream, bare):
        threading.Thread(target=lambda: (stream.write(data), stream.hang_up())).start()
        while more := bare.recv(1 << 20):
            wire += more
    with connection(keys(is_supervisor=False)) as (stream, bare):
        threading.Thread(target=bare.sendall, args=[wire]).start()
        assert b"".join(stream.read(size) for size in (0, 3, RECORD_BYTES, RECORD_BYTES - 3, 5)) == data


def test_every_altered_byte_is_noticed_and_a_false_length_is_never_awaited():
    [record] = records(MARKER)
    for place in range(len(record)):
        with pytest.raises(BrokenSeal):
            read(middle.alter(place)(record, None), len(MARKER))


@pytest.mark.parametrize("order", [(0, 0), (1, 0), (0, 2)], ids=["repeated", "reordered", "dropped"])
def test_a_record_out_of_turn_is_noticed(order):
    sealed = records(b"a", b"b", b"c")
    with pytest.raises(BrokenSeal):
        read(b"".join(sealed[number] for number in order), 2)


@pytest.mark.parametrize("other", [{"is_supervisor": True}, {"transcript": b"others"}, {"secret": "another"}], ids=str)
def test_each_direction_connection_and_run_has_its_own_key(other):
    with pytest.raises(BrokenSeal):
        read(*records(b"a"), 1, **other)


class Marked(Count):
    """Shows the marker in an array and in a text, which travel apart."""

    observation_space = spaces.Dict(
        observation=Count.observation_space, array=spaces.Box(0, 255, (len(MARKER),), np.uint8), text=spaces.Text(99)
    )

    def observe(self):
        return {"observation": super().observe(), "array": np.frombuffer(MARKER, np.uint8), "text": MARKER.decode()}


def marked_policy():
    policy = Const(2.0)
    policy.register_buffer("marker", torch.tensor(list(MARKER * 4), dtype=torch.uint8))
    return policy


@pytest.fixture
def through_the_middle(monkeypatch):
    """Seals local runs, and sends their nodes by way of the `Middle` in the list that this gives."""
    start, middles = LocalLauncher.start, []

    def start_on_a_detour(self, credentials, *args, **kwargs):
        middles[:] = middles or [middle.Middle(("127.0.0.1", credentials.port))]
        return start(self, dataclasses.replace(credentials, port=middles[0].port), *args, **kwargs)

    monkeypatch.setattr(LocalLauncher, "start", start_on_a_detour)
    monkeypatch.setattr(LocalLauncher, "is_sealed", True)
    yield middles
    middles[0].close()


@pytest.mark.parametrize("is_sealed", [True, False])
@pytest.mark.parametrize("kind", sampled(["dist-sync", "rpc-sync"], quick=["dist-sync"]))
def test_the_marker_shows_only_where_a_run_is_not_sealed(kind, is_sealed, through_the_middle, monkeypatch):
    monkeypatch.setattr(LocalLauncher, "is_sealed", is_sealed)
    with collector(kind, [Marked], marked_policy(), frames=3, compression=None) as running:
        batch = next(running)
    assert bytes(batch["array"][0, 0]) == MARKER and values(batch, "action") == [2] * 3
    seen = through_the_middle[0].seen
    showing = {(min(number, 1), direction) for (number, direction), data in seen.items() if MARKER in data}
    assert showing == (set() if is_sealed else {(0, "up"), (1, "up"), (1, "down")})


CHANGES = {
    "length altered": middle.alter(1),
    "header altered": middle.alter(20 + 39),  # the highest byte of the length that gloo announces
    "body altered": middle.alter(300),
    "repeated": middle.repeat,
    "reordered": middle.reorder,
}
CASES = [
    (kind, number, direction, change)
    for kind, numbers in (("dist-async", (0, 1)), ("rpc-async", (1, 3)))
    for number in numbers
    for direction in ("up", "down")
    for change in CHANGES
    # The learner's agent makes one call at a time, so nothing comes that could be put first.
    if not (change == "reordered" and kind == "rpc-async")
]
QUICK = [
    ("dist-async", 1, "up", "header altered"),
    ("rpc-async", 3, "down", "repeated"),
]


@pytest.mark.parametrize(("kind", "number", "direction", "change"), sampled(CASES, QUICK))
def test_a_changed_message_breaks_its_link_and_the_run_recovers(
    kind, number, direction, change, through_the_middle, caplog
):
    ledger, policy = Ledger(), Const(0.0)
    policy.register_buffer("ballast", torch.zeros(100))
    with collector(kind, [Stamped], policy, frames=20, heartbeat_timeout=5) as running:

        def take():
            ledger.add(batch := next(running))
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            policy.weight.data += 1
            policy.ballast += 1
            running.update_policy_weights_()

        take()
        through_the_middle[0].tamper(number, direction, CHANGES[change])
        while not running.stats()["restarts"]:
            take()
        for _ in range(4):
            take()
        assert through_the_middle[0].has_changed.is_set() and running.stats()["restarts"] == 1
    [log] = running.run_dir.glob("node-0.log")
    assert "altered, repeated or reordered" in (caplog.text if direction == "up" else log.read_text())
