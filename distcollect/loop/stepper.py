"""The stepping loop."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from distcollect.data.arrays import Arrays, Key, blank
from distcollect.data.cuts import cut_groups
from distcollect.data.keys import IS_INIT, NEXT_TERMINATED, NEXT_TRUNCATED, STEP_COUNT, under_next
from distcollect.data.recording import Recording, episode_ends
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.widening import form_of, widened
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.infos import Info
from distcollect.loop.actions import refuse_nan_actions, select
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder
from distcollect.loop.step_counter import StepCounter
from distcollect.loop.tape import Tape

_STEP_COUNT = Field(shape=(1,), dtype=np.dtype(np.int64), role=Role.INFO)
_IS_INIT = Field(shape=(1,), dtype=np.dtype(bool), role=Role.FLAG)


@dataclass(kw_only=True)
class Steps:
    """The arrays of a `Recording`, as they are taken from the tape."""

    observations: Arrays
    last_observations: Arrays
    final_observations: Arrays
    columns: Arrays
    last_infos: list[Info]
    final_infos: list[Info]
    cuts: list[int]


class Rollout:
    """Collects recordings of `steps` steps from one env, or batch of envs, and resets the envs that end.

    The images named in `as_indices`, which must be among the env's `palette_keys`, are recorded as palette indices.
    """

    def __init__(
        self,
        *,
        env: ArrayEnv,
        recorder: Recorder,
        steps: int,
        options: RolloutOptions,
        as_indices: Collection[Key] = (),
    ) -> None:
        self._env, self.recorder, self._steps, self._options = env, recorder, steps, options
        self._tape = Tape(env.schema, rows=env.rows, steps=self._capacity(), as_indices=as_indices)
        #: The time spent on choosing actions, since somebody last cleared this.
        self.policy_seconds = 0.0
        self._all_rows = list(range(env.rows))
        #: The step of the tape on which each row's episode began. It is negative if that was in an earlier recording.
        self._episode_start = np.zeros(env.rows, np.int64)
        self._step_counter = StepCounter(env.rows)
        self._step = env.step_into
        #: For each step on which episodes ended: how many did, and their final observations.
        self._finals: list[tuple[int, Arrays]] = []
        self._final_infos: list[Info] = []
        #: How many steps the tape holds. The next recording starts from the observation after them.
        self._taken = 0
        self._needs_reset = True
        #: The first step after which `_after_step` must run even if no episode ends.
        self._next_limit_step = 0
        self._schema = Schema()
        #: The tape's and the recorder's schemas, as they were when `_schema` was made from them.
        self._schema_sources = (Schema(), Schema())

    def _capacity(self) -> int:
        return self._steps

    def reset_all(self) -> None:
        """Begin the next recording with new episodes."""
        self._needs_reset = True

    def collect(self, *, random: bool) -> Recording:
        """The next recording. It is valid until the next call."""
        self._fill_tape(random=random)
        recording = self._finish(self._gather())
        refuse_nan_actions(self.recorder.schema, recording.observations | recording.columns)
        self._episode_start -= self._taken
        return recording

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        with torch.no_grad(), set_interaction_type(self._options.exploration):
            yield

    def _fill_tape(self, *, random: bool) -> None:
        tape, recorder, episode_start, step = self._tape, self.recorder, self._episode_start, self._step
        self._rewind()
        with self._acting():
            began = perf_counter()
            drawn = recorder.draw(tape, episode_start) if random or recorder.always_random else None
            if isinstance(drawn, dict):
                drawn = [select(drawn, t) for t in range(tape.steps)]
            policy_seconds = perf_counter() - began
            for t in range(tape.steps):
                if drawn is None:
                    began = perf_counter()
                    actions = recorder.act(tape, t, episode_start)
                    policy_seconds += perf_counter() - began
                else:
                    actions = drawn[t]
                ended = step(tape, t, actions, 0)
                if recorder.recurrent:
                    recorder.check_state(tape, t)
                if (ended or t >= self._next_limit_step) and self._after_step(t, ended):
                    break
        self._taken = t + 1
        self.policy_seconds += policy_seconds

    def _rewind(self) -> None:
        self._tape.rewind(0 if self._needs_reset else self._taken)
        if self._needs_reset:
            self._env.reset_into(self._tape, 0, self._all_rows, 0)
            self._begin_trajectories(self._all_rows, 0)
            self._step_counter = StepCounter(self._env.rows)
            self._needs_reset = False
        self._finals, self._final_infos = [], []
        self._next_limit_step = self._find_next_limit_step()

    def _begin_trajectories(self, rows: list[int], t: int) -> None:
        self._episode_start[rows[0] if len(rows) == 1 else rows] = t
        self.recorder.clear_state(self._tape, t, rows)

    def _find_next_limit_step(self) -> int:
        """The step on which the oldest episode reaches `max_frames_per_traj`."""
        limit = self._options.max_frames_per_traj
        return sys.maxsize if limit is None else int(self._episode_start.min()) + limit - 1

    def _after_step(self, t: int, ended: Sequence[int]) -> bool:
        """Reset the envs whose episodes are over after step `t`. Returns whether the recording is full early."""
        if rows := self._cut_long_episodes(t, ended):
            self._keep_ends(rows, t + 1)
            self._env.reset_into(self._tape, t + 1, rows, 0)
            self._begin_trajectories(rows, t + 1)
        if self._options.max_frames_per_traj is not None:
            self._next_limit_step = self._find_next_limit_step()
        return False

    def _cut_long_episodes(self, t: int, ended: Sequence[int]) -> list[int]:
        """Truncate the episodes that reach `max_frames_per_traj` on step `t`. Returns their rows, with `ended`."""
        tape, rows, limit = self._tape, list(ended), self._options.max_frames_per_traj
        if limit is not None and t >= self._next_limit_step:
            cut = t + 1 - self._episode_start >= limit
            cut[rows] = False
            tape.cut(cut, t)
            rows = sorted(rows + np.flatnonzero(cut).tolist())
        return rows

    def _keep_ends(self, rows: list[int], t: int) -> None:
        """Copy observation `t` of `rows` and their infos, which a reset is about to overwrite."""
        self._final_infos += self._env.last_infos(rows, 0)
        index = slice(rows[0], rows[0] + 1) if len(rows) == 1 else np.array(rows)  # a slice is much quicker
        self._finals.append((len(rows), {key: column[index, t].copy() for key, column in self._tape.obs.items()}))

    def _gather(self) -> Steps:
        obs, taken = self._tape.obs, self._taken
        return Steps(
            observations={key: column[:, :taken] for key, column in obs.items()},
            last_observations={key: column[:, taken] for key, column in obs.items()},
            final_observations={key: self._final_observations(key, column) for key, column in obs.items()},
            columns={key: column[:, :taken] for key, column in self._columns().items()},
            last_infos=self._env.last_infos(self._all_rows, 0),
            final_infos=self._final_infos,
            cuts=[],
        )

    def _final_observations(self, key: Key, column: np.ndarray) -> np.ndarray:
        if not self._finals:
            return column[:0, 0]
        if key in self._env.schema.fields:
            return np.concatenate([values[key] for _, values in self._finals], dtype=column.dtype)
        # An entry outside the specs may have appeared, or been widened, only after some episodes had ended.
        form = form_of(column, leading=2)
        kept = [
            widened(values[key], form, leading=1) if key in values else blank((count, *form[0]), form[1])
            for count, values in self._finals
        ]
        return np.concatenate(kept, dtype=column.dtype)

    def _columns(self) -> Arrays:
        return self.recorder.columns | self._tape.outcomes

    def _finish(self, steps: Steps) -> Recording:
        """Add what follows from the flags."""
        columns = steps.columns
        done = (columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])[..., 0]
        if self._options.reset_at_each_iter:
            _truncate_last_step(self._tape.schema, steps, done)
            self.reset_all()
        step_count = self._step_counter.advance(done)[..., None]
        if self._options.max_frames_per_traj is not None:
            columns[STEP_COUNT], columns[under_next(STEP_COUNT)] = step_count, step_count + 1
        if self.recorder.wants_is_init:
            columns[IS_INIT] = step_count == 0
            columns[under_next(IS_INIT)] = np.zeros(step_count.shape, bool)  # no step leads to a first observation
        for (
            key
        ) in self.recorder.schema.stored_once:  # recurrent state, which goes from step to step like an observation
            after = columns[under_next(key)]
            steps.observations[key], steps.last_observations[key] = columns[key], after[:, -1]
            steps.final_observations[key] = after[episode_ends(done[..., None])]
        schema = self._current_schema()
        return Recording(
            schema=schema,
            observations={key: steps.observations[key] for key in schema.stored_once},
            last_observations={key: steps.last_observations[key] for key in schema.stored_once},
            final_observations={key: steps.final_observations[key] for key in schema.stored_once},
            columns={key: columns[key] for key in schema.per_step},
            starts_trajectory=step_count[:, 0, 0] == 0,
            cuts=steps.cuts,
            last_infos=steps.last_infos,
            final_infos=steps.final_infos,
            palettes=self._tape.palettes,
        )

    def _current_schema(self) -> Schema:
        """The schema of the recording. It is the same object as last time, unless a field has changed."""
        of_tape, of_recorder = self._tape.schema, self.recorder.schema
        if of_tape is not self._schema_sources[0] or of_recorder is not self._schema_sources[1]:
            self._schema_sources = (of_tape, of_recorder)
            per_step = {**of_recorder.per_step, **of_tape.per_step, **self._own_fields()}
            # The policy's recurrent state displaces an env's entry of the same name, and our step count displaces both.
            stored_once = {**of_tape.stored_once, **of_recorder.stored_once}
            observed = {key: field for key, field in stored_once.items() if under_next(key) not in per_step}
            self._schema = Schema(observed | {key: field for key, field in per_step.items() if key not in observed})
        return self._schema

    def _own_fields(self) -> dict[Key, Field]:
        """The fields of the columns that `_finish` adds."""
        fields = {}
        if self._options.max_frames_per_traj is not None:
            fields[STEP_COUNT] = fields[under_next(STEP_COUNT)] = _STEP_COUNT
        if self.recorder.wants_is_init:
            fields[IS_INIT] = fields[under_next(IS_INIT)] = _IS_INIT
        return fields


def _truncate_last_step(schema: Schema, steps: Steps, done: np.ndarray) -> None:
    """End every row on its last step. A row that was still running gets its last observation as a final one."""
    ended = done[:, -1].copy()
    earlier_ends = int(done[:, :-1].sum())
    last = {key: values.copy() for key, values in steps.last_observations.items()}
    cut_groups(schema, last, ~ended)
    cut_groups(schema, steps.columns, (~ended, -1))
    for key, finals in steps.final_observations.items():
        on_last_step = last[key]
        on_last_step[ended] = finals[earlier_ends:]
        steps.final_observations[key] = np.concatenate([finals[:earlier_ends], on_last_step])
    infos = iter(steps.final_infos[earlier_ends:])
    steps.final_infos[earlier_ends:] = [
        next(infos) if ended[row] else info for row, info in enumerate(steps.last_infos)
    ]
    steps.cuts += ((np.flatnonzero(~ended) + 1) * done.shape[1] - 1).tolist()
    steps.columns[NEXT_TRUNCATED][~ended, -1] = True
    done[:, -1] = True
