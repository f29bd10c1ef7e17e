"""Every algorithm on a GPU, with the env and the buffer on either side."""

import statistics

import pytest
import torch
from feature_table import ENV_ALGORITHMS, replays
from test_algorithm_features import create, everything, weights

from rl_trainers import Trainer, train

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("data_device", ["cpu", "cuda"])
@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_all_features_train_resume_and_load_on_the_cpu(algorithm, data_device, tmp_path):
    devices = {"device": "cuda", "env_device": data_device}
    if replays(algorithm):
        devices["buffer_device"] = data_device
    first = weights(create(algorithm, tmp_path, **everything(algorithm), **devices).run(quiet=True))
    resumed = Trainer.load(tmp_path, steps=128).run(quiet=True)
    assert all(parameter.is_cuda for parameter in resumed.algorithm.parameters())
    assert any(not torch.equal(value, first[name]) for name, value in weights(resumed).items())
    assert len(Trainer.load(tmp_path, device="cpu").evaluate(3)) == 3


@pytest.mark.cuda(real=True)
@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_replay_algorithms_learn_in_graphs(algorithm, tmp_path):
    settings = {"env": "native/Pendulum-v1", "device": "cuda", "compile": True, "prioritized": True}
    assert statistics.fmean(train(algorithm, out=tmp_path, quiet=True, **settings).evaluate(20)) > -400


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.cuda(real=True)
def test_ppo_learns_on_the_device(precision, tmp_path):
    settings = {"env": "native/CartPole-v1", "device": "cuda", "compile": True, "precision": precision}
    trainer = train("ppo", out=tmp_path, steps=40_000, quiet=True, **settings)
    assert statistics.fmean(trainer.evaluate(20)) > 200
