"""Skills, privileged observations, and a `Sequential` that is resized."""

import statistics

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDict

import rl_trainers
from rl_specs import Unbounded
from rl_trainers.evolution import Population, resized


class Sides(gymnasium.Env):
    """It pays for one of two actions: `paid`, or by default the one that the observation shows."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, paid=None):
        self.paid = paid

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        return 0, float(action == (self.side if self.paid is None else self.paid)), True, False, {}


def test_a_policy_learns_to_choose_among_trained_runs(tmp_path):
    settings = {"env": f"{__file__}:Sides", "steps": 2000, "rollout_steps": 16, "lr": 0.01, "quiet": True}
    runs = [
        str(rl_trainers.train("ppo", env_options={"paid": side}, out=tmp_path / str(side), **settings).path)
        for side in (1, 0)
    ]
    chosen = [{"rl_trainers:skills": {"runs": runs}}]
    trainer = rl_trainers.train("ppo", transforms=chosen, out=tmp_path / "chooser", **settings)
    assert statistics.fmean(rl_trainers.Trainer.load(trainer.path).evaluate(20)) == 1
    assert [trainer.predict(side)[0] for side in (0, 1)] == [1, 0]


class Privileged(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, names):
        self.observation_space = Dict({name: Box(0, 1, (2,)) for name in names})

    def reset(self, *, seed=None, options=None):
        return {name: np.float32([0, 1]) for name in self.observation_space}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize("names", [("policy", "critic"), ("state", "privileged_state")])
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "dqn", "pqn"])
def test_what_a_simulator_means_for_critics_never_reaches_the_actor(algorithm, names, tmp_path):
    settings = {"env": Privileged, "env_options": {"names": names}, "steps": 8, "quiet": True}
    agent = rl_trainers.train(algorithm, out=tmp_path / "run", **settings).algorithm
    alone = TensorDict({"observation": {names[0]: torch.ones(1, 2)}}, 1)
    assert agent.policy()(alone)["action"].shape == (1,)
    assert (agent.trunk.privileged is not None) == (algorithm in ("ppo", "sac"))
    asked = rl_trainers.train(algorithm, out=tmp_path / "asked", observation_keys=names, **settings).algorithm
    assert len(asked.trunk.encoders[0].names) == 2


NETWORK = """
from torch import nn

def make(spec):
    lift = nn.Unflatten(1, (1, spec.shape[0]))
    return nn.Sequential(lift, nn.Conv1d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 5), nn.LayerNorm(5))
"""


def test_a_plain_sequential_evolves_its_widths(tmp_path):
    (tmp_path / "own.py").write_text(NETWORK)
    options = {"network": f"{tmp_path / 'own.py'}:make", "widths": [16, 16]}
    network = resized(Unbounded((4,)), options["network"], [2, 7])
    assert (network[4].in_features, network(torch.ones(3, 4)).shape) == (6, (3, 7))
    population = Population.create(
        "a2c",
        env="CartPole-v1",
        out=tmp_path / "run",
        population=4,
        steps=512,
        generation_steps=128,
        eval_episodes=2,
        encoder="rl_trainers.evolution:resized",
        encoder_options=options,
        mutations={"architecture": 1},
        ranges={"encoder_options.widths": [8, 64], "hidden": None, "hidden.depth": None},
    )
    population.run()
    configs = {
        each.read_text().partition("widths")[2][:20] for each in (tmp_path / "run").rglob("config.yaml")
    }
    assert len(configs) > 1
