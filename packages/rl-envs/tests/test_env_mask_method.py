"""A Gymnasium env that gives its legal actions through `action_masks`, as sb3-contrib asks."""

import gymnasium
import numpy as np

import rl_envs


class Ladder(gymnasium.Env):
    """The one legal action is the number of the rung."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.rung += 1
        return np.full(1, self.rung, np.float32), 0.0, self.rung == 3, False, {}

    def action_masks(self):
        return [rung == self.rung for rung in range(4)]


def test_the_method_gives_the_mask_of_each_state_through_wrappers():
    rollout = rl_envs.make(lambda: gymnasium.wrappers.TimeLimit(Ladder(), 9), 2, seed=0).rollout(5)
    assert rollout["action"].tolist() == [[0, 1, 2, 0, 1]] * 2
    assert rollout["next", "action_mask"].int().argmax(-1).tolist() == [[1, 2, 3, 1, 2]] * 2
