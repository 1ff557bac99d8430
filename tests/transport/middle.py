"""A host on the way between a run's own nodes and its learner, which reads and may change what passes."""

import contextlib
import socket
import threading
import time

#: The bytes of the exchange that proves the secret, which is not sealed.
PROOF = {"up": 76, "down": 64}


def alter(place):
    def change(data, _):
        return data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :] if place < len(data) else None

    return change


def repeat(data, _):
    return data + data


def reorder(data, read_more):
    return more + data if (more := read_more()) else None


class Middle:
    """Passes each call on to `target`. After `tamper`, it changes one piece of one connection."""

    def __init__(self, target, address=("127.0.0.1", 0)):
        self.target, self.server = target, socket.create_server(address)
        self.port = self.server.getsockname()[1]
        #: By the connection's number and direction. A node's control connection comes before those of its link.
        self.seen = {}
        self.sockets, self.change, self.has_changed = [], None, threading.Event()
        threading.Thread(target=self.serve, daemon=True).start()

    def tamper(self, connection, direction, change):
        """`change` gets what has just arrived and a function that waits for more. None leaves this piece alone."""
        self.has_changed.clear()
        self.change = connection, direction, change

    def serve(self):
        with contextlib.suppress(OSError):
            while True:
                node, number = self.server.accept()[0], len(self.sockets) // 2
                self.sockets += [node, learner := socket.create_connection(self.target)]
                for ends in ((node, learner, (number, "up")), (learner, node, (number, "down"))):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, destination, way):
        def read_more():
            for _ in range(200):
                with contextlib.suppress(BlockingIOError):
                    return source.recv(1 << 20, socket.MSG_DONTWAIT)
                time.sleep(0.01)

        seen = self.seen[way] = bytearray()
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                is_chosen = self.change and self.change[:2] == way and len(seen) >= PROOF[way[1]]
                seen += data
                if is_chosen and (changed := self.change[2](data, read_more)) is not None:
                    data, self.change = changed, None
                    self.has_changed.set()
                destination.sendall(data)
        for end in (source, destination):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in (self.server, *self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
