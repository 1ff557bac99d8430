"""The options of the stepping loop, and the rules by which it truncates episodes. The learner chooses them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

import numpy as np
from tensordict.nn import InteractionType

from distcollect.data.arrays import Key
from distcollect.loop.tape import Tape


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    """Each field is the collectors' argument of the same name, and None turns its rule off.

    `episode_start` is the step of the tape on which each row's episode began. It is negative for an earlier tape.
    """

    max_frames_per_traj: int | None = None

    def in_force(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def next_check(self, episode_start: np.ndarray) -> int:
        """The first step after which `reached` may be true. It is not asked before, so that other steps pay nothing."""
        limit = self.max_frames_per_traj
        return sys.maxsize if limit is None else int(episode_start.min()) + limit - 1

    def reached(self, tape: Tape, t: int, episode_start: np.ndarray) -> np.ndarray:
        """Whether each row's episode is to end with step `t`, which is on the tape."""
        reached = np.zeros(tape.rows, bool)
        if self.max_frames_per_traj is not None:
            reached |= t + 1 - episode_start >= self.max_frames_per_traj
        return reached


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Where the loop ends episodes by itself, how the policy explores, and what is left out."""

    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    reset_at_each_iter: bool = False
    #: None leaves each probabilistic module to its own default.
    exploration: InteractionType | None
    exclude_keys: tuple[Key, ...] = ()
    action_chunk: int | None = None
    #: Whether the episodes are an `Evaluator`'s.
    is_evaluation: bool = False

    @property
    def in_eval_mode(self) -> bool:
        """Whether the policy acts in eval mode, whichever it was pushed in."""
        return self.is_evaluation and self.exploration is InteractionType.DETERMINISTIC
