"""Evolution and sweeps open thousands of runs in one process, so a run must leave nothing behind."""

import gc

import pytest
from torch import nn

from rl_buffers import ReplayBuffer
from rl_envs import Env
from rl_trainers import Trainer, train

REPLAY = {"warmup_steps": 16, "batch_size": 8, "buffer_size": 256}


def alive():
    while gc.collect():
        pass
    return sum(issubclass(type(each), Env | ReplayBuffer | nn.Module) for each in gc.get_objects())


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "Pendulum-v1", {"rollout_steps": 8}),
        ("ppo", "native/CartPole-v1", {"rollout_steps": 8, "memory": "gru", "sequence_length": 4}),
        ("dqn", "CartPole-v1", REPLAY | {"prioritized": True}),
        ("sac", "native/Pendulum-v1", REPLAY),
        ("qmix", "probe/TwoStep", REPLAY),
    ],
)
def test_a_run_that_is_dropped_frees_its_envs_buffer_and_networks(algorithm, env, settings, tmp_path):
    before = alive()
    train(algorithm, env=env, num_envs=2, hidden=[8], steps=64, out=tmp_path, quiet=True, **settings)
    Trainer.load(tmp_path).run(128, quiet=True).evaluate(1)
    assert alive() <= before
