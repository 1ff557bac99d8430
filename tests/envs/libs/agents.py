"""Small envs with PettingZoo's two interfaces. They do not import it, so the quick tests can use them."""

import numpy as np
from gymnasium import spaces


class Lives:
    """A parallel env. Each agent lives from one time to another, observes the time, and is paid 10 plus its action."""

    def __init__(self, lives=None, *, truncates=()):
        self.lives = lives or {"runner_0": (0, 2), "runner_1": (0, 3)}
        self.possible_agents, self.truncates, self.received = list(self.lives), truncates, []

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent=None):
        return np.array([self.time], np.float32)

    def pay(self, action):
        return 10 + action

    def living(self):
        return [agent for agent, (birth, death) in self.lives.items() if birth <= self.time < death]

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self.living()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.received.append(actions)
        self.time += 1
        self.agents = self.living()
        present, dying = {*actions, *self.agents}, {*actions} - {*self.agents}
        return (
            {agent: self.observe(agent) for agent in present},
            {agent: self.pay(action) for agent, action in actions.items()},
            {agent: agent in dying and agent not in self.truncates for agent in present},
            {agent: agent in dying and agent in self.truncates for agent in present},
            {agent: {"time": self.time} for agent in present},
        )

    def state(self):
        raise NotImplementedError

    def close(self):
        pass


class Race:
    """A turn-based env. A move adds 1, 2 or 3 to a total, which may not pass the goal. Whoever reaches it wins."""

    GOAL = 5

    def __init__(self, *, players=2, mask_in="observation", drop_out=None):
        self.possible_agents = [f"player_{i}" for i in range(players)]
        self.mask_in, self.drop_out, self.resets = mask_in, drop_out, []
        self.action_spaces = {agent: spaces.Discrete(3) for agent in self.possible_agents}
        self.view = np.zeros(2, np.int64)

    def agent_iter(self):
        while self.agents:
            yield self.agent_selection

    def observation_space(self, agent):
        view = spaces.Box(0, self.GOAL, (2,), np.int64)
        if self.mask_in == "info":
            return view
        return spaces.Dict(observation=view, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return self.action_spaces[agent]

    def mask(self, agent):
        return ((self.total + np.arange(1, 4) <= self.GOAL) & (agent == self.agent_selection)).astype(np.int8)

    def observe(self, agent):
        self.view[:] = self.total, self.possible_agents.index(agent)
        return self.view if self.mask_in == "info" else {"observation": self.view, "action_mask": self.mask(agent)}

    @property
    def infos(self):
        mover = {"action_mask": self.mask(self.agent_selection)} if self.mask_in == "info" else {}
        return {
            agent: {"total": self.total} | (mover if agent == self.agent_selection else {}) for agent in self.agents
        }

    def reset(self, seed=None, options=None):
        self.resets.append((seed, options))
        self.total, self.agents = (options or {}).get("total", 0), list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.agent_selection = self.next_mover = self.agents[0]

    def step(self, action):
        mover = self.agent_selection
        self.rewards.update(dict.fromkeys(self.rewards, 0))
        if self.terminations[mover]:
            assert action is None
            self.remove()
        else:
            assert self.mask(mover)[action]
            self.total += action + 1
            self.next_mover = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
            if self.total == self.GOAL:
                self.rewards.update({agent: 1 if agent == mover else -1 for agent in self.agents})
                self.terminations = dict.fromkeys(self.agents, True)
            elif mover == self.drop_out:
                self.rewards[mover], self.terminations[mover] = -5, True
        self.agent_selection = next((agent for agent in self.agents if self.terminations[agent]), self.next_mover)

    def remove(self):
        self.agents.remove(self.agent_selection)
        for table in (self.rewards, self.terminations, self.truncations):
            del table[self.agent_selection]

    def close(self):
        pass
