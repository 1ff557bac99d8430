"""The keys that mean the same in every env and batch."""

from __future__ import annotations

from distcollect.data.arrays import Key

DONE: Key = ("done",)
TERMINATED: Key = ("terminated",)
TRUNCATED: Key = ("truncated",)
FLAGS = (DONE, TERMINATED, TRUNCATED)
REWARD: Key = ("reward",)
RESET: Key = ("_reset",)
IS_INIT: Key = ("is_init",)
STEP_COUNT: Key = ("step_count",)
#: The reward of the step before, at the root or in a group.
PREV_REWARD: Key = ("prev_reward",)
#: Which actions are legal.
ACTION_MASK: Key = ("action_mask",)
#: In a group: which of its agents act on this step.
PRESENT: Key = ("mask",)
#: What the learner adds to a batch.
TRAJ_IDS, TASK_ID, WORKER_ID, VERSION, MASK = (
    ("collector", name) for name in ("traj_ids", "task_id", "worker_id", "policy_version", "mask")
)
#: How many actions of its chunk were played before a step.
CHUNK_STEP: Key = ("collector", "chunk_step")


def under_next(key: Key) -> Key:
    """Where a batch holds the value that `key` has after the step."""
    return ("next", *key)


NEXT_DONE = under_next(DONE)
NEXT_TERMINATED = under_next(TERMINATED)
NEXT_TRUNCATED = under_next(TRUNCATED)
NEXT_REWARD = under_next(REWARD)
