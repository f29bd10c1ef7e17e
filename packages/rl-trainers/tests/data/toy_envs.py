"""Small Gymnasium envs whose right results can be worked out by hand."""

import csv
import json
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_trainers import main

PPO = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8], "log_every": 32}
REPLAY = {"steps": 64, "num_envs": 2, "warmup_steps": 20, "batch_size": 8, "hidden": [8], "buffer_size": 100}


class Counting(gymnasium.Env):
    """Episodes of four steps, each of which pays `level`. It shows the time and the level."""

    observation_space = spaces.Box(0, 100, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, level=1.0):
        self.level = level

    def look(self):
        return np.array([self.time, self.level], np.float32)

    def info(self):
        return {"time": self.time, "cost": 0.5, "is_success": self.time == 4 and self.level > 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), self.info()

    def step(self, action):
        self.time += 1
        return self.look(), self.level, self.time == 4, False, self.info()

    def raise_level(self, by):
        self.level += by
        return self.level


class Robot(Counting):
    open: ClassVar = []
    made: ClassVar = []

    def __init__(self):
        if self.open:
            raise RuntimeError("the robot is busy")
        super().__init__()
        self.open.append(self)
        self.made.append(self)

    def close(self):
        self.open.clear()


def named(env):
    return f"{__file__}:{env.__name__}"


def column(trainer, name):
    with (trainer.path / "metrics.csv").open(newline="") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def rl(*words):
    return main([str(word) for word in words])


def evaluated(capsys, *words):
    capsys.readouterr()
    assert rl("eval", *words, "--json") == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out, parse_constant=lambda name: 1 / 0)
