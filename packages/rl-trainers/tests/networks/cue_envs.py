"""Envs of one step that show a hidden bit in some form, and pay 1 for naming it. Guessing scores 0.5."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.look(self.np_random), {}

    def step(self, action):
        return self.look(self.np_random), float(action == self.bit), True, False, {}


class Table(Cue):
    """Noisy prices near 1000, one row of which is higher."""

    def __init__(self, dtype="float32"):
        self.observation_space = spaces.Box(0, 5000, (5, 6, 5), dtype)

    def look(self, random):
        prices = random.normal(1000, 3, (5, 6, 5))
        prices[0, -1] += 30 * self.bit
        return prices.astype(self.observation_space.dtype)


class Board(Cue):
    """Random codes, of which one cell tells."""

    def __init__(self, high=255, shape=(7, 7, 3), dtype="uint8"):
        self.observation_space = spaces.Box(0, high, tuple(shape), dtype)

    def look(self, random):
        codes = random.integers(3, size=self.observation_space.shape)
        codes.flat[40] = 2 * self.bit
        return codes.astype(self.observation_space.dtype)


class Screen(Cue):
    """A dark screen with a ball on one side."""

    observation_space = spaces.Box(0, 255, (1, 36, 36), np.uint8)

    def look(self, random):
        screen = np.zeros((1, 36, 36), np.uint8)
        screen[0, 16:20, 8 + 16 * self.bit :][:, :4] = 255
        return screen


class Crowd(Cue):
    """Whether any of the units that are there lies far to the right. The padding misleads."""

    observation_space = spaces.Dict(units=spaces.Box(-5, 5, (12, 2)), mask=spaces.MultiBinary(12))

    def look(self, random):
        mask = random.permutation(12) < random.integers(2, 10)
        units = random.uniform(-1, 1, (12, 2)) + ~mask[:, None] * random.uniform(0, 3, (12, 1))
        units[random.choice(mask.nonzero()[0]), 0] += 3 * self.bit
        return {"units": units.astype(np.float32), "mask": mask.astype(np.int8)}


class Mission(Cue):
    observation_space = spaces.Dict(mission=spaces.Text(32), noise=spaces.Box(0, 1, (2,)))

    def look(self, random):
        words = f"go to the {random.choice(['red', 'blue'])} {['key', 'door'][self.bit]}"
        return {"mission": words, "noise": random.random(2, np.float32)}


class Secret(Cue):
    """Shows the bit in the entry `shown`, and its `secret` adds noise to the reward."""

    names = ("shown", "secret")

    def __init__(self, continuous=False):
        self.observation_space = spaces.Dict([(name, spaces.Box(-1, 1, (2,))) for name in self.names])
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def look(self, random):
        self.secret = random.uniform(-1, 1, 2).astype(np.float32)
        shown = np.full(2, 2 * self.bit - 1, np.float32)
        return {name: shown if name == "shown" else self.secret for name in self.names}

    def step(self, action):
        reward = float((np.sum(action) > 0) == self.bit) + float(self.secret[0])
        return self.look(self.np_random), reward, True, False, {}
