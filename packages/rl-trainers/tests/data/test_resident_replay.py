"""The replay of a run that lives on a GPU, made to serve a run on the CPU. Its code is the same there."""

import pytest
import torch

from rl_buffers import ReplayBuffer
from rl_trainers import Trainer
from rl_trainers.data.resident import ResidentReplay

SMALL = {"env": "native/CartPole-v1", "num_envs": 2, "rollout_steps": 2, "hidden": [4], "batch_size": 4}
SMALL |= {"steps": 64, "warmup_steps": 8, "updates_per_step": 0.5, "n_step": 3, "buffer_size": 22}


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_run_resumes_exactly_from_an_ordinary_buffer_file(monkeypatch, tmp_path, prioritized):
    monkeypatch.setattr(ResidentReplay, "serves", staticmethod(lambda agent: True))
    whole, parted = (
        Trainer.create("dqn", out=tmp_path / name, prioritized=prioritized, **SMALL) for name in "ab"
    )
    parted.run(12, quiet=True).run(48, quiet=True)
    runs = whole.run(quiet=True), Trainer.load(parted.path).run(quiet=True)
    torch.testing.assert_close(*(run.policy().state_dict() for run in runs), rtol=0, atol=0)
    saved = [ReplayBuffer.load(run.path / "checkpoint/64/replay.rlb").get() for run in runs]
    assert saved[0]["index"].tolist() == list(range(42, 64))
    assert (saved[0] == saved[1]).all()
