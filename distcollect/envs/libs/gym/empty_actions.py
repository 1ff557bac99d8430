"""Lets gymnasium's Sync and Async vector envs take actions that hold an empty Dict or Tuple.

They split a batch of actions by zipping the parts of `action_space`, which fails for a space with no parts. They
simply iterate over the value of a Box, so a Box stands in for each empty space, and its value is a list of empty ones.
"""

from __future__ import annotations

from typing import Any

from distcollect.envs.libs.gym.spaces import kind


def has_empty_part(space: Any) -> bool:
    if kind(space) not in ("Dict", "Tuple"):
        return False
    return not space.spaces or any(map(has_empty_part, space.values() if kind(space) == "Dict" else space.spaces))


def with_stand_ins(space: Any, num_envs: int) -> Any:
    """A batched action space with a Box in the place of each empty part."""
    from gymnasium import spaces

    if not has_empty_part(space):
        return space
    if not space.spaces:
        return spaces.Box(0, 1, (num_envs,))
    if kind(space) == "Dict":
        return spaces.Dict([(name, with_stand_ins(child, num_envs)) for name, child in space.items()])
    return spaces.Tuple([with_stand_ins(child, num_envs) for child in space.spaces])


def one_for_each_env(space: Any, action: Any, num_envs: int) -> Any:
    """A batch of actions of the single `space`, with a list of empty values for each of its empty parts."""
    if not has_empty_part(space):
        return action
    if not space.spaces:
        return [type(action)() for _ in range(num_envs)]
    if kind(space) == "Dict":
        return {name: one_for_each_env(child, action[name], num_envs) for name, child in space.items()}
    return tuple(one_for_each_env(child, part, num_envs) for child, part in zip(space.spaces, action, strict=True))
