"""EnvPool's pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from distcollect.compat import private_api

#: What a pool's step gives: an array for each entry, with a row for each env that took the step.
State = list[np.ndarray]


class Pool:
    """Steps a pool without building its dicts, which takes as long as some tens of cheap envs do."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        with private_api("envpool", "stepping a pool", ValueError):
            names, self._send, self._receive = list(pool._state_keys), pool._send, pool._recv
            #: The places of these entries in a `State`.
            self.env_id, self.reward, self.done, self.truncated = map(
                names.index, ("info:env_id", "reward", "done", "trunc")
            )
            #: The pool's observation and info, with the place of each array where that would be.
            self.observation, self.info = pool._to(list(range(len(names))), True, True)
            takes_one_array = list(pool._spec._action_keys)[:-1] == ["env_id", "players.env_id"]
            self._dtype = pool._spec._action_spec[-1][0] if takes_one_array else None

    def step(self, action: Any, envs: np.ndarray) -> State:
        """`envs` are int32, and `action` has a row for each."""
        if self._dtype is None or isinstance(action, dict):
            self._pool.send(action, envs)
        else:
            self._send([envs, envs, action.astype(self._dtype, order="C")])
        state: State = self._receive()
        return state


def filled(places: Any, state: State) -> Any:
    """A `Pool`'s `observation` or `info`, with the arrays of `state`."""
    return {name: filled(each, state) for name, each in places.items()} if isinstance(places, dict) else state[places]
