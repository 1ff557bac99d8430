"""Groups of agents: who is in which, their specs, and their entries of a tape."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import Key, conform, format_key, numpy_dtype
from distcollect.data.schema import Field, Role
from distcollect.data.spec_trees import leaf_specs, stack_specs
from distcollect.data.specs import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    TensorSpec,
)
from distcollect.envs.array_env import RESERVED
from distcollect.envs.libs.gym import spaces
from distcollect.envs.libs.pettingzoo.drivers import Agent, Situation
from distcollect.loop.tape import Tape

_ACTION_MASK = "action_mask"
_FLOAT32 = np.dtype(np.float32)


def group_by_name(agents: Sequence[Agent]) -> dict[str, list[Agent]]:
    """`"runner_0"` and `("runner", 0)` are in `"runner"`. An id with no name, such as a number, is in `"agent"`.

    A name that batches use gets a suffix, so `"collector_0"` is in `"collector_agents"`.
    """
    groups: dict[str, list[Agent]] = {}
    for agent in agents:
        name = agent[0] if isinstance(agent, tuple) and agent else agent
        name = re.sub(r"(?<=.)_\d+$", "", name) if isinstance(name, str) else "agent"
        groups.setdefault(f"{name}_agents" if (name,) in RESERVED else name, []).append(agent)
    return groups


def check_group_map(group_map: Any, agents: Sequence[Agent]) -> dict[str, list[Agent]]:
    if not isinstance(group_map, Mapping) or not all(
        isinstance(name, str) and isinstance(members, list | tuple) and members for name, members in group_map.items()
    ):
        raise TypeError(
            f"group_map must give a list of one or more agents for each group's name, as in {group_by_name(agents)}, "
            f"but is {group_map!r}"
        )
    listed, known = Counter(agent for members in group_map.values() for agent in members), Counter(agents)
    faults = {
        "leaves out": list(known - listed),
        "repeats": [agent for agent in known if listed[agent] > 1],
        "has the unknown": [agent for agent in listed if agent not in known],
    }
    if found := [f"{fault} {culprits}" for fault, culprits in faults.items() if culprits]:
        raise ValueError(f"group_map must hold each of the env's possible_agents once, but {' and '.join(found)}")
    return {name: list(members) for name, members in group_map.items()}


class Group:
    """Agents whose entries are stacked along one dimension. `first` shows whether `info` holds their action masks."""

    def __init__(self, name: str, agents: list[Agent], *, env: Any, first: Situation, one_hot: bool) -> None:
        self.name, self.agents = name, agents
        observed = [_describe(env.observation_space(agent)) for agent in agents]
        self.observation_spec = self._stack([spec for spec, _ in observed], "observation")
        self._action_spaces = [env.action_space(agent) for agent in agents]
        actions = [CompositeSpec(action=spaces.action_spec(space, one_hot)) for space in self._action_spaces]
        self.action_spec = self._stack(actions, "action")
        self._action_keys = list(leaf_specs(self.action_spec, (name,)))
        self._takes_index = all(spaces.kind(space) == "Discrete" and space.start == 0 for space in self._action_spaces)

        #: For each agent, where each key's value lies in its observation.
        self._paths = [[((name, *key), path) for key, path in paths.items()] for _, paths in observed]
        self._blanks = {key: _blank(spec) for key, spec in leaf_specs(self.observation_spec, (name,)).items()}
        self._mask_in_info = _ACTION_MASK not in self.observation_spec and self._expects_mask_in_info(first)
        self._watches_for_mask = _ACTION_MASK not in self.observation_spec and not self._mask_in_info
        if self._mask_in_info:
            choices = int(self._action_spaces[0].n)
            self.observation_spec[_ACTION_MASK] = BinaryDiscreteTensorSpec(
                choices, (len(agents), choices), dtype=torch.bool
            )
        self.observation_spec["mask"] = DiscreteTensorSpec(2, (len(agents),), dtype=torch.bool)

    def _stack(self, specs: list[CompositeSpec], what: str) -> CompositeSpec:
        try:
            stacked: CompositeSpec = stack_specs(specs)
        except ValueError:
            apart = {str(agent): [agent] for agent in self.agents}
            raise ValueError(
                f"the agents of group {self.name!r} have different {what} spaces, which cannot be stacked: put them in "
                f"different groups, as with PettingZooWrapper(env, group_map={apart}), or pad their spaces"
            ) from None
        for key, spec in leaf_specs(stacked, (self.name,)).items():
            if spec.dtype is None:
                raise ValueError(
                    f"the space of {format_key(key)} does not hold arrays of one shape, and so cannot be stacked for "
                    "a group of agents: wrap the env so that it is a Box, a Discrete, or a Dict or Tuple of these"
                )
        return stacked

    def _expects_mask_in_info(self, first: Situation) -> bool:
        """Many envs give a mask only to the agent that moves, so a group that has yet to act follows the others."""
        if spaces.kind(self._action_spaces[0]) != "Discrete":
            return False
        witnesses = self.agents if any(agent in first.acting for agent in self.agents) else first.infos
        return any(_mask_of(first, agent) is not None for agent in witnesses)

    def outcome_fields(self) -> dict[Key, Field]:
        shape = (len(self.agents), 1)
        flag = Field(shape=shape, dtype=np.dtype(bool), role=Role.FLAG, batch_dims=1)
        reward = Field(shape=shape, dtype=_FLOAT32, role=Role.REWARD, batch_dims=1)
        fields = {"reward": reward, "done": flag, "terminated": flag, "truncated": flag}
        return {("next", self.name, entry): field for entry, field in fields.items()}

    def action(self, actions: Mapping[Key, np.ndarray], row: int, index: int) -> Any:
        """One agent's decoded action, in the env's own form."""
        if self._takes_index:
            return actions[self._action_keys[0]].item(row, index)
        own = {key: actions[key][row] for key in self._action_keys}
        return spaces.native_action(self._action_spaces[index], own, index, (self.name, "action"))

    def put_observations(self, tape: Tape, row: int, t: int, now: Situation, gone: Mapping[Agent, Any]) -> None:
        """Write observation `t`, with both kinds of mask. Those that were `gone` before the step get blanks."""
        for index, agent in enumerate(self.agents):
            observation = None if agent in gone else now.observations.get(agent)
            if observation is None and agent in now.acting:
                raise ValueError(f"the env gave no observation for {agent!r}, which is to act")
            for key, path in self._paths[index]:
                value = self._blanks[key][index] if observation is None else spaces.follow(observation, path)
                self._put(tape, key, (row, t, index), value)
            if self._mask_in_info:
                self._put_mask_from_info(tape, (row, t, index), now, gone)
            elif self._watches_for_mask and _mask_of(now, agent) is not None:
                self._watches_for_mask = False
                warnings.warn(
                    f"the 'action_mask' in the info of {agent!r} is not recorded, since that takes a Discrete action "
                    "and a mask from the reset on: put it in the observation instead",
                    stacklevel=1,
                )
        tape.obs[self.name, "mask"][row, t] = [agent in now.acting for agent in self.agents]

    def _put(self, tape: Tape, key: Key, place: tuple[int, int, int], value: Any) -> None:
        column = tape.obs[key]
        try:
            column[place] = conform(key, value, column.shape[3:], column.dtype)
        except ValueError as error:
            raise ValueError(f"{error}, for agent {self.agents[place[2]]!r}") from None

    def _put_mask_from_info(
        self, tape: Tape, place: tuple[int, int, int], now: Situation, gone: Mapping[Agent, Any]
    ) -> None:
        agent, key = self.agents[place[2]], (self.name, _ACTION_MASK)
        if agent not in gone and (mask := _mask_of(now, agent)) is not None:
            self._put(tape, key, place, mask)
        else:
            tape.obs[key][place] = agent in now.acting  # with no mask, an agent that acts may do anything

    def put_rewards(self, tape: Tape, row: int, t: int, now: Situation, gone: Mapping[Agent, Any]) -> None:
        key = ("next", self.name, "reward")
        rewards = tape.outcomes[key][row, t]
        for index, agent in enumerate(self.agents):
            reward = now.rewards.get(agent, 0)
            if reward is None and agent in gone:
                reward = 0
            rewards[index] = reward if isinstance(reward, float | int) else conform(key, reward, (1,), _FLOAT32)

    def put_flags(self, tape: Tape, row: int, t: int, ends: Mapping[Agent, tuple[bool, bool]]) -> None:
        """`ends` has `terminated` and `truncated` for each agent that is out of the game after step `t`."""
        for index, agent in enumerate(self.agents):
            if agent in ends:
                for flag, value in zip(("done", "terminated", "truncated"), (True, *ends[agent]), strict=True):
                    tape.outcomes["next", self.name, flag][row, t, index] = value


def _describe(space: Any) -> tuple[CompositeSpec, dict[Key, spaces.Path]]:
    """One agent's spec, and where the value of each of its keys lies in an observation."""
    observations = spaces.Observations(space)
    names = {path[:1] for path in observations.paths.values()} - {(_ACTION_MASK,)}
    spec, paths = CompositeSpec(), {}
    for gym_key, path in observations.paths.items():
        leaf, key = observations.spec[gym_key], tuple(map(str, path))
        if key[:1] == (_ACTION_MASK,):
            leaf = DiscreteTensorSpec(2, leaf.shape, dtype=torch.bool)
        elif names != {("observation",)}:  # the usual {"observation", "action_mask"} is not nested a second time
            key = ("observation", *key)
        spec[key], paths[key] = leaf, path
    return spec, paths


def _blank(spec: TensorSpec) -> np.ndarray:
    """Zeros, or the nearest values that the spec allows."""
    zeros = np.zeros(spec.shape, numpy_dtype(spec.dtype))
    return zeros.clip(spec.low.numpy(), spec.high.numpy()) if isinstance(spec, BoundedTensorSpec) else zeros


def _mask_of(now: Situation, agent: Agent) -> Any:
    info = now.infos.get(agent)
    return info.get(_ACTION_MASK) if isinstance(info, dict) else None
