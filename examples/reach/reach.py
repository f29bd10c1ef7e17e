"""A point that must reach a goal against a wind that it cannot sense."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Reach(gymnasium.Env):
    """With `difficulty` from 0 to 1, the goal lies farther away and the wind blows harder."""

    observation_space = spaces.Dict(
        to_goal=spaces.Box(-4, 4, (2,)), velocity=spaces.Box(-1, 1, (2,)), wind=spaces.Box(-1, 1, (2,))
    )
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, difficulty: float = 1.0, drag: float = 0.3) -> None:
        self.difficulty, self.drag = difficulty, drag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.to_goal = (0.3 + 0.9 * self.difficulty) * np.array([np.cos(angle), np.sin(angle)])
        self.wind = 0.5 * self.difficulty * self.np_random.uniform(-1, 1, 2)
        self.velocity = np.zeros(2)
        return self._observation(), {}

    def step(self, action):
        self.velocity = np.clip((1 - self.drag) * self.velocity + 0.2 * (action + self.wind), -1, 1)
        self.to_goal = np.clip(self.to_goal - 0.15 * self.velocity, -4, 4)
        distance = float(np.linalg.norm(self.to_goal))
        info = {"distance": distance, "effort": float(action @ action), "is_success": distance < 0.1}
        return self._observation(), -distance, info["is_success"], False, info

    def _observation(self):
        return {name: getattr(self, name).astype(np.float32) for name in self.observation_space}
