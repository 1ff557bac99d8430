import contextlib
import socket
import threading

import pytest

from distcollect.transport.control import Control
from distcollect.transport.seal import Keys
from distcollect.transport.stream import SealedStream, Stream

LARGER_THAN_THE_BUFFERS = bytes(range(256)) * 200_000


@pytest.fixture(params=[Stream, SealedStream])
def ends(request):
    def control(sock, is_supervisor):
        return Control(request.param(sock, Keys(secret="secret", transcript=b"", is_supervisor=is_supervisor)))

    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, receiver = (
            control(socket.create_connection(server.getsockname()), True),
            control(server.accept()[0], False),
        )
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def test_sending_to_a_frozen_process_times_out_as_silence_does(ends):
    sender, _ = ends
    sender.expect_traffic(0.1)
    with pytest.raises(TimeoutError):
        sender.send(LARGER_THAN_THE_BUFFERS)


@pytest.mark.full
def test_a_large_message_arrives_whole(ends):
    sender, receiver = ends
    threading.Thread(target=sender.send, args=(LARGER_THAN_THE_BUFFERS,)).start()
    assert receiver.receive() == LARGER_THAN_THE_BUFFERS


def test_hanging_up_wakes_a_sender_that_has_no_time_limit(ends):
    sender, _ = ends
    threading.Timer(0.1, sender.hang_up).start()
    with pytest.raises(ConnectionError):
        sender.send(LARGER_THAN_THE_BUFFERS)
