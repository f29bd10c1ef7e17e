"""The multi-agent algorithms as runs: they learn, resume exactly, log, evaluate and refuse."""

import csv
import statistics

import pytest
import torch
from torch.testing import assert_close

import rl_envs
from rl_trainers import RunError, Trainer

PPO, CRITICS, Q = ["ippo", "mappo"], ["iddpg", "maddpg", "matd3", "masac"], ["idqn", "vdn", "qmix"]


def create(algorithm, folder, **settings):
    small = {"num_envs": 4, "rollout_steps": 4, "steps": 48, "hidden": [8], "log_every": 16}
    memory = {"memory_size": 8, "sequence_length": 4}
    replay = {"warmup_steps": 16, "batch_size": 16, "updates_per_step": 0.125, "buffer_size": 40}
    own = {"epochs": 1, "minibatch_size": 8} if algorithm in PPO else replay
    return Trainer.create(algorithm, out=folder, **small | memory | own | settings)


def learn(algorithm, folder, updates, **settings):
    """A run of about `updates` gradient steps on much data."""
    quick = {"num_envs": 32, "hidden": [32], "lr": 1e-2, "log_every": 10**6}
    if algorithm in PPO:
        quick |= {"rollout_steps": 8, "epochs": 4, "minibatch_size": 256, "steps": 64 * updates}
    else:
        quick |= {"warmup_steps": 512, "batch_size": 128, "updates_per_step": 1 / 16, "buffer_size": 10**5}
        quick |= {"tau": 0.2, "steps": 512 + 16 * updates}
    return create(algorithm, folder, **quick | settings).run(quiet=True)


def logged(trainer):
    with open(trainer.path / "metrics.csv", newline="") as file:
        return [{k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)]


def assert_resumes_exactly(algorithm, folder, **settings):
    whole = create(algorithm, folder / "whole", **settings, steps=64).run(quiet=True)
    half = create(algorithm, folder / "parts", **settings, steps=32).run(quiet=True)
    half.evaluate(1)
    parts = Trainer.load(folder / "parts", steps=64).run(quiet=True)
    assert_close(parts.algorithm.state_dict(), whole.algorithm.state_dict(), atol=0, rtol=0)
    assert logged(parts) == logged(whole)
    pairs = zip(half.policy().named_parameters(), parts.policy().parameters(), strict=True)
    assert [name for (name, old), new in pairs if torch.equal(old, new) and "weight" in name] == []
    return parts


def features(algorithm):
    every = {"memory": "gru", "curiosity": 0.1, "normalize_observations": True, "lr_decay_steps": 200}
    return every if algorithm in PPO else every | {"prioritized": True, "n_step": 2, "burn_in": 1}


@pytest.mark.parametrize("algorithm", PPO + CRITICS + Q)
def test_unlike_groups_with_all_features_at_once_resume_bit_for_bit(algorithm, tmp_path):
    kinds = {"a": "discrete", "b": "multi-discrete" if algorithm in Q else "hybrid"}
    observation = "pixels" if algorithm in ("mappo", "qmix") else "dict"
    options = {"action": kinds, "observation": observation, "masked": True, "absent": True, "delay": 2}
    settings = {"env": "probe/TeamCue", "env_options": options, **features(algorithm)}
    for row in logged(assert_resumes_exactly(algorithm, tmp_path, **settings)):
        assert float(row["a/return"]) + float(row["b/return"]) == pytest.approx(float(row["return"]))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ippo", features("ippo")),
        ("idqn", features("idqn") | {"share_weights": False}),
        ("masac", {"centralized": False, "n_step": 2, "rollout_steps": 1, "warmup_steps": 0}),
    ],
)
def test_turn_based_play_resumes_bit_for_bit(algorithm, settings, tmp_path):
    assert_resumes_exactly(algorithm, tmp_path, env="native/TicTacToe", **settings)


@pytest.mark.parametrize("algorithm", PPO + CRITICS + Q)
def test_unlike_agents_learn_their_own_cues(algorithm, tmp_path):
    # Deterministic actors that choose through Gumbel-softmax can lock in an early choice at this pace.
    first = "continuous" if algorithm in ("iddpg", "maddpg", "matd3") else "discrete"
    options = {
        "action": {"a": first, "b": "multi-binary" if algorithm in Q else "continuous"},
        "absent": True,
    }
    own = {"alpha": 0.01} if algorithm == "masac" else {}
    updates = 100 if algorithm in CRITICS else 48
    trainer = learn(algorithm, tmp_path, updates, env="probe/TeamCue", env_options=options, **own)
    assert statistics.fmean(trainer.evaluate(48)) > 0.8  # Blind guesses get at most 0.5.


def test_each_agent_learns_to_remember_its_cue(tmp_path):
    options = {"delay": 1, "absent": True, "masked": True}
    memory = {"memory": "gru", "memory_size": 16, "sequence_length": 2}
    trainer = learn("vdn", tmp_path, 100, env="probe/TeamCue", env_options=options, **memory)
    assert statistics.fmean(trainer.evaluate(48)) > 0.9


@pytest.mark.parametrize(("algorithm", "expected"), [("qmix", 8), ("vdn", 7)])
def test_qmix_solves_the_two_step_game_and_vdn_does_not(algorithm, expected, tmp_path):
    assert learn(algorithm, tmp_path, 200, env="probe/TwoStep", epsilon_end=1).evaluate(1) == [expected]


@pytest.mark.parametrize(("n_step", "first"), [(1, 1.9), (3, 1.45)])
def test_the_values_of_agents_that_join_and_die_are_those_of_their_own_lives(n_step, first, tmp_path):
    # Play is random, so a return over more than one step finds only half of the second reward.
    settings = {"epsilon_end": 1, "gamma": 0.9, "agent_ids": False, "lr_decay_steps": 2500, "n_step": n_step}
    (member,) = learn("idqn", tmp_path, 150, env="probe/Relay", **settings).algorithm.members
    assert_close(member.loss.network(torch.eye(2)), torch.tensor([[0, first], [0, 1]]), atol=0.06, rtol=0)


def test_self_play_beats_random_players_from_either_seat(tmp_path):
    returns = learn("ippo", tmp_path, 300, env="native/TicTacToe", rollout_steps=16, lr=3e-3).evaluate(200)
    # Random play gets 0.3 from the first seat and -0.3 from the second.
    assert statistics.fmean(returns[:100]) > 0.6
    assert statistics.fmean(returns[100:]) > 0.1


def test_one_side_is_evaluated_against_random_others(tmp_path):
    options = {"action": {"a": "discrete", "b": "discrete"}, "agents": 1, "shared": True}
    trainer = learn("idqn", tmp_path, 60, env="probe/TeamCue", env_options=options, eval_side="b")
    # Its half of a reward to which it always contributes, and its partner a quarter of the time.
    returns = trainer.evaluate(200)
    assert set(returns) == {0.25, 0.5}
    assert statistics.fmean(returns) == pytest.approx(0.3125, abs=0.03)


def test_the_policy_of_an_agent_reads_only_its_own_observation(tmp_path):
    options = {"action": "continuous", "agents": 3}
    policy = create("mappo", tmp_path, env="probe/TeamCue", env_options=options, share_weights=False).policy()
    state = rl_envs.make("probe/TeamCue", 4, **options).reset()
    before = policy(state.clone())["action", "agent"]
    state["observation", "agent"][:, 1] += 1
    assert (policy(state)["action", "agent"] != before).any(-1).all(0).tolist() == [False, True, False]


def test_worker_processes_act_for_a_team(tmp_path):
    trainer = create("qmix", tmp_path, env="probe/Relay", workers=1, noisy=True).run(quiet=True)
    assert (trainer.steps, trainer.algorithm.updates) == (48, 4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("ippo", {"env": "probe/Cue"}, "has one agent"),
        ("mappo", {"env": "native/TicTacToe"}, "take turns"),
        ("qmix", {"env": "native/TicTacToe"}, "take turns"),
        (
            "vdn",
            {"env": "probe/TeamCue", "env_options": {"action": "hybrid"}},
            "agent has continuous actions",
        ),
        ("vdn", {"env": "probe/Relay", "team_reward": False}, "team_reward cannot be false"),
        ("maddpg", {"env": "probe/Relay", "hindsight": 0.5}, "cannot go with several agents"),
        ("ippo", {"env": "probe/Relay", "eval_side": "agents"}, "Did you mean 'agent'"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, message, tmp_path):
    with pytest.raises(RunError, match=message):
        create(algorithm, tmp_path, **settings)


def test_one_agent_algorithms_refuse_turn_based_play(tmp_path):
    with pytest.raises(RunError, match="Try ippo"):
        Trainer.create("ppo", out=tmp_path, env="native/TicTacToe")
