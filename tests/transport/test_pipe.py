import numpy as np
import pytest
import torch

from distcollect.data.arrays import same_values, to_array
from distcollect.transport.pipe import Pipe, socket_pair


@pytest.fixture
def ends():
    workers_door, servers_door = socket_pair()
    with workers_door, servers_door:
        both = Pipe.through(workers_door), Pipe.accept(servers_door)
    yield both
    for end in both:
        end.socket.close()


def test_arrays_arrive_whatever_went_before(ends):
    draws = np.random.default_rng(0)
    for turn in range(200):
        rows, sender, receiver = draws.choice([1, 1, 3, 40]), ends[turn % 2], ends[1 - turn % 2]
        arrays = {
            ("image",): draws.integers(255, size=(rows, 2 * turn // 50, 64), dtype=np.uint8).swapaxes(1, 2),
            ("text",): np.array(["x" * int(draws.choice([1, 50_000]))] * rows, object),
            ("next", "half"): to_array(torch.randn(rows, 2).bfloat16()),
        }
        arrays = {key: each for key, each in arrays.items() if draws.random() < 0.9}
        sender.send((turn, b"note"), arrays)
        note, received = receiver.receive()
        assert note == (turn, b"note") and list(received) == list(arrays)
        assert all(
            received[key].dtype == each.dtype and same_values(received[key], each) for key, each in arrays.items()
        )


def test_a_signal_needs_no_turn_and_an_end_is_an_error(ends):
    worker, server = ends
    worker.signal()
    worker.send((1,), {})
    assert server.receive() is None and server.receive() == ((1,), {})
    worker.socket.close()
    for call in (server.receive, lambda: server.send((), {})):
        with pytest.raises(ConnectionError):
            call()


def test_so_is_a_message_whose_memory_has_gone_with_its_sender(ends):
    worker, server = ends
    worker.send((), {("observation",): np.ones(3)})
    worker._ours = None
    worker._places.clear()
    worker.socket.close()
    with pytest.raises(ConnectionError):
        server.receive()
