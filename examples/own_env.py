"""A Gymnasium env with a dict observation and an action mask, and PPO on it.

From the command line: rl train ppo --env examples/own_env.py:KeyAndDoor --env-options '{size: 5}'
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import rl_trainers

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
PICK_UP = 4


class KeyAndDoor(gymnasium.Env):
    """Walk to the key, pick it up, and carry it to the corner at (0, 0)."""

    def __init__(self, size=4):
        self.size = size
        self.action_space = spaces.Discrete(5)
        self.observation_space = spaces.Dict(
            agent=spaces.Box(0, size - 1, (2,), np.int64),
            key=spaces.Box(0, size - 1, (2,), np.int64),
            carrying=spaces.Discrete(2),
            action_mask=spaces.MultiBinary(5),  # Found by this name, here or in `info`.
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.agent, self.key = self.np_random.integers(self.size, size=(2, 2))
        self.carrying = self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.legal()[action], "An illegal action was chosen."
        if action == PICK_UP:
            self.carrying = 1
        else:
            self.agent = self.agent + MOVES[action]
        self.time += 1
        won = bool(self.carrying and not self.agent.any())
        return self.observe(), won - 0.02, won, self.time >= 30, {}

    def legal(self):
        inside = ((self.agent + MOVES >= 0) & (self.agent + MOVES < self.size)).all(1)
        return np.append(inside, not self.carrying and (self.agent == self.key).all()).astype(np.int8)

    def observe(self):
        return {"agent": self.agent, "key": self.key, "carrying": self.carrying, "action_mask": self.legal()}

    # Optional. With these two, a resumed run goes on in the middle of its episodes.
    def state_dict(self):
        return [self.agent.tolist(), self.key.tolist(), self.carrying, self.time]

    def load_state_dict(self, state):
        self.agent, self.key, self.carrying, self.time = *np.array(state[:2]), *state[2:]


if __name__ == "__main__":
    trainer = rl_trainers.train("ppo", env="own_env:KeyAndDoor", steps=12_000)
    print(f"Mean return {np.mean(trainer.evaluate(episodes=50)):.2f}")
