"""The stepping loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from distcollect.data.arrays import Key
from distcollect.data.keys import IS_INIT, STEP_COUNT, under_next
from distcollect.data.recording import Recording, episode_ends
from distcollect.data.schema import Field, Role, Schema
from distcollect.loop.actions import refuse_nan_actions
from distcollect.loop.ending import Ending
from distcollect.loop.errors import raised_by_env

_STEP_COUNT = Field(shape=(1,), dtype=np.dtype(np.int64), role=Role.INFO)
_IS_INIT = Field(shape=(1,), dtype=np.dtype(bool), role=Role.FLAG)
_NEVER = np.iinfo(np.int64).min


class Stepper:
    """Collects recordings from one env, or batch of envs. Its `ending` decides what happens when an episode ends."""

    def __init__(self, ending: Ending) -> None:
        self.ending, self.recorder = ending, ending.episodes.recorder
        self._schema = Schema()
        #: The tape's and the recorder's schemas, as they were when `_schema` was made from them.
        self._schema_sources = (Schema(), Schema())

    def collect(self, *, random: bool) -> Recording:
        """The next recording. It is valid until the next call."""
        self._fill_tape(random=random, is_first_tape=True)
        while (steps := self.ending.take()) is None:
            self._fill_tape(random=random, is_first_tape=False)
        recording = self._finish(steps)
        refuse_nan_actions(self.recorder.schema, recording.observations | recording.columns)
        return recording

    def warm_up(self) -> None:
        """Call the policy without using its actions. Its first calls lack some inputs, and no group may get those."""
        episodes = self.ending.episodes
        with self._acting():
            for _ in range(0 if self.recorder.always_random else 2):
                self.recorder.learn_keys(episodes.tape, episodes.start)
        episodes.begin(episodes.all_rows, 0)

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        with torch.no_grad(), set_interaction_type(self.ending.options.exploration):
            yield

    def _fill_tape(self, *, random: bool, is_first_tape: bool) -> None:
        """`is_first_tape` is for `node/call_watch.py`, which reads it from the stack."""
        ending, episodes, recorder = self.ending, self.ending.episodes, self.recorder
        ending.rewind()
        step, _, _, takes_lists = ending.bind()
        with self._acting():
            choose = recorder.bind(episodes.tape, episodes.start, random=random, as_lists=takes_lists)
            try:
                for t in range(episodes.tape.steps):
                    ended = step(t, choose(t))
                    if recorder.recurrent:
                        recorder.check_state(episodes.tape, t)
                    if (ended or t >= ending.next_check) and ending.after_step(t, ended):
                        break
            except Exception as error:
                if raised_by_env(error):  # which is no fault of its own if it was given NaN
                    recorder.refuse_nan(episodes.tape, steps=t + 1)
                raise
        episodes.taken = t + 1
        if recorder.previous_rewards:
            recorder.previous_rewards.leave(episodes.tape, t)

    def _finish(self, steps: Recording) -> Recording:
        """Add what follows from the flags."""
        columns = steps.columns
        if self.recorder.counts_steps or self.recorder.wants_is_init or self.recorder.previous_rewards:
            step_count = _step_counts(steps.done()[..., 0], steps.steps_before)[..., None]
        if self.recorder.counts_steps:
            columns[STEP_COUNT], columns[under_next(STEP_COUNT)] = step_count, step_count + 1
        if self.recorder.wants_is_init:
            columns[IS_INIT] = step_count == 0
            columns[under_next(IS_INIT)] = np.zeros(step_count.shape, bool)  # no step leads to a first observation
        if self.recorder.previous_rewards:
            columns |= self.recorder.previous_rewards.columns(columns, starts=step_count[..., 0] == 0)
        for key in self.recorder.schema.stored_once:  # recurrent state, which goes on like an observation
            after = columns[under_next(key)]
            steps.observations[key], steps.last_observations[key] = columns[key], after[:, -1]
            steps.final_observations[key] = after[episode_ends(steps.done())]
        steps.palettes = self.ending.episodes.tape.palettes
        return steps.with_schema(self._current_schema())

    def _current_schema(self) -> Schema:
        """The schema of the recording. It is the same object as last time, unless a field has changed."""
        of_tape, of_recorder = self.ending.episodes.tape.schema, self.recorder.schema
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
        fields = dict(self.recorder.previous_rewards.fields) if self.recorder.previous_rewards else {}
        if self.recorder.counts_steps:
            fields[STEP_COUNT] = fields[under_next(STEP_COUNT)] = _STEP_COUNT
        if self.recorder.wants_is_init:
            fields[IS_INIT] = fields[under_next(IS_INIT)] = _IS_INIT
        return fields


def _step_counts(done: np.ndarray, steps_before: np.ndarray) -> np.ndarray:
    """How many steps of its trajectory came before each step. Like `done`, it is [rows, steps].

    For a row that had taken 2 steps before:

        time         0    1    2    3
        done         no   yes  no   no
        began       -2   -2    2    2     When the trajectory that runs at this time began.
        count        2    3    0    1
    """
    time = np.arange(done.shape[1])
    beginnings = np.hstack([-steps_before[:, None], np.where(done[:, :-1], time[1:], _NEVER)])
    counts: np.ndarray = time - np.maximum.accumulate(beginnings, axis=1)
    return counts
