"""Lets in the run's own nodes and nobody else.

Both sides prove the secret in three messages of fixed size, before anything is unpickled:

    supervisor -> node   nonce
    node -> supervisor   protocol, node, incarnation, nonce, HMAC of all so far
    supervisor -> node   HMAC of all so far

This exchange never changes, so that a node of any other protocol version can be told from a stranger. A node makes
it on its control connection, and again on each stream of its link, whose HMAC has another label. Between hosts, all
that follows is sealed with keys that come from the secret and this exchange.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import logging
import os
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from distcollect.process.descendants import keep_from_forks
from distcollect.process.hardware import start_thread
from distcollect.transport import messages
from distcollect.transport.seal import Keys
from distcollect.transport.stream import SealedStream, Stream
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError

log = logging.getLogger("distcollect")
_SIZE = 32
_CLAIM = struct.Struct(f"!III{_SIZE}s")
_PATIENCE = 10  # seconds for a caller to prove itself
_ROUNDS = 5  # how often a node tries addresses that it cannot reach
_MAX_CALLERS = 128  # unproved at once; the oldest makes room, and a real node calls again
_FILE = "credentials.json"


@dataclass(frozen=True, repr=False)
class Credentials:
    """All that a node needs to reach its supervisor."""

    addresses: list[str]
    port: int
    secret: str
    is_sealed: bool

    def save(self, run_dir: Path) -> None:
        """Put them in the run's folder, unless they are there. The folder is made again if it has been removed."""
        with contextlib.suppress(FileExistsError):
            run_dir.mkdir(mode=0o700, parents=True)
            private_folder.mark(run_dir)
        if _FILE not in private_folder.names(run_dir):
            private_folder.write(run_dir / _FILE, json.dumps(asdict(self)).encode())

    @staticmethod
    def load(run_dir: Path) -> Credentials:
        return Credentials(**json.loads(private_folder.read(run_dir / _FILE)))

    @staticmethod
    def keep_private(run_dir: Path) -> None:
        """Undo a `chmod -R`, as by a user who lets a colleague read the logs."""
        with contextlib.suppress(OSError), private_folder.entered(run_dir) as inside:
            if (inside / _FILE).stat().st_mode & 0o077:
                (inside / _FILE).chmod(0o600)
                if not (inside / _FILE).stat().st_mode & 0o077:  # or this file system has no modes
                    log.warning(
                        "%s was open to other accounts, and is private again. Whoever read it meanwhile can run code "
                        "as you until this run ends",
                        run_dir / _FILE,
                    )

    @staticmethod
    def withdraw(run_dir: Path) -> None:
        with contextlib.suppress(OSError):  # the folder may be gone
            private_folder.remove(run_dir / _FILE)


def _proof(secret: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + transcript, "sha256")


def _role(is_link: bool) -> bytes:
    return b"link" if is_link else b"node"


def _stream(sock: socket.socket, keys: Keys, *, is_sealed: bool) -> Stream:
    return (SealedStream if is_sealed else Stream)(sock, keys)


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a caller who has proved the secret says that it is."""

    protocol: int
    node: int
    incarnation: int
    #: Whether this is a stream of its link, and not its control connection.
    is_link: bool


class _NoGreeting(TimeoutError):
    """The host took the call, but no process has answered it yet."""


def connect(
    credentials: Credentials, node: int, incarnation: int, *, is_link: bool = False, source: str | None = None
) -> Stream:
    """Connect, from the address `source`, to the first address at which the supervisor proves itself.

    A supervisor that is paused is waited for. It ends the job itself if that takes longer than `startup_timeout`.
    """
    claim = Claim(protocol=messages.PROTOCOL, node=node, incarnation=incarnation, is_link=is_link)
    errors: dict[str, OSError] = {}
    patience, rounds_left = _PATIENCE, _ROUNDS
    while rounds_left:
        for address in credentials.addresses:
            try:
                return _connect_to(address, credentials, claim, source=source, patience=patience)
            except OSError as error:
                errors[address] = error
        if any(isinstance(error, _NoGreeting) for error in errors.values()):
            patience *= 2  # each call that we give up stays in the supervisor's backlog
        elif any(isinstance(error, ConnectionRefusedError) for error in errors.values()):
            break
        else:
            rounds_left -= 1
            time.sleep(0.2)
    tried = "; ".join(f"{address}: {error}" for address, error in errors.items())
    raise LaunchError(
        f"cannot reach the learner on port {credentials.port} ({tried}). "
        "If it is still running, set master_addr to an address of its host that nodes can reach, "
        "and tcp_port to a port that any firewall opens from the nodes to that host. No other port is needed.",
        stage="control plane",
    )


def _connect_to(address: str, credentials: Credentials, who: Claim, *, source: str | None, patience: float) -> Stream:
    with contextlib.ExitStack() as cleanup:
        sock = cleanup.enter_context(socket.socket())
        sock.settimeout(_PATIENCE)
        if source is not None:
            sock.bind((source, 0))
        sock.connect((address, credentials.port))
        with sock.makefile("rb", buffering=0) as stream:
            sock.settimeout(patience)
            try:
                nonce = _read(stream.read)
            except TimeoutError:
                raise _NoGreeting from None
            # A launch gets in only once, so a claim that has been sent must not be given up.
            sock.settimeout(None)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            claim = _CLAIM.pack(who.protocol, who.node, who.incarnation, os.urandom(_SIZE))
            sock.sendall(claim + _proof(credentials.secret, _role(who.is_link), nonce + claim))
            if not hmac.compare_digest(_read(stream.read), _proof(credentials.secret, b"supervisor", nonce + claim)):
                raise ConnectionError("another run answers there")
        keys = Keys(secret=credentials.secret, transcript=nonce + claim, is_supervisor=False)
        proved = _stream(sock, keys, is_sealed=credentials.is_sealed)
        cleanup.pop_all()
    return proved


def _read(read: Callable[[int], bytes | None]) -> bytes:
    data = b""
    while len(data) < _SIZE:
        if not (more := read(_SIZE - len(data))):
            raise ConnectionError("turned away")
        data += more
    return data


@dataclass(kw_only=True)
class _Caller:
    """A connection that has not proved the secret yet."""

    deadline: float
    nonce: bytes
    answer: bytes = b""


class Listener:
    """Listens, and gives `admit` each connection that proves the secret."""

    def __init__(self, host: str, port: int, admit: Callable[[Stream, Claim], None], *, is_sealed: bool) -> None:
        try:
            self._socket = socket.create_server((host, port), backlog=1024)
        except OSError as error:
            raise LaunchError(
                f"cannot listen on tcp_port={port} ({os.strerror(error.errno or 0)}): choose another, or None",
                stage="control plane",
            ) from None
        keep_from_forks(self._socket)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self.secret = secrets.token_hex(_SIZE)
        self._admit, self._is_sealed = admit, is_sealed
        self._callers: dict[socket.socket, _Caller] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="distcollect-listener", daemon=True)
        try:
            start_thread(self._thread)
        except BaseException:
            self._selector.close()
            self._socket.close()
            raise

    def _serve(self) -> None:
        while not self._closing:
            ready = [key.fileobj for key, _ in self._selector.select(1)]
            for sock in [sock for sock in self._callers if sock in ready]:
                self._hear(sock)
            if self._socket in ready:
                self._accept()
            now = time.monotonic()
            for sock, caller in list(self._callers.items()):
                if caller.deadline < now or len(self._callers) > _MAX_CALLERS:
                    self._forget(sock).close()

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except OSError:
            time.sleep(0.01)  # out of file descriptors, perhaps
            return
        sock.setblocking(False)
        self._callers[sock] = caller = _Caller(deadline=time.monotonic() + _PATIENCE, nonce=os.urandom(_SIZE))
        self._selector.register(sock, selectors.EVENT_READ)
        with contextlib.suppress(OSError):
            sock.send(caller.nonce)

    def _hear(self, sock: socket.socket) -> None:
        caller = self._callers[sock]
        try:
            more = sock.recv(_CLAIM.size + _SIZE - len(caller.answer))
            caller.answer += more
            if more and len(caller.answer) < _CLAIM.size + _SIZE:
                return
            claim, proof = caller.answer[: _CLAIM.size], caller.answer[_CLAIM.size :]
            transcript = caller.nonce + claim
            is_control, is_link = (
                hmac.compare_digest(proof, _proof(self.secret, _role(each), transcript)) for each in (False, True)
            )
            if not (is_control or is_link):
                raise ConnectionError
            sock.sendall(_proof(self.secret, b"supervisor", transcript))
            keys = Keys(secret=self.secret, transcript=transcript, is_supervisor=True)
            stream = _stream(sock, keys, is_sealed=self._is_sealed)
        except OSError:
            self._forget(sock).close()
            return
        self._forget(sock)
        protocol, node, incarnation, _ = _CLAIM.unpack(claim)
        self._admit(stream, Claim(protocol=protocol, node=node, incarnation=incarnation, is_link=is_link))

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._callers[sock]
        return sock

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for sock in self._callers:
            sock.close()
        self._selector.close()
        self._socket.close()
