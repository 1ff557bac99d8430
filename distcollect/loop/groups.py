"""The loop's bookkeeping for a group: each row runs one episode, from its reset to its end."""

from __future__ import annotations

import itertools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key, blank, format_key
from distcollect.data.group import Group
from distcollect.data.recording import Recording
from distcollect.data.widening import form_of, widened
from distcollect.envs.array_env import ArrayEnv
from distcollect.loop.actions import refuse_nan_actions
from distcollect.loop.group_memory import GroupMemory
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder
from distcollect.loop.step_counter import StepCounter
from distcollect.loop.stepper import Rollout, Steps
from distcollect.loop.tape import Tape

#: The length of the tape. Random actions are drawn for a whole tape, so seeded runs depend on it.
_CHUNK = 64
#: More than Atari's limit of 27,000 steps, which is the longest in common use.
_LONG_EPISODE = 30_000


class GroupRollout(Rollout):
    """Fills the tape again and again until the group has ended, and keeps the steps of the rows that still ran.

    The policy always acts for every row. A row that has finished, or is not used, is *idle*. If the env can leave such
    a row out, the row keeps an observation from before its end. Otherwise it plays on, and is not recorded.
    """

    def __init__(self, *, env: ArrayEnv, recorder: Recorder, options: RolloutOptions) -> None:
        super().__init__(env=env, recorder=recorder, steps=_CHUNK, options=options)
        self._running: list[int] = []
        self._idle: list[int] = []
        #: The rows in the order in which their episodes ended.
        self._finished: list[int] = []
        #: The step of the tape before which each row's episode ends. It is negative if that was on an earlier tape.
        self._recorded_until = np.zeros(env.rows, np.int64)
        if env.can_step_some:
            self._step = self._step_running_rows

    def begin(self, group: Group) -> None:
        """Reset the envs. Nothing that an earlier group did may show after this."""
        env, size = self._env, group.size
        starts, inputs = group.tasks()
        if self._tape.schema.stored_once != env.schema.stored_once:  # it has gained columns, which this group may not
            self._tape = Tape(env.schema, rows=env.rows, steps=_CHUNK)
        self._running, self._idle, self._finished = self._all_rows[:size], self._all_rows[size:], []
        self._recorded_until[:size], self._recorded_until[size:] = sys.maxsize, 0
        self._finals, self._final_infos, self._taken = [], [], 0
        env.start_episodes(self._tape, starts, 0)
        if self._idle and env.can_step_some:
            for column in self._tape.obs.values():
                column[size:, 0] = column[:1, 0]
        task_of_row = np.minimum(self._all_rows, size - 1)
        self.recorder.task_inputs = {key: values[task_of_row] for key, values in inputs.items()}
        for key, taken in itertools.product(inputs, (*self._tape.obs, *env.decode.specs)):
            if (shared := key[: len(taken)]) == taken[: len(key)]:  # they are equal, or one would lie inside the other
                raise ValueError(
                    f"the tasks have an entry {format_key(shared)}, and so has the env: rename the tasks' entry"
                )
        self._begin_trajectories(self._all_rows, 0)

    def warm_up(self) -> None:
        """Call the policy without using its actions. Its first calls lack some inputs, and no group may get those."""
        with self._acting():
            for _ in range(0 if self.recorder.always_random else 2):
                self.recorder.learn_keys(self._tape, self._episode_start)
        self._begin_trajectories(self._all_rows, 0)

    def collect(self, *, random: bool) -> Recording:
        """The group that has begun, as one row: its episodes end to end, in the order of their tasks."""
        observations, columns, rows = [], [], []
        memory = GroupMemory(max_frames_per_traj=self._options.max_frames_per_traj)
        while self._running:
            self._fill_tape(random=random)
            taken = self._taken
            is_recorded = np.arange(taken) < self._recorded_until[:, None]
            observations.append({key: column[:, :taken][is_recorded] for key, column in self._tape.obs.items()})
            columns.append({key: column[:, :taken][is_recorded] for key, column in self._columns().items()})
            refuse_nan_actions(self.recorder.schema, observations[-1] | columns[-1])  # with those it may never end
            rows.append(is_recorded.nonzero()[0])
            self._recorded_until -= taken
            self._episode_start -= taken
            if self._running:
                memory.add(observations[-1], columns[-1], steps=len(rows) * _CHUNK)
            if len(rows) == _LONG_EPISODE // _CHUNK + 1 and self._options.max_frames_per_traj is None:
                warnings.warn(
                    f"an episode has run for {_LONG_EPISODE:,} steps, and its batch waits for its end. "
                    "If it may never end, set max_frames_per_traj",
                    stacklevel=1,
                )
        order, by_row = np.argsort(np.concatenate(rows), kind="stable"), np.argsort(self._finished)
        finals = {key: self._final_observations(key, column)[by_row] for key, column in self._tape.obs.items()}
        steps = Steps(
            observations={
                key: _join(observations, rows, key, like)[order][None] for key, like in observations[-1].items()
            },
            last_observations={key: values[-1:] for key, values in finals.items()},
            final_observations=finals,
            columns={key: _join(columns, rows, key, like)[order][None] for key, like in columns[-1].items()},
            last_infos=[{}],
            final_infos=[self._final_infos[place] for place in by_row],
            cuts=[],
        )
        self._step_counter = StepCounter(1)
        return self._finish(steps)

    def _rewind(self) -> None:
        self._tape.rewind(self._taken)
        self._hold_observation(self._idle, 0)
        self.recorder.rows.idle = self._idle
        self._next_limit_step = self._find_next_limit_step()

    def _hold_observation(self, rows: list[int], t: int) -> None:
        """Show the policy observation `t` of these rows from now on, if the env does not step them."""
        if rows and self._env.can_step_some:
            for column in self._tape.obs.values():
                column[rows, t + 1 :] = column[rows, t : t + 1]

    def _step_running_rows(self, tape: Tape, t: int, actions: Any, row_offset: int) -> Sequence[int]:
        if not self._idle:
            return self._env.step_into(tape, t, actions, row_offset)
        return self._env.step_some_into(tape, t, actions, self._running)

    def _find_next_limit_step(self) -> int:
        return 0 if self._idle else super()._find_next_limit_step()

    def _after_step(self, t: int, ended: Sequence[int]) -> bool:
        over = self._cut_long_episodes(t, ended)
        if finished := [row for row in over if self._recorded_until[row] > t]:
            self._keep_ends(finished, t + 1)
            self._recorded_until[finished] = t + 1
            self._finished += finished
            self._running = np.flatnonzero(self._recorded_until > t + 1).tolist()
            self._idle = self.recorder.rows.idle = self._idle + finished
            if not self._running:
                return True
            self._hold_observation(finished, t)
        if ended and not (self._env.can_step_some or self._env.dummy_steps):
            self._env.reset_into(self._tape, t + 1, list(ended), 0)
        if self._idle:  # so that their step counts and recurrent state stay within what the policy knows
            self._begin_trajectories(self._idle, t + 1)
        self._next_limit_step = self._find_next_limit_step()
        return False


def _join(chunks: list[Arrays], rows: list[np.ndarray], key: Key, like: np.ndarray) -> np.ndarray:
    """The values of `key` in all chunks. An entry outside the specs may have appeared, or been widened, on the way."""
    if len(chunks) == 1:
        return like
    shape, dtype = form = form_of(like, leading=1)
    parts = [
        widened(chunk[key], form, leading=1) if key in chunk else blank((len(its_rows), *shape), dtype)
        for chunk, its_rows in zip(chunks, rows, strict=True)
    ]
    return np.concatenate(parts)
