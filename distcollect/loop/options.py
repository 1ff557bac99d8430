"""The options of the stepping loop, which the learner chooses and every worker follows."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensordict.nn import InteractionType

from distcollect.data.arrays import Key
from distcollect.loop.limits import EpisodeLimits


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Where the loop ends episodes by itself, how the policy explores, and what is left out."""

    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    reset_at_each_iter: bool = False
    #: None leaves each probabilistic module to its own default.
    exploration: InteractionType | None
    exclude_keys: tuple[Key, ...] = ()
    #: Whether the episodes are an `Evaluator`'s.
    is_evaluation: bool = False
