"""The episodes that a vector env with dummy steps has played. Its frames do not tell them, since they have gaps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

#: Stands for the step, and in the episode log for the `traj_id`, of an episode that lies wholly in a gap.
IN_A_GAP = -1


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
