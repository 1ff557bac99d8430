"""A PettingZoo env on a tape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from distcollect.data.arrays import Key, as_array, torch_dtype
from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.keys import NEXT_REWARD
from distcollect.data.schema import Field
from distcollect.data.specs import CompositeSpec, UnboundedContinuousTensorSpec
from distcollect.envs.array_env import invoke
from distcollect.envs.infos import plain_info
from distcollect.envs.libs.gym import spaces
from distcollect.envs.libs.gym.layers import call_seed_methods
from distcollect.envs.libs.pettingzoo.drivers import Agent, ParallelDriver, Situation, TurnDriver
from distcollect.envs.libs.pettingzoo.groups import Group, check_group_map, group_by_name
from distcollect.envs.native import LibraryEnv
from distcollect.loop.errors import ENV_CODE
from distcollect.loop.tape import Tape
from distcollect.util.seeding import spawn_seeds

_STATE = "state"
#: `terminated` and `truncated` of an agent that is absent with no flag from the env, as one is before its birth.
_ABSENT = (True, False)


def is_pettingzoo_env(env: Any) -> bool:
    """Its spaces are methods, where gym's are attributes."""
    return callable(getattr(env, "action_space", None)) and callable(getattr(env, "observation_space", None))


class PettingZooWrapper(LibraryEnv):
    """A built PettingZoo env, parallel or turn-based. Each group of agents gets its own entries, rewards and flags.

    A step of a turn-based env is one move. It records every agent's observation, and what the move paid to each.

    A group's agents are in the order of `possible_agents`, and need spaces that hold arrays of one shape. Each is paid
    one number. Only an underscore and a number are taken off a name, so `agent0` is a group of one. A name that batches
    use gets a suffix, as in "collector_agents". The env is reset once here, to see whether its `info` has action masks.

    Args:
        env: The env.
        group_map: The agents of each group, by the group's name. By default, `"runner_0"` is in `"runner"`.
        categorical_action_encoding: Whether a discrete action's spec is an index, rather than one-hot.
        return_state: Whether to record the env's global `state()` as "state".

    Example:
        >>> import pettingzoo
        >>> from distcollect import PettingZooWrapper
        >>> env = PettingZooWrapper(pettingzoo.make("aec", "classic/tictactoe-v3"))
        >>> env.rollout(2)["player", "mask"].tolist()
        [[True, False], [False, True]]
    """

    action_key = ()
    _how_to_rename = "give that group another name with PettingZooWrapper(env, group_map=...)"

    def __init__(
        self,
        env: Any,
        *,
        group_map: Mapping[str, Sequence[Any]] | None = None,
        categorical_action_encoding: bool = True,
        return_state: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(env, type) or not is_pettingzoo_env(env):
            raise TypeError(f"PettingZooWrapper takes a built PettingZoo env, parallel or turn-based, not {env!r}")
        self.env = env
        self._driver = TurnDriver(env) if hasattr(env, "agent_iter") else ParallelDriver(env)
        first = self._driver.reset({})
        agents = list(getattr(env, "possible_agents", None) or ())
        if not agents:
            raise ValueError(
                "the env has no possible_agents, and a batch needs a fixed place for each agent: "
                "set env.possible_agents to a list of every agent that can appear"
            )
        #: The agents of each group, in the order of the group's dimension.
        self.group_map = group_by_name(agents) if group_map is None else check_group_map(group_map, agents)
        self._groups = [
            Group(name, members, env=env, first=first, one_hot=not categorical_action_encoding)
            for name, members in self.group_map.items()
        ]
        self._places = {agent: (group, i) for group in self._groups for i, agent in enumerate(group.agents)}
        self.action_spec = CompositeSpec({group.name: group.action_spec for group in self._groups})
        self.observation_spec = CompositeSpec({group.name: group.observation_spec for group in self._groups})
        #: Where each key's value lies in the global state.
        self._state_paths = self._describe_state() if return_state else {}
        self._reset_arguments: dict[str, Any] = {}
        self._now = first
        #: `terminated` and `truncated` of each agent that has left this episode.
        self._left: dict[Agent, tuple[bool, bool]] = {}
        #: The info with which each of them left.
        self._last_infos: dict[Agent, Info] = {}

    def _describe_state(self) -> dict[Key, spaces.Path]:
        """Add the global state to `observation_spec`."""
        specs = cast(CompositeSpec, self.observation_spec)
        if _STATE in specs:
            raise ValueError(f"with return_state=True, no group may be named {_STATE!r}: {self._how_to_rename}")
        try:
            state = self.env.state()
        except NotImplementedError:
            raise ValueError("return_state=True needs an env that implements state(), and this one does not") from None
        if (space := getattr(self.env, "state_space", None)) is None:
            if (state := as_array(state)).dtype.kind not in "biuf":
                raise ValueError("return_state=True needs a state_space, unless the env's state() is one array")
            specs[_STATE] = UnboundedContinuousTensorSpec(state.shape, dtype=torch_dtype(state.dtype))
            return {(_STATE,): ()}
        described, paths = spaces.Observations(space), {}
        for gym_key, path in described.paths.items():
            key = (_STATE, *map(str, path))
            specs[key], paths[key] = described.spec[gym_key], path
        return paths

    def _outcome_fields(self) -> Mapping[Key, Field]:
        root_flags = {key: field for key, field in super()._outcome_fields().items() if key != NEXT_REWARD}
        return {key: field for group in self._groups for key, field in group.outcome_fields().items()} | root_flags

    def _set_seed(self, seed: int) -> None:
        self._reset_arguments = {"seed": seed}
        call_seed_methods(getattr(self.env, "unwrapped", self.env), seed)
        for agent, own in zip(self._places, spawn_seeds(seed, len(self._places)), strict=True):
            self.env.action_space(agent).seed(own)  # `reset` does not, and an env may sample moves of its own

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        [start] = starts
        if start.seed is not None:
            self.set_seed(start.seed)
        if start.options is not None:
            self._reset_arguments["options"] = start.options
        self.reset_into(tape, 0, [row_offset], row_offset)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        """The info of each agent. An id that is neither a string nor a number, such as a tuple, becomes a string."""
        infos = {**self._now.infos, **{agent: self._last_infos[agent] for agent in self._left}}.items()
        return [plain_info({agent if isinstance(agent, str | int) else str(agent): info for agent, info in infos})]

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        arguments, self._reset_arguments = self._reset_arguments, {}
        self._now, self._left = self._driver.reset(arguments), {}
        if not self._now.alive:
            raise ValueError("the env has no living agent after its reset, so the episode has no step to record")
        self._put_observations(tape, row_offset, t, gone={})

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> Sequence[int]:
        def action_of(agent: Agent) -> Any:
            group, index = self._places[agent]
            return group.action(actions, row_offset, index)

        was_alive = self._now.alive
        now = self._now = self._driver.step(action_of)
        gone = {agent: flags for agent, flags in self._left.items() if agent not in now.alive}
        self._put_observations(tape, row_offset, t + 1, gone=gone)
        if not now.rewards.keys() <= self._places.keys():
            self._check_unrecorded_rewards()
        for group in self._groups:
            group.put_rewards(tape, row_offset, t, now, gone)
        leaving = {agent: _how_it_ended(now, agent) for agent in was_alive if agent not in now.alive}
        self._left = gone | leaving
        for agent in leaving:
            self._last_infos[agent] = plain_info(now.infos.get(agent))
        if len(now.alive) < len(self._places):
            ends = {agent: self._left.get(agent, _ABSENT) for agent in self._places if agent not in now.alive}
            for group in self._groups:
                group.put_flags(tape, row_offset, t, ends)
        if now.alive:
            return ()
        # The episode ends as its last agents do. If any of them could have gone on, so could the episode.
        tape.terminated[row_offset, t] = all(terminated for terminated, _ in leaving.values())
        tape.truncated[row_offset, t] = any(truncated for _, truncated in leaving.values())
        return (row_offset,)

    def _check_unrecorded_rewards(self) -> None:
        for agent, reward in self._now.rewards.items():
            if agent not in self._places and np.any(reward):
                raise ValueError(f"the env paid {agent!r}, which is not among its possible_agents {list(self._places)}")

    def _put_observations(self, tape: Tape, row: int, t: int, *, gone: Mapping[Agent, Any]) -> None:
        for agent in self._now.alive:
            if agent not in self._places:
                raise ValueError(f"the env has an agent {agent!r}: add it to possible_agents, which must list them all")
        for group in self._groups:
            group.put_observations(tape, row, t, self._now, gone)
        if self._state_paths:
            with ENV_CODE:
                state = self.env.state()
            for key, path in self._state_paths.items():
                tape.put(key, row, t, spaces.follow(state, path))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if hasattr(self, name) or hasattr(self.env, name):
            return super().call(name, *args, **kwargs)
        # The wrapper that makes a turn-based env parallel passes no attribute on.
        return [invoke(getattr(self.env, "unwrapped", self.env), name, args, kwargs)]

    def close(self) -> None:
        self.env.close()


def _how_it_ended(now: Situation, agent: Agent) -> tuple[bool, bool]:
    flags = bool(now.terminations.get(agent)), bool(now.truncations.get(agent))
    return flags if any(flags) else _ABSENT
