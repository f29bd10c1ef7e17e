"""A limit on the cost, in HalfCheetah with a speed limit as in Safety-Gymnasium's velocity tasks.

Each step above the speed costs 1. The score is minus the mean cost of an episode in the last fifth of
training, with exploration: that is what the limit is on.
"""

import statistics
from pathlib import Path

import gymnasium

import rl_trainers

from . import Row, logged

LIMIT = 25


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > 2.0)}


def spared_cost(row: Row, seed: int, folder: Path) -> float:
    settings = {"env": row.env, "wrappers": [SpeedLimit], "track": {"cost": "sum"}, **row.settings}
    rl_trainers.train(row.algorithm, steps=row.steps, seed=seed, out=folder, quiet=True, **settings)
    return -statistics.fmean(logged(folder, "episode/cost", 0.8 * row.steps).values())


_PPO = {"lr_decay_steps": 500_000, "hidden": [64, 64], "num_envs": 4, "rollout_steps": 512}
_SAC = {"hidden": [64, 64], "batch_size": 128, "updates_per_step": 0.5, "lr": 2e-3, "tau": 0.02}
_SAC |= {"env_options": {"max_episode_steps": 200}, "lr_decay_steps": 200_000, "lr_floor": 0.2}
ROWS = [
    Row(name, "HalfCheetah-v5", steps, -1.2 * LIMIT, own | more, variant, control=not more, **others)
    for name, steps, own in [("ppo", 500_000, _PPO), ("sac", 200_000, _SAC)]
    for variant, more in [(f"cost limit {LIMIT}", {"cost_limit": LIMIT}), ("no cost limit", {})]
    for others in [{"first_seed": 107, "measure": spared_cost}]
]
