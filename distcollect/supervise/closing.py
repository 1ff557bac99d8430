"""A supervisor's wait for its nodes to close their envs, before it hangs up and their jobs are ended."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from distcollect.process import shutdown
from distcollect.process.hardware import start_thread
from distcollect.supervise.peer import Peer
from distcollect.supervise.vocabulary import Cancel, LaunchId, Submit
from distcollect.transport.messages import Closed, Closing, Notice
from distcollect.util.errors import LaunchError


@dataclass(kw_only=True)
class _Departure:
    peer: Peer
    thread: threading.Thread
    #: What the launcher is to do once the node has closed.
    postponed: list[Submit | Cancel] = field(default_factory=list)


class Departures:
    """The nodes that close their envs while the run goes on without them. Any thread may call it.

    Args:
        emit: Gets what to tell the user.
        launch: Gets the launcher's work, once no closing node stands in its way.
        replacements_wait: Whether a node's replacement waits for it too. One on the same host may need the port, the
            licence or the GPU memory that `close()` gives up.
    """

    def __init__(
        self, *, emit: Callable[[Notice], None], launch: Callable[[Submit | Cancel], None], replacements_wait: bool
    ) -> None:
        self._emit, self._launch, self._replacements_wait = emit, launch, replacements_wait
        self._lock = threading.RLock()
        self._departures: dict[LaunchId, _Departure] = {}

    def begin(self, id: LaunchId, peer: Peer, *, name: str, reason: str) -> None:
        """Let this node go. It never waits."""
        with self._lock:
            if id in self._departures:
                return
            if not peer.ask_to_close():
                peer.hang_up(reason)
                return
            peer.let_go(reason)
            thread = threading.Thread(
                target=self._see_off, args=(id, peer, name), name="distcollect-close", daemon=True
            )
            try:
                start_thread(thread)
            except LaunchError:
                peer.hang_up(reason)
            else:
                self._departures[id] = _Departure(peer=peer, thread=thread)

    def launch_when_clear(self, action: Submit | Cancel) -> None:
        with self._lock:
            for id, departure in self._departures.items():
                if id == action.id or (self._replacements_wait and id.member == action.id.member):
                    departure.postponed.append(action)
                    return
            self._launch(action)

    def _see_off(self, id: LaunchId, peer: Peer, name: str) -> None:
        try:
            for notice in _await(peer, name=name, began=time.monotonic()):
                self._emit(notice)
        finally:
            peer.hang_up("it has closed")
            peer.thread.join()
            with self._lock:
                for action in self._departures.pop(id).postponed:
                    self.launch_when_clear(action)

    def wait(self, *, hang_up: bool = False) -> None:
        """Wait for them all, at most as long as a shutdown does. `hang_up` cuts them short."""
        with self._lock:
            departures = list(self._departures.values())
        for departure in departures:
            if hang_up:
                departure.peer.hang_up("the run ended")
            departure.thread.join()


def close_envs(peers: Mapping[Peer, str]) -> list[Notice]:
    """Have these nodes close at the same time, and wait for them. Returns what to tell the user, by their names."""
    began = time.monotonic()
    asked = [peer for peer in peers if peer.ask_to_close()]
    return [notice for peer in asked for notice in _await(peer, name=peers[peer], began=began)]


def _await(peer: Peer, *, name: str, began: float) -> Iterator[Notice]:
    is_closing = False
    while True:
        limit = shutdown.CLOSE_SECONDS if is_closing else shutdown.STOP_SECONDS
        try:
            answer = peer.last_answers.get(timeout=max(0, began + limit - time.monotonic()))
        except queue.Empty:
            if is_closing or peer.has_joined:  # or else it has no env yet
                yield Notice(text=shutdown.did_not_close(name) if is_closing else shutdown.did_not_stop(name))
            return
        match answer:
            case Closing():
                is_closing = True
            case Notice():
                yield replace(answer, text=f"{name}: {answer.text}")
            case Closed():
                return
            case None:
                if is_closing:
                    yield Notice(text=f"{name} died or fell silent in close(), which was cut short")
                return
