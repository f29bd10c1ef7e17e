"""A game of turns whose players have other spaces, and get their rewards only through `last`."""

import numpy as np
import pytest
from gymnasium import spaces

from rl_trainers import train

pettingzoo = pytest.importorskip("pettingzoo")


class Guess(pettingzoo.AECEnv):
    """The hider picks one of two places. The seeker sees it, and earns 1 for the answer 2 + place."""

    metadata = {"name": "guess"}  # noqa: RUF012
    possible_agents = ("hider", "seeker")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 if agent == "hider" else 3,))

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "hider" else 4)

    def observe(self, agent):
        return np.full(self.observation_space(agent).shape, self.place, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.place = list(self.possible_agents), "hider", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        assert action in self.action_space(agent)
        self.agent_selection = "seeker" if agent == "hider" else "hider"
        if agent == "hider":
            self.place = action
        else:
            self._cumulative_rewards["seeker"] = float(action == 2 + self.place)
            self.terminations = dict.fromkeys(self.agents, True)


def test_the_seeker_learns_from_a_reward_that_only_last_gives(tmp_path):
    settings = {"steps": 4000, "lr": 0.01, "rollout_steps": 16, "eval_side": "player_1"}
    assert train("ippo", env=Guess, out=tmp_path, quiet=True, **settings).evaluate(20) == [1] * 20
