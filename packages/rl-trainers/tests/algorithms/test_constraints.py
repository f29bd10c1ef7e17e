import statistics

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

import rl_trainers
from rl_trainers import RunError, Trainer
from rl_trainers.algorithms.constraint import Lagrangian
from rl_trainers.algorithms.online.ppo import PPOConfig


class Throttle(gymnasium.Env):
    """Ten steps, each of which costs its throttle and pays the root of that."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        fuel = float(action[0])
        return np.float32([self.time / 10]), fuel**0.5, self.time == 10, False, {"cost": fuel}


SETTINGS = {
    "ppo": {"steps": 40_000, "rollout_steps": 20, "lr": 2e-3, "gamma": 0.5},
    "sac": {"steps": 12_000, "num_envs": 4, "hidden": [32], "batch_size": 64, "lr": 3e-3, "gamma": 0.5},
}


def late_cost(run):
    lines = [line.split(",") for line in (run / "metrics.csv").read_text().splitlines()]
    column = lines[0].index("episode/cost")
    return statistics.fmean(float(line[column]) for line in lines[-4:])


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_the_cost_settles_at_a_limit_that_the_free_policy_breaks(algorithm, tmp_path):
    settings = {"env": Throttle, "quiet": True, **SETTINGS[algorithm]}
    free = rl_trainers.train(algorithm, out=tmp_path / "free", track={"cost": "sum"}, **settings)
    held = rl_trainers.train(algorithm, out=tmp_path / "held", cost_limit=3, **settings)
    assert late_cost(free.path) > 7
    assert late_cost(held.path) == pytest.approx(3, abs=0.6)
    assert '"captured": true' in (held.path / "summary.json").read_text()
    multiplier = Trainer.load(held.path, env=Throttle).algorithm.lagrangian.multiplier
    assert multiplier == held.algorithm.lagrangian.multiplier > 0


def test_bursts_of_cost_count_in_full():
    """One rollout in four costs five times the limit, so the mean is a quarter above it."""
    lagrangian = Lagrangian(PPOConfig(env="CartPole-v1", num_envs=1, cost_limit=10, cost_gains=(0, 0.01, 0)))
    for each in [5.0, 0.0, 0.0, 0.0] * 10:
        done = torch.arange(100)[None] % 10 == 9
        outcome = {"reward": torch.ones(1, 100), "done": done, "info": {"cost": torch.full((1, 100), each)}}
        steps = {"next": outcome, "is_init": done.roll(1), "env_id": torch.zeros(1, 100, dtype=torch.long)}
        lagrangian.observe(TensorDict(steps, [1, 100]))
    assert lagrangian.multiplier.item() == pytest.approx(0.01 * 400 * 0.25)


def test_a_limit_that_is_never_reached_changes_nothing(tmp_path):
    settings = {"env": Throttle, "steps": 2000, "quiet": True}
    runs = [
        rl_trainers.train("ppo", out=tmp_path / str(each), cost_limit=each, **settings) for each in (None, 11)
    ]
    assert runs[0].evaluate(2) == runs[1].evaluate(2)


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("ppo", {"env": "CartPole-v1", "cost_limit": 1}, "info field 'cost'"),
        ("ppo", {"env": Throttle, "cost_key": "fuel"}, "need a cost_limit"),
        ("sac", {"env": Throttle, "cost_limit": 1, "n_step": 3}, "n_step of 1"),
        ("mappo", {"env": "probe/TwoStep", "cost_limit": 1}, "for one agent"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(algorithm, settings, cause, tmp_path):
    with pytest.raises(RunError, match=cause):
        rl_trainers.train(algorithm, steps=100, out=tmp_path / "run", quiet=True, **settings)
