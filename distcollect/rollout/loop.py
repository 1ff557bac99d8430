"""The stepping loop."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from distcollect.arrays import Arrays
from distcollect.envs.actions import select
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import IS_INIT, blank
from distcollect.envs.tape import Tape
from distcollect.policies import Policy
from distcollect.rollout.actor import STEP_COUNT, Actor
from distcollect.rollout.fragment import NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED, Recording


@dataclass(frozen=True)
class RolloutOptions:
    max_frames_per_traj: int | None
    reset_at_each_iter: bool
    exploration: InteractionType


class Rollout:
    """Collects fragments of `steps` steps from one env, or batch of envs."""

    def __init__(
        self, env: ArrayEnv, policy: Policy | None, steps: int, options: RolloutOptions, device: torch.device
    ) -> None:
        self._env, self._steps, self._options = env, steps, options
        self._actor = Actor(env, policy, device, counts_steps=options.max_frames_per_traj is not None)
        self._tape = Tape(env.fields, env.rows, self._capacity())
        self._all = list(range(env.rows))
        # Each episode's length at the tape's step 0; negative if it began later.
        self._age = np.zeros(env.rows, np.int64)
        self._episodes = _Episodes(env.rows)
        self._finals: list[tuple[int, Arrays]] = []
        self._stop = -1  # the index of the observation that the next fragment starts from
        self._alarm = 0  # the first step after which `_boundary` must run even if no episode ends

    def _capacity(self) -> int:
        return self._steps

    def restart(self) -> None:
        """Begin the next fragment with new episodes."""
        self._stop = -1

    def collect(self, random: bool) -> Recording:
        """The next fragment. It is valid until the next call."""
        tape, actor, age, step = self._tape, self._actor, self._age, self._env.step_into
        self._rewind()
        with torch.no_grad(), set_interaction_type(self._options.exploration):
            drawn = actor.draw(tape, age) if random or actor.always_random else None
            if isinstance(drawn, dict):
                drawn = [select(drawn, t) for t in range(tape.steps)]
            for t in range(tape.steps):
                ended = step(tape, t, actor.act(tape, t, age) if drawn is None else drawn[t], 0)
                if actor.recurrent:
                    actor.check_state(tape, t)
                if (ended or t >= self._alarm) and self._boundary(t, ended):
                    break
        self._stop = t + 1
        recording = self._finish(*self._gather())
        age += t + 1
        return recording

    def _rewind(self) -> None:
        self._tape.rewind(max(self._stop, 0))
        if self._stop < 0:
            self._env.reset_into(self._tape, 0, self._all, 0)
            self._begin(self._all, 0)
            self._episodes = _Episodes(self._env.rows)
        self._finals = []
        self._set_alarm()

    def _begin(self, rows: list[int], t: int) -> None:
        self._age[rows[0] if len(rows) == 1 else rows] = -t
        self._actor.restart(self._tape, t, rows)

    def _set_alarm(self) -> None:
        limit = self._options.max_frames_per_traj
        self._alarm = sys.maxsize if limit is None else limit - 1 - int(self._age.max())

    def _boundary(self, t: int, ended: Sequence[int]) -> bool:
        """End the episodes that are over after step `t`. Returns whether the fragment is full early."""
        tape, rows, limit = self._tape, list(ended), self._options.max_frames_per_traj
        if limit is not None and t >= self._alarm:
            cut = self._age + t + 1 >= limit
            cut[rows] = False
            tape.truncated[cut, t] = True
            rows = sorted(rows + np.flatnonzero(cut).tolist())
        if rows:
            index = slice(rows[0], rows[0] + 1) if len(rows) == 1 else np.array(rows)  # a slice is much quicker
            self._finals.append((len(rows), {key: column[index, t + 1].copy() for key, column in tape.obs.items()}))
            self._env.reset_into(tape, t + 1, rows, 0)
            self._begin(rows, t + 1)
        if limit is not None:
            self._set_alarm()
        return False

    def _gather(self) -> tuple[Arrays, Arrays, Arrays]:
        """The fragment's observations, tails and other columns, as `Recording` defines them."""
        tape = self._tape
        tails = {}
        for key, column in tape.obs.items():
            finals = [
                some[key] if key in some else blank((n, *column.shape[2:]), column.dtype) for n, some in self._finals
            ]
            tails[key] = np.concatenate([column[:, -1], *finals])
        return {key: column[:, :-1] for key, column in tape.obs.items()}, tails, self._columns()

    def _columns(self) -> Arrays:
        tape = self._tape
        ending = {NEXT_REWARD: tape.reward, NEXT_TERMINATED: tape.terminated, NEXT_TRUNCATED: tape.truncated}
        return self._actor.columns | {key: column[..., None] for key, column in ending.items()}

    def _finish(self, observations: Arrays, tails: Arrays, columns: Arrays) -> Recording:
        done = (columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])[..., 0]
        if self._options.reset_at_each_iter:
            cut = ~done[:, -1]
            columns[NEXT_TRUNCATED][cut, -1] = True
            tails = _all_ended(tails, done)
            done[:, -1] = True
            self.restart()
        count, returns, lengths = self._episodes.advance(columns[NEXT_REWARD][..., 0], done)
        if self._options.max_frames_per_traj is not None:
            columns[STEP_COUNT], columns[("next", *STEP_COUNT)] = count[..., None], count[..., None] + 1
        if self._actor.wants_is_init:
            columns[IS_INIT] = count[..., None] == 0
        # The policy's recurrent state, and our step count, displace an env's entry of the same name.
        observations = {key: value for key, value in observations.items() if ("next", *key) not in columns}
        return Recording(observations, tails, columns, count[:, 0] == 0, returns, lengths)


def _all_ended(tails: Arrays, done: np.ndarray) -> Arrays:
    """`tails` once every row ends on its last step."""
    rows, before = len(done), len(done) + int(done[:, :-1].sum())
    last = np.arange(rows)
    last[done[:, -1]] = before + np.arange(done[:, -1].sum())
    order = np.concatenate([np.arange(before), last])
    return {key: tail[order] for key, tail in tails.items()}


class _Episodes:
    """Follows each row's trajectory from one fragment to the next."""

    _REPORTED = 100

    def __init__(self, rows: int) -> None:
        self._length = np.zeros((rows, 1), np.int64)
        self._return = np.zeros((rows, 1))

    def advance(self, reward: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, list[float], list[int]]:
        """Each step's place in its trajectory, and the returns and lengths of the last that ended."""
        time = np.arange(done.shape[1] + 1)
        start = np.maximum.accumulate(np.hstack([-self._length, np.where(done, time[1:], np.iinfo(np.int64).min)]), 1)
        total = np.hstack([-self._return, np.cumsum(reward, 1, np.float64)])
        count = time - start
        steps, rows = (index[-self._REPORTED :] for index in np.nonzero(done.T))
        returns = total[rows, steps + 1] - total[rows, start[rows, steps].clip(0)]
        self._length = count[:, -1:]
        self._return = total[:, -1:] - np.take_along_axis(total, start[:, -1:].clip(0), 1)
        return count[:, :-1], returns.tolist(), (count[rows, steps] + 1).tolist()
