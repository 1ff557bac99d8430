"""The step and the reset of one gym env, bound to its row of a tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distcollect.compat.wrappers import past_idle_wrappers
from distcollect.data.arrays import Key, as_array, conform
from distcollect.data.infos import Info
from distcollect.data.keys import NEXT_REWARD, REWARD
from distcollect.envs.infos import plain_info
from distcollect.loop.env import Bound
from distcollect.loop.errors import blame_env
from distcollect.loop.tape import Tape, reward_shape

_FLOAT32 = np.dtype(np.float32)
_NUMBERS = (float, int, np.float64, np.float32)
_NOT_NUMBERS = (list, tuple, dict, type(None))
#: On a shorter tape, such as that of `env.step`, the shortcuts would take longer to set up than they save.
_STEPS_THAT_PAY = 8
_OF_ANOTHER_FORM = (TypeError, ValueError, BufferError, NotImplementedError)


def bind(
    env: Any,
    tape: Tape,
    row: int,
    *,
    action_of: Callable[[Any, int], Any] | None,
    key: Key | None,
    put_step: Callable[[Tape, int, int, Any, Any, bool], None],
    put_reset: Callable[[Tape, int, int, Any, Any], None],
    last_info: list[Any],
    takes_lists: bool,
) -> Bound:
    """An observation or a reward that has the form of its column is stored as it comes, and any other is checked.

    Args:
        env: Has gym's `step` and `reset`.
        tape: Gets the steps.
        row: The env's row of the tape.
        action_of: Gives the env's action, from those of all rows and `row`. None takes the row's as it is.
        key: That of the one array that an observation is, or None if there is more to record.
        put_step: Checks and stores a row's observation `t`, given also the info and whether the episode has ended.
        put_reset: The same after a reset.
        last_info: Gets the info of each step as its only item.
        takes_lists: As in `Bound`.
    """
    core, limit, size = env, None, 0
    vectors: Any = None
    rewards: Any = None
    number: type | None = None
    terminations: Any = tape.terminated
    truncations: Any = tape.truncated
    if is_long := tape.steps >= _STEPS_THAT_PAY:
        core, limit = past_idle_wrappers(env)
        # A memoryview stores in half the time that an array takes, and refuses a vector of another length or dtype.
        terminations, truncations = terminations.data, truncations.data
        if key is not None and (vectors := tape.vectors(key)) is not None:
            size = tape.obs[key].shape[2]
    first, stride, ends = row * size, tape.rows * size, (row,)

    def step_into(t: int, actions: Any) -> Sequence[int]:
        nonlocal number, rewards, size
        action = actions[row] if action_of is None else action_of(actions, row)
        try:  # not `with ENV_CODE`, which would be felt beside a cheap env's step
            result = core.step(action)
        except BaseException as error:
            blame_env(error)
            raise
        observation, reward, terminated, truncated, last_info[0] = result
        if limit is not None:
            limit._elapsed_steps = elapsed = limit._elapsed_steps + 1
            if elapsed >= limit._max_episode_steps:
                truncated = True
        if size:
            try:
                vectors[(at := first + (t + 1) * stride) : at + size] = observation
            except _OF_ANOTHER_FORM:
                size = 0
        if not size:
            put_step(tape, row, t + 1, observation, last_info[0], bool(terminated or truncated))
        if type(reward) is number:
            rewards[t] = reward
        elif is_long and type(reward) in _NUMBERS and tape.reward_shape == (1,):
            number, rewards = type(reward), tape.scalar_reward[row].data
            rewards[t] = reward
        else:
            _put_reward(tape, row, t, reward)
        if terminated or truncated:
            terminations[row, t], truncations[row, t] = bool(terminated), bool(truncated)
            return ends
        return ()

    def reset_into(t: int, rows: Sequence[int]) -> list[Info]:
        nonlocal size
        infos = [plain_info(last_info[0])]
        observation, info = reset(env)
        if size:
            try:
                vectors[(at := first + t * stride) : at + size] = observation
            except _OF_ANOTHER_FORM:
                size = 0
        if not size:
            put_reset(tape, row, t, observation, info)
        return infos

    return Bound(step_into, reset_into, None, takes_lists)


def reset(env: Any, **keywords: Any) -> tuple[Any, Any]:
    try:
        result = env.reset(**keywords)
    except BaseException as error:
        blame_env(error)
        raise
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("the env's reset must return (observation, info), as in gym 0.26 and gymnasium")
    return result


def _put_reward(tape: Tape, row: int, t: int, reward: Any) -> None:
    if tape.reward_shape is None:
        tape.expect_reward(reward_shape(as_array(reward).shape))
    column = tape.outcomes[NEXT_REWARD]
    if tape.reward_shape == (1,) and (type(reward) in _NUMBERS or _is_number(reward)):
        column[row, t, 0] = float(reward)
    else:
        column[row, t] = conform(REWARD, reward, column.shape[2:], _FLOAT32)


def _is_number(reward: Any) -> bool:
    return getattr(reward, "ndim", 0) == 0 and not isinstance(reward, _NOT_NUMBERS)


class FrameSkip:
    """Plays each action `count` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Any, count: int) -> None:
        self._env, self._count, self.reset = env, count, env.reset

    def step(self, action: Any) -> Any:
        total = None
        for _ in range(self._count):
            result = self._env.step(action)
            if len(result) != 5:  # the caller refuses it, so that the env's own code is not blamed
                return result
            observation, reward, terminated, truncated, info = result
            # `+` would join lists, and an env may reuse its array.
            reward = reward if _is_number(reward) else as_array(reward).copy()
            total = reward if total is None else total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
