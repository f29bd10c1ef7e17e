"""The search and AlphaZero with the network, the trees, or both on a GPU."""

import statistics

import pytest
import torch
from test_alphazero_runs import create, learn

import rl_envs
from rl_collectors import EXP3, MCTS, PUCT, UCB1, UCB1Tuned
from rl_trainers import Trainer

pytestmark = pytest.mark.cuda
DEVICES = pytest.mark.parametrize(
    ("device", "env_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
)


@pytest.mark.parametrize("score", [PUCT(), UCB1(), UCB1Tuned(), EXP3(0.3)], ids=repr)
def test_a_search_on_the_gpu_takes_the_win(score):
    env = rl_envs.make("native/TicTacToe", 16, device="cuda")
    state = env.reset()
    for move in (0, 3, 1, 4, 8):
        _, state = env.step(state.set("action", torch.full((16,), move, device="cuda")))
    action = MCTS(env, simulations=300, score=score, value_range=(-1, 1))(state)["action"]
    assert action.is_cuda
    # Playouts are random, and so are the choices of EXP3.
    assert action.tolist().count(5) >= 12


@DEVICES
@pytest.mark.cuda(real=True)
def test_self_play_learns(device, env_device, tmp_path):
    assert statistics.fmean(learn(tmp_path, device=device, env_device=env_device).evaluate(400)) > 0.5


@DEVICES
def test_a_search_of_hidden_state_resumes(device, env_device, tmp_path):
    settings = {"env": "native/CartPole-v1", "device": device, "env_device": env_device}
    updates = create(tmp_path, **settings).run(quiet=True).algorithm.updates
    resumed = Trainer.load(tmp_path, steps=64).run(quiet=True)
    assert resumed.algorithm.updates == 2 * updates
    assert len(resumed.evaluate(4)) == 4
