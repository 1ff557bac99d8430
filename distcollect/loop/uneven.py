"""The ending for vector envs that spend a dummy step on each reset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distcollect.data.keys import NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.recording import IN_A_GAP, Episodes, Played, Recording, episode_ends
from distcollect.loop.ending import Ending, truncate_last_step
from distcollect.loop.env import SteppedEnv
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder


class DummyStepAtEnd(Ending):
    """Steps until every row has `steps` real steps, and keeps the first of them.

    A row with fewer resets gets there sooner. Its surplus is dropped, so its trajectory is truncated at the gap.
    The episode log gets the env's own episodes all the same, as the recording's `played`.
    """

    def __init__(self, env: SteppedEnv, recorder: Recorder, *, steps: int, options: RolloutOptions) -> None:
        # At worst, there is a dummy step before every real one.
        super().__init__(env, recorder, steps=2 * steps, options=options)
        self._steps, self._rows = steps, recorder.rows

    def rewind(self) -> None:
        episodes, self._began_with_reset = self.episodes, self.needs_reset
        if self.needs_reset:
            self._rows.idle = ()
            #: The `totals` of each row's running episode.
            self._totals: np.ndarray | float = 0.0
        episodes.rewind(reset=self.needs_reset)
        episodes.forget_ends()
        self.needs_reset = self.options.reset_at_each_iter
        self._steps_before = -episodes.start
        self._steps_before[list(self._rows.idle)] = 0
        self._is_real = np.zeros((episodes.tape.rows, episodes.tape.steps), bool)
        self._real_steps = np.zeros(episodes.tape.rows, np.int64)

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        self._is_real[:, t] = True
        if dummy_rows := list(self._rows.idle):
            self._is_real[dummy_rows, t] = False
            self.episodes.begin(dummy_rows, t + 1)
        self._rows.idle = ended
        self._real_steps += self._is_real[:, t]
        if ended:
            self.episodes.final_infos.append(self.episodes.env.last_infos(list(ended), 0))
        return t + 1 >= self._steps and bool(self._real_steps.min() >= self._steps)

    def take(self) -> Recording:
        episodes, steps = self.episodes, self._first_real_steps()
        if self.options.reset_at_each_iter:
            truncate_last_step(episodes.tape.schema, steps)
        steps.played, steps.cuts = self._played(), []
        steps.last_infos = episodes.env.last_infos(episodes.all_rows, 0)
        cut_rows = steps.played.ended.rows[steps.played.is_cut]
        steps.final_infos = [*episodes.final_infos, [steps.last_infos[row] for row in cut_rows]]
        return steps

    def _first_real_steps(self) -> Recording:
        episodes, rows = self.episodes, np.arange(self.episodes.tape.rows)
        # Where each row's first real steps lie on the tape: a stable sort puts them in front, in order.
        kept = np.argsort(~self._is_real, axis=1, kind="stable")[:, : self._steps]
        columns = {key: column[rows[:, None], kept] for key, column in episodes.columns().items()}

        has_surplus = self._real_steps > self._steps
        ended = (columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])[..., 0]
        columns[NEXT_TRUNCATED][has_surplus & ~ended[:, -1], -1] = True
        if has_surplus.any():
            episodes.begin(np.flatnonzero(has_surplus).tolist(), episodes.taken)

        # No reset overwrites a final observation here: it lies on the tape, right after its step.
        end_rows, end_steps = episode_ends(columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])
        obs = episodes.tape.obs.items()
        return Recording(
            observations={key: column[rows[:, None], kept] for key, column in obs},
            last_observations={key: column[rows, kept[:, -1] + 1] for key, column in obs},
            final_observations={key: column[end_rows, kept[end_rows, end_steps] + 1] for key, column in obs},
            columns=columns,
            steps_before=self._steps_before,
            last_infos=[{}] * len(rows),  # `take` gives those of the played episodes instead
            final_infos=[[{}] * len(end_rows)],
        )

    @np.errstate(all="ignore")  # rewards may be infinite
    def _played(self) -> Played:
        """Add up all the real steps on the tape. A *piece* is the part of an episode that lies there."""
        tape, taken = self.episodes.tape, self.episodes.taken
        is_real = self._is_real[:, :taken]
        rewards = tape.outcomes[NEXT_REWARD][:, :taken].reshape(tape.rows, taken, -1)
        # With one more step, which counts for nothing, each row ends in a piece that is still running.
        values = np.zeros((tape.rows, taken + 1, 1 + rewards.shape[2]))
        values[:, :-1, 0], values[:, :-1, 1:] = is_real, np.where(is_real[..., None], rewards, 0)
        starts_piece = np.ones((tape.rows, taken + 1), bool)
        starts_piece[:, 1:] = tape.terminated[:, :taken] | tape.truncated[:, :taken]
        piece_of_step = starts_piece.cumsum().reshape(starts_piece.shape) - 1
        totals = np.add.reduceat(values.reshape(starts_piece.size, -1), np.flatnonzero(starts_piece))
        stops = values[..., 0].cumsum(axis=1)  # how many real steps a row had taken
        starts = (stops - values[..., 0])[starts_piece]
        totals[piece_of_step[:, 0]] += self._totals
        self._totals = totals[piece_of_step[:, -1]]

        def episodes(rows: np.ndarray, times: np.ndarray | int) -> Episodes:
            pieces, last_kept = piece_of_step[rows, times], np.minimum(stops[rows, times], self._steps) - 1
            return Episodes(
                rows, np.where(starts[pieces] < self._steps, last_kept, IN_A_GAP).astype(int), totals[pieces]
            )

        is_over = np.zeros_like(starts_piece)
        is_over[:, :-1] = starts_piece[:, 1:]
        running = episodes(np.arange(tape.rows), taken)
        if self.options.reset_at_each_iter:
            is_over[:, -1] = running.totals[:, 0] > 0
            running.totals[:] = 0
        rows, times = episode_ends(is_over[..., None])
        return Played(
            ended=episodes(rows, times),
            terminated=tape.terminated[rows, np.minimum(times, taken - 1)],
            is_cut=times == taken,
            running=running,
            began_with_reset=self._began_with_reset,
        )
