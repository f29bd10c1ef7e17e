"""Schedules, checked against runs that were given the value directly."""

import dataclasses

import pytest
import torch
from test_algorithm_features import assert_resumes_exactly, create, logged, weights

from rl_trainers import RunError
from rl_trainers.config.schedules import _AT_START

CONTINUOUS = {"env_options": {"action": "hybrid"}, "curiosity": 0.1, "max_grad_norm": 0.1}
REPLAY = {"prioritized": True, "n_step": 2}
RUNS = {
    "ppo": CONTINUOUS | {"entropy_coef": 0.1, "value_clip": 0.01, "reward_clip": 0.5, "lr_decay_steps": 99},
    "impala": CONTINUOUS,
    "c51": REPLAY | {"epsilon_steps": 30},
    "td3": CONTINUOUS | REPLAY,
    "sac": CONTINUOUS | {"target_entropy": -1.0},
    "mappo": {"env": "probe/TwoStep", "epochs": 2, "entropy_coef": 0.1},
}


def flat_then_higher(value):
    """The run is built for the highest value, and has to be brought down to `value`."""
    return {
        0: value,
        10**6: value,
        10**7: value + 1 if isinstance(value, int) else (value + 1) / 2 + value * (value >= 1),
    }


@pytest.mark.parametrize("algorithm", RUNS)
def test_every_real_setting_on_a_flat_schedule_equals_the_setting(algorithm, tmp_path):
    run = create if algorithm != "mappo" else create_team
    direct = run(algorithm, tmp_path / "direct", **RUNS[algorithm]).run(quiet=True)
    values = dataclasses.asdict(direct.config)
    names = [name for name, value in values.items() if isinstance(value, float) and name not in _AT_START]
    names += [name for name in ("epochs", "policy_delay") if name in values]
    schedules = {name: flat_then_higher(values[name]) for name in names if values[name] not in (0, 1.0)}
    assert len(schedules) > 5
    scheduled = run(algorithm, tmp_path / "scheduled", **RUNS[algorithm], schedules=schedules).run(quiet=True)
    torch.testing.assert_close(weights(scheduled), weights(direct), atol=0, rtol=0)


def create_team(algorithm, folder, **settings):
    from rl_trainers import Trainer

    return Trainer.create(algorithm, out=folder, num_envs=4, rollout_steps=4, steps=48, **settings)


def test_values_are_joined_by_straight_lines_and_logged(tmp_path):
    schedules = {"entropy_coef": {16: 0.4, 48: 0}, "epochs": {0: 1, 32: 3}}
    trainer = create("ppo", tmp_path, steps=80, schedules=schedules).run(quiet=True)
    assert [float(row["entropy_coef"]) for row in logged(trainer)] == [0.4, 0.4, 0.2, 0, 0]
    assert [int(row["updates"]) for row in logged(trainer)] == [2, 6, 12, 18, 24]


def test_a_scheduled_run_resumes_exactly_also_in_the_same_object(tmp_path):
    schedules = {"lr": {0: 0.01, 128: 0.001}, "gamma": {0: 0.5, 100: 0.9}}
    assert_resumes_exactly("dqn", tmp_path, schedules=schedules)
    whole = create("dqn", tmp_path / "a", schedules=schedules).run(96, quiet=True)
    parts = create("dqn", tmp_path / "b", schedules=schedules).run(48, quiet=True).run(96, quiet=True)
    torch.testing.assert_close(weights(parts), weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"entropy_cof": {0: 1}}, "entropy_coef"),
        ({"gamma": {0: 0.9, 10: 1.5}}, "gamma in schedules is 1.5"),
        ({"gamma": {}}, "is empty"),
        ({"num_envs": {0: 4, 10: 8}}, "fixed when a run starts"),
        ({"log_std": {0: 0, 10: -1}}, "fixed when a run starts"),
    ],
)
def test_a_bad_schedule_is_named_before_a_folder_is_made(schedules, message, tmp_path):
    with pytest.raises(RunError, match=message):
        create("ppo", tmp_path / "run", schedules=schedules)
    assert not (tmp_path / "run").exists()


def test_exploration_cannot_be_scheduled_in_workers(tmp_path):
    settings = {"env": "Pendulum-v1", "workers": 1, "schedules": {"noise_scale": {0: 0.5, 10: 0.1}}}
    with pytest.raises(RunError, match="cannot reach workers"):
        create("ddpg", tmp_path, **settings).run(quiet=True)
