"""Dreamer on a GPU, with the env and the buffer on either side."""

import statistics

import pytest
import torch
from test_algorithm_features import weights
from test_dreamer import EVERYTHING, create

from rl_trainers import Trainer, train

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("data_device", ["cpu", "cuda"])
def test_dreamer_trains_resumes_and_loads_on_the_cpu(data_device, tmp_path):
    devices = {"device": "cuda", "env_device": data_device, "buffer_device": data_device}
    first = weights(create(tmp_path, env_options=EVERYTHING, **devices).run(quiet=True))
    resumed = Trainer.load(tmp_path, steps=48).run(quiet=True)
    assert all(parameter.is_cuda for parameter in resumed.algorithm.parameters())
    assert any(not torch.equal(value, first[name]) for name, value in weights(resumed).items())
    assert len(Trainer.load(tmp_path, device="cpu").evaluate(3)) == 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.cuda(real=True)
def test_dreamer_learns_from_pixels_on_the_device(precision, tmp_path):
    trainer = train(
        "dreamer", env="native/Catch", device="cuda", precision=precision, out=tmp_path, quiet=True
    )
    assert statistics.fmean(trainer.evaluate(100)) > 0.5
