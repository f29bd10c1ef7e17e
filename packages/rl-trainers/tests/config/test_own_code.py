"""A user's own env and algorithm, named on the command line."""

import json
import sys

import pytest

from rl_trainers.cli import main

MINE = '''
import gymnasium
import numpy as np
from pydantic.dataclasses import dataclass

from rl_trainers.algorithms.online.a2c import A2C


class Doors(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.prize * action, True, False, {}


def many(num_envs, prize=1.0):
    return gymnasium.vector.SyncVectorEnv([lambda: Doors(prize)] * num_envs)


@dataclass(frozen=True, kw_only=True)
class ContraryConfig(A2C.Config):
    sign: float = 1.0
    """What rewards are multiplied by."""


class Contrary(A2C):
    Config = ContraryConfig

    def reward(self, batch):
        return self.config.sign * batch["next", "reward"], {}


gymnasium.register("OwnDoors-v0", Doors)
'''


@pytest.fixture
def rl(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_doors.py").write_text(MINE)
    (tmp_path / "csv.py").write_text("def reader(): ...")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        status = main(words)
        captured = capsys.readouterr()
        return status, captured.err if status else captured.out

    yield run
    sys.modules.pop("own_doors", None)


def trained_return(rl, *words):
    small = ["--steps", "640", "--rollout-steps", "4", "--lr", "0.01", "--out", "run"]
    assert rl("train", *words, *small)[0] == 0
    return json.loads(rl("eval", "run", "--json")[1])["mean_return"]


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "words", [["own_doors:Doors", "--workers", "1"], ["own_doors.py:many"], ["own_doors:OwnDoors-v0"]]
)
def test_an_env_of_the_users_gets_its_options_and_is_learned(rl, words):
    assert trained_return(rl, "a2c", "--env", *words, "--env-options", "{prize: 3}") == 3


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_an_algorithm_of_the_users_gets_its_own_flags(rl):
    assert trained_return(rl, "own_doors:Contrary", "--env", "own_doors:Doors", "--sign", "-1") == 0


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("ppo", "own_doors:Door", "no attribute 'Door'"),
        ("ppo", "absent:Doors", "No module named 'absent'"),
        ("ppo", "absent.py:Doors", "there is no file"),
        ("ppo", "csv.py:reader", "Rename the file"),
        ("own_doors:Doors", "CartPole-v1", "subclass of rl_trainers.Algorithm"),
    ],
)
def test_a_wrong_name_is_explained(rl, algorithm, env, message):
    status, printed = rl("train", algorithm, "--env", env)
    assert status == 1
    assert message in printed
