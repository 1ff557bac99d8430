"""PettingZoo's two interfaces, parallel and turn-based, behind one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distcollect.loop.errors import ENV_CODE

Agent = Hashable


@dataclass(kw_only=True, slots=True)
class Situation:
    """What a reset or a step left. Each mapping is by agent, and may lack those that are not `alive`."""

    observations: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    alive: Collection[Agent]
    #: Those whose actions count on the next step.
    acting: Collection[Agent]
    rewards: Mapping[Agent, Any] = field(default_factory=dict)
    terminations: Mapping[Agent, Any] = field(default_factory=dict)
    truncations: Mapping[Agent, Any] = field(default_factory=dict)


class ParallelDriver:
    """All the living agents act on each step."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, arguments: Mapping[str, Any]) -> Situation:
        with ENV_CODE:
            result = self._env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("a parallel env's reset must return (observations, infos)")
        alive = set(self._env.agents)
        return Situation(observations=result[0], infos=result[1] or {}, alive=alive, acting=alive)

    def step(self, action_of: Callable[[Agent], Any]) -> Situation:
        actions = {agent: action_of(agent) for agent in self._env.agents}
        with ENV_CODE:
            result = self._env.step(actions)
        if not (isinstance(result, tuple | list) and len(result) == 5 and all(hasattr(x, "get") for x in result[:4])):
            raise TypeError(
                "a parallel env's step must return five dicts by agent: observations, rewards, terminations, "
                "truncations and infos"
            )
        observations, rewards, terminations, truncations, infos = result
        # Some envs set an agent's flag, but leave it in `agents`.
        alive = {agent for agent in self._env.agents if not (terminations.get(agent) or truncations.get(agent))}
        return Situation(
            observations=observations,
            infos=infos or {},
            alive=alive,
            acting=alive,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
        )


class TurnDriver:
    """A step is one agent's move. The `step(None)` that each finished agent needs is taken along with it."""

    def __init__(self, env: Any) -> None:
        self._env = env
        #: Until `rewards` has held a reward, `last()` is watched for one that the env keeps out of it.
        self._watches_last = hasattr(env, "last")

    def reset(self, arguments: Mapping[str, Any]) -> Situation:
        with ENV_CODE:
            self._env.reset(**arguments)
        self._watches_last = self._watches_last and not _pays(self._env.rewards)
        return self._advance_to_next_move(rewards={})

    def step(self, action_of: Callable[[Agent], Any]) -> Situation:
        action = action_of(self._env.agent_selection)
        with ENV_CODE:
            self._env.step(action)
        # A move may pay any agent, and the next `step(None)` clears this dict in place.
        rewards = dict(self._env.rewards)
        self._watches_last = self._watches_last and not _pays(rewards)
        if self._watches_last and self._env.agents and np.any(reward := self._env.last(observe=False)[1]):
            raise ValueError(
                f"the env's last() gives {self._env.agent_selection!r} a reward of {reward}, but no move has put one "
                "in its `rewards`, which is what batches record: set self.rewards on each move, and then call "
                "self._accumulate_rewards()"
            )
        return self._advance_to_next_move(rewards=rewards)

    def _advance_to_next_move(self, *, rewards: Mapping[Agent, Any]) -> Situation:
        env = self._env
        observations: dict[Agent, Any] = {}
        infos: dict[Agent, Any] = {}
        terminations, truncations = dict(env.terminations), dict(env.truncations)
        while env.agents and self._is_finished(agent := env.agent_selection):
            if agent in observations:
                raise RuntimeError(
                    f"the env selects {agent!r} again after step(None), which must remove a finished agent from "
                    "`agents`: call self._was_dead_step(action) there"
                )
            infos[agent] = env.infos.get(agent)
            terminations[agent], truncations[agent] = env.terminations.get(agent), env.truncations.get(agent)
            with ENV_CODE:
                observations[agent] = _own_copy(env.observe(agent))
                env.step(None)
        # The others are observed only now, because an action mask may depend on whose turn it is.
        agents = list(env.agents)
        for agent in agents:
            infos[agent] = env.infos.get(agent)
            with ENV_CODE:
                observations[agent] = _own_copy(env.observe(agent))
        return Situation(
            observations=observations,
            infos=infos,
            alive={agent for agent in agents if not self._is_finished(agent)},
            acting=(env.agent_selection,) if agents else (),
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
        )

    def _is_finished(self, agent: Agent) -> bool:
        return bool(self._env.terminations.get(agent) or self._env.truncations.get(agent))


def _pays(rewards: Mapping[Agent, Any]) -> bool:
    return any(reward if type(reward) in (int, float) else np.any(reward) for reward in rewards.values())


def _own_copy(observation: Any) -> Any:
    """An env may fill the same array for every agent that it is asked about."""
    if type(observation) is dict:
        return {name: _own_copy(value) for name, value in observation.items()}
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
