"""AlphaZero as a run: its targets, learning, exact resume, evaluation and refusals."""

import csv
import statistics

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rl_envs
from rl_envs.native.boards import InARow
from rl_trainers import RunError, Trainer
from rl_trainers.cli import main
from rl_trainers.data.searched import value_targets


def create(folder, env="native/TicTacToe", **settings):
    small = {"num_envs": 4, "rollout_steps": 4, "steps": 32, "hidden": [8], "log_every": 16, "simulations": 3}
    replay = {"batch_size": 16, "updates_per_step": 0.125, "buffer_size": 40, "eval_max_steps": 10}
    return Trainer.create("alphazero", out=folder, env=env, **small | replay | settings)


def logged(trainer):
    with open(trainer.path / "metrics.csv", newline="") as file:
        return [{k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("lmbda", "expected"),
    [(1, [-0.25, 0.5, 1, -10, -13]), (0, [-1, 1.5, 1, -10, -13]), (0.5, [-0.75, 1, 1, -10, -13])],
)
def test_targets_change_sign_with_the_mover_and_stop_with_the_game(lmbda, expected):
    # Player 1 moves twice and wins. Then a game is cut by time, and another by the rollout's end.
    outcome = {
        "player": [1, 1, 0, 1, 1],
        "reward": [0.0, 0, 1, 0, 2],
        "terminated": [False, False, True, False, False],
        "truncated": [False, False, False, True, False],
        "done": [False, False, True, True, False],
    }
    steps = {"player": [0, 1, 1, 0, 0], "search_value": [1.0, 2, 3, 4, 5]}
    rollout = TensorDict({key: torch.tensor(value) for key, value in steps.items()}, [5])
    rollout["next"] = {key: torch.tensor(value) for key, value in outcome.items()}
    following = torch.tensor([[torch.nan, torch.nan, torch.nan, 20, 30]])
    assert value_targets(rollout[None], following, gamma=0.5, lmbda=lmbda).tolist() == [expected]


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_every": 32, "eval_episodes": 1, "eval_simulations": 0, "lr_decay_steps": 100},
        {"env": "native/ConnectFour", "score": "exp3", "exploration": 0.5, "precision": "bfloat16"},
        {"env": "native/CartPole-v1", "score": "ucb1-tuned", "normalize_observations": True},
        {"env": "probe/Cue", "env_options": {"observation": "dict", "masked": True}, "score": "ucb1"},
    ],
    ids=lambda settings: settings.get("env", "native/TicTacToe"),
)
def test_resumes_bit_for_bit(settings, tmp_path):
    whole = create(tmp_path / "whole", steps=64, **settings).run(quiet=True)
    half = create(tmp_path / "parts", **settings).run(quiet=True)
    half.evaluate(1)
    parts = Trainer.load(tmp_path / "parts", steps=64).run(quiet=True)
    assert_close(parts.algorithm.state_dict(), whole.algorithm.state_dict(), atol=0, rtol=0)
    assert logged(parts) == logged(whole)
    assert {"actor_loss", "critic_loss", "search_entropy"} <= logged(parts)[-1].keys()
    pairs = zip(half.policy().parameters(), parts.policy().parameters(), strict=True)
    assert not any(torch.equal(old, new) for old, new in pairs)


def learn(folder, **settings):
    """The network alone is evaluated, since the search would play well without learning."""
    quick = {
        "num_envs": 256,
        "steps": 8192,
        "simulations": 12,
        "hidden": [64],
        "lr": 1e-2,
        "log_every": 10**6,
    }
    quick |= {"batch_size": 128, "updates_per_step": 0.02, "buffer_size": 4096, "eval_simulations": 0}
    return create(folder, **quick | settings).run(quiet=True)


def test_self_play_teaches_the_network_both_seats(tmp_path):
    returns = learn(tmp_path).evaluate(400)
    # Random play gets 0.3 in the first seat and -0.3 in the second.
    assert statistics.fmean(returns[:200]) > 0.8
    assert statistics.fmean(returns[200:]) > 0.4


def test_one_player_learns_from_a_search_of_hidden_state(tmp_path):
    trainer = learn(tmp_path, env="native/Catch", env_options={"size": 4, "scale": 1}, steps=4096)
    assert statistics.fmean(trainer.evaluate(50)) == 1


def test_the_saved_policy_searches_without_exploring(tmp_path):
    create(tmp_path, eval_simulations=5).run(quiet=True)
    rollout = rl_envs.make("native/TicTacToe", 8).rollout(3, Trainer.load(tmp_path).policy().train())
    assert (rollout["action"] == rollout["action"][0]).all()
    assert_close(rollout["search_policy"] * 5, (rollout["search_policy"] * 5).round())


@pytest.mark.parametrize(("words", "expected"), [(["-2", "2"], (-2, 2)), (["null"], None)])
def test_the_value_range_is_typed_like_any_list(words, expected, tmp_path):
    flags = ["--env", "native/TicTacToe", "--steps", "0", "--out", str(tmp_path), "--value-range", *words]
    assert main(["train", "alphazero", *flags]) == 0
    assert Trainer.load(tmp_path).config.value_range == expected


def test_a_game_that_is_not_zero_sum_is_refused(tmp_path, monkeypatch):
    transition = InARow.transition

    def generous(self, state, action):
        return transition(self, state, action) | {"agent_reward": torch.ones(len(action), 2)}

    monkeypatch.setattr(InARow, "transition", generous)
    with pytest.raises(RunError, match="do not sum to 0"):
        create(tmp_path).run(quiet=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "Cannot search CartPole-v1.*native envs"),
        ({"env": "native/Pendulum-v1"}, "one categorical action"),
        ({"env": "probe/TwoStep"}, "act at once"),
        ({"memory": "gru"}, "cannot use memory"),
        ({"reward_clip": 1}, "cannot use reward_clip"),
        ({"value_range": [1, -1]}, "value_range is"),
        ({"score": "exp3", "exploration": 2}, "by exp3.*at most 1"),
        ({"simulations": 10**6}, "the limit"),
    ],
)
def test_refusals_name_their_cause_and_leave_no_folder(settings, message, tmp_path):
    with pytest.raises(RunError, match=message):
        create(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
