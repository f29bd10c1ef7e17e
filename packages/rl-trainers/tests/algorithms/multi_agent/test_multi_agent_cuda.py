"""The multi-agent algorithms with their networks, and their envs, on a GPU."""

import statistics

import pytest
from test_multi_agent_runs import CRITICS, PPO, Q, create, features, learn

from rl_trainers import Trainer

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("env_device", ["cpu", "cuda"])]


@pytest.mark.parametrize("algorithm", PPO + CRITICS + Q)
@pytest.mark.cuda(real=True)
def test_teams_learn_on_the_gpu(algorithm, env_device, tmp_path):
    options = {"absent": True} | ({"action": "continuous"} if algorithm in CRITICS else {"masked": True})
    settings = {"device": "cuda", "env_device": env_device} | (
        {"alpha": 0.01} if algorithm == "masac" else {}
    )
    trainer = learn(algorithm, tmp_path, 150, env="probe/TeamCue", env_options=options, **settings)
    assert statistics.fmean(trainer.evaluate(48)) > 0.8


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ippo", "native/TicTacToe"),
        ("idqn", "native/TicTacToe"),
        ("qmix", "probe/TwoStep"),
        ("matd3", "probe/Relay"),
    ],
)
def test_all_features_resume_on_the_gpu(algorithm, env, env_device, tmp_path):
    settings = {"device": "cuda", "env_device": env_device, "share_weights": False} | features(algorithm)
    updates = create(algorithm, tmp_path, env=env, **settings).run(quiet=True).algorithm.updates
    resumed = Trainer.load(tmp_path, steps=96).run(quiet=True)
    assert resumed.algorithm.updates > updates
    assert all(parameter.is_cuda for parameter in resumed.algorithm.parameters())
    assert len(resumed.evaluate(4)) == 4
