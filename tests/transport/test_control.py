import contextlib
import socket
import threading

import pytest

from distcollect.transport.control import Control

LARGER_THAN_THE_BUFFERS = bytes(range(256)) * 200_000


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = Control(socket.create_connection(server.getsockname())), Control(server.accept()[0])
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def test_sending_to_a_frozen_process_times_out_as_silence_does(ends):
    sender, _ = ends
    sender.expect_traffic(0.1)
    with pytest.raises(TimeoutError):
        sender.send(LARGER_THAN_THE_BUFFERS)


def test_a_large_message_arrives_whole(ends):
    sender, receiver = ends
    threading.Thread(target=sender.send, args=(LARGER_THAN_THE_BUFFERS,)).start()
    assert receiver.receive() == LARGER_THAN_THE_BUFFERS


def test_hanging_up_wakes_a_sender_that_has_no_time_limit(ends):
    sender, _ = ends
    threading.Timer(0.1, sender.hang_up).start()
    with pytest.raises(ConnectionError):
        sender.send(LARGER_THAN_THE_BUFFERS)
