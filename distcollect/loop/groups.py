"""The ending for a group: each row runs one episode, from its reset to its end."""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Collection, Sequence

import numpy as np

from distcollect.data.arrays import Arrays, Key, format_key
from distcollect.data.group import Group
from distcollect.data.infos import each_info
from distcollect.data.recording import Recording
from distcollect.data.widening import end_to_end, form_of
from distcollect.loop.actions import refuse_nan_actions
from distcollect.loop.ending import Ending
from distcollect.loop.env import Bound, SteppedEnv
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder
from distcollect.loop.tape import Tape
from distcollect.process.hardware import job_bytes, sharers
from distcollect.util.memory import Recycler

#: Below this many bytes the job's limits are not looked up, which would take as long as a short group does.
_SURELY_FITS = 16 << 20
#: The length of the tape. Random actions are drawn for a whole tape, so seeded runs depend on it.
_CHUNK = 64
#: More than Atari's limit of 27,000 steps, which is the longest in common use.
_LONG_EPISODE = 30_000


class IdleAtEnd(Ending):
    """Has the tape filled again and again until the group has ended, and keeps the steps of the rows that ran.

    The policy always acts for every row. A row that has finished, or is not used, is *idle*. If the env can leave such
    a row out, the row keeps an observation from before its end. Otherwise it plays on, and is not recorded.
    The recording is one row: the episodes end to end, in the order of their tasks.
    """

    def __init__(
        self, env: SteppedEnv, recorder: Recorder, *, options: RolloutOptions, as_indices: Collection[Key] = ()
    ) -> None:
        super().__init__(env, recorder, steps=_CHUNK, options=options, as_indices=as_indices)
        self._env, self._recorder, self._longest = env, recorder, options.limits.max_frames_per_traj
        #: For a single env's steps, whose tapes all have one size.
        self._chunks = Recycler(keep=16)
        #: The step of the tape before which each row's episode ends. It is negative if that was on an earlier tape.
        self._recorded_until = np.zeros(env.rows, np.int64)

    def begin(self, group: Group) -> None:
        """Reset the envs. Nothing that an earlier group did may show after this."""
        episodes, env, size = self.episodes, self._env, group.size
        starts, inputs = group.tasks()
        if episodes.tape.schema.stored_once != env.schema.stored_once:  # it has columns which this group may not
            episodes.tape = Tape(env.schema, rows=env.rows, steps=_CHUNK, as_indices=episodes.tape.palettes)
        self._running, self._idle = episodes.all_rows[:size], episodes.all_rows[size:]
        #: The rows in the order in which their episodes ended.
        self._finished: list[int] = []
        self._recorded_until[:size], self._recorded_until[size:] = sys.maxsize, 0
        #: For each tape: the row of each recorded step, and those steps' observations and columns.
        self._kept: list[tuple[np.ndarray, Arrays, Arrays]] = []
        self._memory = GroupMemory(max_frames_per_traj=self._longest)
        episodes.taken = 0
        episodes.forget_ends()
        env.start_episodes(episodes.tape, starts, 0)
        if self._idle and env.can_step_some:
            for column in episodes.tape.obs.values():
                column[size:, 0] = column[:1, 0]
        task_of_row = np.minimum(episodes.all_rows, size - 1)
        self._recorder.task_inputs = {key: values[task_of_row] for key, values in inputs.items()}
        for key, taken in itertools.product(inputs, (*episodes.tape.obs, *env.decode.specs)):
            if (shared := key[: len(taken)]) == taken[: len(key)]:  # they are equal, or one would lie inside the other
                raise ValueError(
                    f"the tasks have an entry {format_key(shared)}, and so has the env: rename the tasks' entry"
                )
        episodes.begin(episodes.all_rows, 0)

    def rewind(self) -> None:
        self.episodes.rewind()
        self._hold_observation(self._idle, 0)
        self._recorder.rows.idle = self._idle
        self.next_check = 0 if self._idle else self.episodes.next_check

    def _hold_observation(self, rows: list[int], t: int) -> None:
        """Show the policy observation `t` of these rows from now on, if the env does not step them."""
        if rows and self._env.can_step_some:
            for column in self.episodes.tape.obs.values():
                column[rows, t + 1 :] = column[rows, t : t + 1]

    def bind(self) -> Bound:
        bound = super().bind()
        if (step_some := bound.step_some) is None:
            return bound
        return bound._replace(step=lambda t, actions: step_some(t, actions, self._running))

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        episodes = self.episodes
        over = episodes.cut_at_limits(t, ended)
        if over and (finished := sorted(set(over).intersection(self._running))):
            episodes.keep_ends(finished, t + 1)
            self._recorded_until[finished] = t + 1
            self._finished += finished
            self._running = (self._recorded_until > t + 1).nonzero()[0].tolist()
            self._idle = self._recorder.rows.idle = self._idle + finished
            if not self._running:
                return True
            self._hold_observation(finished, t)
        if ended and not (self._env.can_step_some or self._env.dummy_steps):
            self._env.reset_into(episodes.tape, t + 1, list(ended), 0)
        if self._idle:  # so that their step counts and recurrent state stay within what the policy knows
            episodes.begin(self._idle, t + 1)
        self.next_check = 0 if self._idle else episodes.next_check
        return False

    def take(self) -> Recording | None:
        episodes, taken = self.episodes, self.episodes.taken
        recorded = (np.arange(taken) < self._recorded_until[:, None]).nonzero()
        observations = {key: self._copy(column, recorded) for key, column in episodes.tape.obs.items()}
        columns = {key: self._copy(column, recorded) for key, column in episodes.columns().items()}
        self._kept.append((recorded[0], observations, columns))
        self._recorded_until -= taken
        if not self._running:
            return self._joined()
        refuse_nan_actions(self._recorder.schema, observations | columns)  # with those it may never end
        self._memory.add(observations, columns, steps=len(self._kept) * _CHUNK)
        if len(self._kept) == _LONG_EPISODE // _CHUNK + 1 and self._longest is None:
            warnings.warn(
                f"an episode has run for {_LONG_EPISODE:,} steps, and its batch waits for its end. "
                "If it may never end, set max_frames_per_traj",
                stacklevel=1,
            )
        return None

    def _copy(self, column: np.ndarray, recorded: tuple[np.ndarray, ...]) -> np.ndarray:
        if len(column) > 1:
            return column[recorded]
        steps = column[0, : len(recorded[0])]
        copy = self._chunks.array(steps.shape, steps.dtype)
        copy[...] = steps
        return copy

    def _joined(self) -> Recording:
        (rows, observations, columns), self._kept = zip(*self._kept, strict=True), []
        is_in_order, by_row = len(rows) == 1 or len(self._finished) == 1, np.argsort(self._finished)
        order = slice(None) if is_in_order else np.argsort(np.concatenate(rows), kind="stable")

        def as_one_row(tapes: Sequence[Arrays]) -> Arrays:
            parts = list(zip(map(len, rows), tapes, strict=True))
            return {
                key: end_to_end(parts, key, form=form_of(last, leading=1))[order][None]
                for key, last in tapes[-1].items()
            }

        finals = {key: values[by_row] for key, values in self.episodes.finals.arrays().items()}
        infos = list(each_info(self.episodes.final_infos))
        return Recording(
            observations=as_one_row(observations),
            last_observations={key: values[-1:] for key, values in finals.items()},
            final_observations=finals,
            columns=as_one_row(columns),
            steps_before=np.zeros(1, np.int64),
            last_infos=[{}],
            final_infos=[[infos[place] for place in by_row]],
        )


class GroupMemory:
    """Counts the steps that a group keeps against half of the job's memory, as joining them takes a further copy.

    Episodes with no limit may all go on at once, so the job's workers divide that half. With `max_frames_per_traj` the
    user has said how long they may get, and only a group that could never be finished is refused.
    """

    def __init__(self, *, max_frames_per_traj: int | None) -> None:
        self._max_frames_per_traj = max_frames_per_traj
        self._bytes = 0

    def add(self, *parts: Arrays, steps: int) -> None:
        """Count newly kept arrays. `steps` is the length of the episodes that are still running."""
        for values in (values for part in parts for values in part.values()):
            self._bytes += values.nbytes + (sum(map(sys.getsizeof, values.flat)) if values.dtype.hasobject else 0)
        if self._bytes > _SURELY_FITS and self._bytes > self._job_bytes / 2 / self._sharers:
            divided = f", divided among its {self._sharers} workers" if self._sharers > 1 else ""
            remedy = "set" if self._max_frames_per_traj is None else "lower"
            raise MemoryError(
                f"an episode has not ended after {steps:,} steps, and its group takes {self._bytes / 2**20:,.0f} MiB. "
                f"That is more than half of the job's {self._job_bytes / 2**20:,.0f} MiB{divided}: "
                f"{remedy} max_frames_per_traj, or ask for more memory"
            )

    @functools.cached_property
    def _job_bytes(self) -> int:
        return job_bytes()

    @functools.cached_property
    def _sharers(self) -> int:
        return sharers() if self._max_frames_per_traj is None else 1
