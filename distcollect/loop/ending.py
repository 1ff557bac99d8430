"""What happens when an episode ends: the interface, and the usual answer, which is a reset."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from distcollect.data.arrays import Key
from distcollect.data.infos import each_info
from distcollect.data.keys import NEXT_TRUNCATED
from distcollect.data.recording import Recording
from distcollect.data.schema import Schema
from distcollect.loop.env import Bound, SteppedEnv
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder
from distcollect.loop.running_episodes import RunningEpisodes


class Ending:
    """Tells the `Stepper` what follows an episode's end, when a recording is complete, and which steps it holds."""

    def __init__(
        self,
        env: SteppedEnv,
        recorder: Recorder,
        *,
        steps: int,
        options: RolloutOptions,
        as_indices: Collection[Key] = (),
    ) -> None:
        self.options = options
        self.episodes = RunningEpisodes(env, recorder, steps=steps, limits=options.limits, as_indices=as_indices)
        #: The first step after which `after_step` must run even if no episode ends.
        self.next_check = 0
        #: Whether the next recording of frames begins with new episodes.
        self.needs_reset = True

    def rewind(self) -> None:
        """Make the tape ready for its step 0."""
        raise NotImplementedError

    def bind(self) -> Bound:
        """The env, bound to the tape that has just been rewound."""
        self._bound = self.episodes.env.bind(self.episodes.tape, 0)
        return self._bound

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        """Deal with the rows that `ended` on step `t`. Returns whether to leave the rest of the tape empty."""
        raise NotImplementedError

    def take(self) -> Recording | None:
        """The recording, less what the stepper adds to it, or None if it needs another tape."""
        raise NotImplementedError


class ResetAtEnd(Ending):
    """Resets each env as its episode ends. A recording is one tape of `steps` steps."""

    def rewind(self) -> None:
        episodes = self.episodes
        episodes.rewind(reset=self.needs_reset)
        episodes.forget_ends()
        self.needs_reset, self.next_check = self.options.reset_at_each_iter, episodes.next_check
        self._steps_before = -episodes.start

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        episodes = self.episodes
        if rows := episodes.cut_at_limits(t, ended) if t >= episodes.next_check else ended:
            episodes.finals.keep(rows, t + 1)
            episodes.final_infos.append(self._bound.reset(t + 1, rows))
            episodes.begin(rows, t + 1)
            self.next_check = episodes.next_check
        return False

    def take(self) -> Recording:
        episodes = self.episodes
        obs, taken = episodes.tape.obs, episodes.taken
        steps = Recording(
            observations={key: column[:, :taken] for key, column in obs.items()},
            last_observations={key: column[:, taken] for key, column in obs.items()},
            final_observations=episodes.finals.arrays(),
            columns={key: column[:, :taken] for key, column in episodes.columns().items()},
            steps_before=self._steps_before,
            last_infos=episodes.env.last_infos(episodes.all_rows, 0),
            final_infos=episodes.final_infos,
        )
        if self.options.reset_at_each_iter:
            truncate_last_step(episodes.tape.schema, steps)
        return steps


def truncate_last_step(schema: Schema, steps: Recording) -> None:
    """End every row on its last step. A row that was still running gets its last observation as a final one."""
    done = steps.done()[..., 0]
    ended = done[:, -1]
    earlier_ends = int(done[:, :-1].sum())
    last = {key: values.copy() for key, values in steps.last_observations.items()}
    schema.cut_groups(last, ~ended)
    schema.cut_groups(steps.columns, (~ended, -1))
    for key, finals in steps.final_observations.items():
        on_last_step = last[key]
        on_last_step[ended] = finals[earlier_ends:]
        steps.final_observations[key] = np.concatenate([finals[:earlier_ends], on_last_step])
    infos = each_info(steps.final_infos)
    earlier = list(itertools.islice(infos, earlier_ends))
    steps.final_infos = [earlier, [next(infos) if ended[row] else info for row, info in enumerate(steps.last_infos)]]
    steps.cuts += ((np.flatnonzero(~ended) + 1) * done.shape[1] - 1).tolist()
    steps.columns[NEXT_TRUNCATED][~ended, -1] = True
