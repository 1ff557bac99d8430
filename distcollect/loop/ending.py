"""What happens when an episode ends: the interface, and the usual answer, which is a reset."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.cuts import cut_groups
from distcollect.data.keys import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.played import Played
from distcollect.data.schema import Schema
from distcollect.loop.env import Info, SteppedEnv
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder
from distcollect.loop.running_episodes import RunningEpisodes
from distcollect.loop.tape import Tape


@dataclass(kw_only=True)
class Steps:
    """The steps that an ending keeps. `Recording` explains the fields that it shares."""

    observations: Arrays
    last_observations: Arrays
    final_observations: Arrays
    columns: Arrays
    #: How many steps each row's trajectory had taken before the first of these: [rows].
    steps_before: np.ndarray
    last_infos: list[Info]
    final_infos: list[Info]
    cuts: list[int] = field(default_factory=list)
    played: Played | None = None

    def done(self) -> np.ndarray:
        """[rows, steps]."""
        done: np.ndarray = (self.columns[NEXT_TERMINATED] | self.columns[NEXT_TRUNCATED])[..., 0]
        return done


class Ending:
    """Tells the `Stepper` what follows an episode's end, when a recording is complete, and which steps it holds."""

    def __init__(self, episodes: RunningEpisodes) -> None:
        self.episodes = episodes
        #: Takes one step, as the env's `step_into` does.
        self.step: Callable[[Tape, int, Any, int], Sequence[int]] = episodes.env.step_into
        #: The first step after which `after_step` must run even if no episode ends.
        self.next_check = 0
        #: Whether the next recording of frames begins with new episodes.
        self.needs_reset = True

    def rewind(self) -> None:
        """Make the tape ready for its step 0."""
        raise NotImplementedError

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        """Deal with the rows that `ended` on step `t`. Returns whether to leave the rest of the tape empty."""
        raise NotImplementedError

    def take(self) -> Steps | None:
        """The recording's steps, or None if it needs another tape."""
        raise NotImplementedError


class ResetAtEnd(Ending):
    """Resets each env as its episode ends. A recording is one tape of `steps` steps."""

    def __init__(
        self,
        env: SteppedEnv,
        recorder: Recorder,
        *,
        steps: int,
        options: RolloutOptions,
        as_indices: Collection[Key] = (),
    ) -> None:
        super().__init__(RunningEpisodes(env, recorder, steps=steps, limits=options.limits, as_indices=as_indices))
        self._resets_each_time = options.reset_at_each_iter

    def rewind(self) -> None:
        episodes = self.episodes
        episodes.rewind(reset=self.needs_reset)
        episodes.forget_ends()
        self.needs_reset, self.next_check = self._resets_each_time, episodes.next_check
        self._steps_before = -episodes.start

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        episodes = self.episodes
        if rows := episodes.cut_at_limits(t, ended):
            episodes.keep_ends(rows, t + 1)
            episodes.env.reset_into(episodes.tape, t + 1, rows, 0)
            episodes.begin(rows, t + 1)
            self.next_check = episodes.next_check
        return False

    def take(self) -> Steps:
        episodes = self.episodes
        obs, taken = episodes.tape.obs, episodes.taken
        steps = Steps(
            observations={key: column[:, :taken] for key, column in obs.items()},
            last_observations={key: column[:, taken] for key, column in obs.items()},
            final_observations=episodes.final_observations(),
            columns={key: column[:, :taken] for key, column in episodes.columns().items()},
            steps_before=self._steps_before,
            last_infos=episodes.env.last_infos(episodes.all_rows, 0),
            final_infos=episodes.final_infos,
        )
        if self._resets_each_time:
            truncate_last_step(episodes.tape.schema, steps)
        return steps


def truncate_last_step(schema: Schema, steps: Steps) -> None:
    """End every row on its last step. A row that was still running gets its last observation as a final one."""
    done = steps.done()
    ended = done[:, -1]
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
