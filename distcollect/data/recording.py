"""A recording: some steps of one worker's envs, with each observation stored once.

A step's next observation is nearly always the observation that the following step starts from, so it is not stored
again. There are two exceptions. Here is one row of three steps, whose episode ends on step 1:

    step                 0     1     2
    observation          a     b     x       `observations` holds a, b and x.
    next observation     b     c     y       `final_observations` holds c, since a reset replaced it by x.
    done                 no    yes   no      `last_observations` holds y, since no step follows it here.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from distcollect.data.arrays import Arrays, Key, own_copy
from distcollect.data.infos import Info, Infos
from distcollect.data.keys import NEXT_DONE, NEXT_TERMINATED, NEXT_TRUNCATED, under_next
from distcollect.data.schema import Schema

#: Stands for the step, and in the episode log for the `traj_id`, of an episode that lies wholly in a gap.
IN_A_GAP = -1


@dataclass(kw_only=True)
class Recording:
    """What the loop collected, before it is packed. "Observations" here are all of `schema.stored_once`."""

    #: The stepper sets it last.
    schema: Schema = field(default_factory=Schema)
    #: What each step started from: [rows, steps, ...].
    observations: Arrays
    #: What each row ended on: [rows, ...].
    last_observations: Arrays
    #: What each episode ended on, in order of step and then of row: [episode ends, ...].
    final_observations: Arrays
    #: The fields of `schema.per_step`: [rows, steps, ...].
    columns: Arrays
    #: How many steps each row's trajectory had taken before its first one here: [rows].
    steps_before: np.ndarray
    #: The last steps of the trajectories that the loop, rather than a limit, cut from their episodes. Steps are
    #: counted through all rows.
    cuts: list[int] = field(default_factory=list)
    #: The info of each row's last step, and that of each episode's, in the order of the final observations.
    last_infos: list[Info]
    final_infos: Infos
    #: For the images whose arrays hold a palette index for each pixel, each row's colours: [rows, 256, channels].
    palettes: Arrays = field(default_factory=dict)
    #: Given if steps were left out, so that the flags do not tell the env's episodes.
    played: Played | None = None

    def done(self) -> np.ndarray:
        done: np.ndarray = self.columns[NEXT_TERMINATED] | self.columns[NEXT_TRUNCATED]
        return done

    def next_observations(self, key: Key) -> np.ndarray:
        """What each step led to: [rows, steps, ...]."""
        after = np.concatenate([self.observations[key][:, 1:], self.last_observations[key][:, None]], axis=1)
        after[episode_ends(self.done())] = self.final_observations[key]
        return after

    def with_schema(self, schema: Schema) -> Recording:
        """Just the arrays of `schema`, in its order. An observation may have become a column there."""
        columns = self.observations | self.columns
        return replace(
            self,
            schema=schema,
            observations={key: self.observations[key] for key in schema.stored_once},
            last_observations={key: self.last_observations[key] for key in schema.stored_once},
            final_observations={key: self.final_observations[key] for key in schema.stored_once},
            columns={key: columns[key] for key in schema.per_step},
            palettes={key: each for key, each in self.palettes.items() if key in schema.fields},
        )

    def unpacked(self) -> Arrays:
        """A copy of every field of `schema.unpacked`, from a recording without palettes: [rows, steps, ...]."""
        arrays = {}
        for key, before in self.observations.items():
            arrays[key], arrays[under_next(key)] = own_copy(before), own_copy(self.next_observations(key))
        return arrays | {key: own_copy(column) for key, column in self.columns.items()} | {NEXT_DONE: self.done()}


def episode_ends(done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the steps at which `done`, [rows, steps, 1], is true, in the order of the final observations."""
    steps, rows = np.nonzero(done[..., 0].T)
    return rows, steps


class Episodes(NamedTuple):
    """Some episodes, or what there is of them so far. Each array has an entry for each."""

    rows: np.ndarray
    #: The last of its steps that the recording holds, or `IN_A_GAP`.
    steps: np.ndarray
    #: Its length and then its returns, from its first step on and with its gaps: [episodes, 1 + size of a reward].
    totals: np.ndarray


class Played(NamedTuple):
    """What happened while one recording was made, whose infos are those of `ended` and of `running`."""

    #: In the order of their ends.
    ended: Episodes
    #: For each of those: whether the env terminated it, and whether `reset_at_each_iter` cut it.
    terminated: np.ndarray
    is_cut: np.ndarray
    #: One for each row, of length 0 if the row is between two episodes.
    running: Episodes
    #: Whether all the envs were reset first, which ended the episodes that were running.
    began_with_reset: bool
