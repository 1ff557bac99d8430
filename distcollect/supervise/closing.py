"""A supervisor's wait for its nodes to close their envs, before it hangs up and their jobs are ended."""

from __future__ import annotations

import queue
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from distcollect.supervise.peer import Peer
from distcollect.transport.messages import Closed, Closing, Notice
from distcollect.util import shutdown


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
