"""Schedules, checked against runs that were given the value directly."""

import dataclasses

import pytest
import torch
from test_algorithm_features import assert_resumes_exactly, create, logged, weights
from tiny_runs import RUNS, files, tiny  # noqa: F401

from rl_trainers import RunError
from rl_trainers.config import settings
from rl_trainers.config.changes import OnResume, on_resume
from rl_trainers.config.schedules import _AT_START, _COUNTS

# Switching one of these on needs another env, or switches other settings off.
LEFT_OFF = ("hindsight", "kl_target", "max_alpha", "target_score", "min_delta", "cost_limit")


def schedulable(trainer):
    """Each setting that takes a schedule, with a value at which it has an effect, and a higher one."""
    values, found = dataclasses.asdict(trainer.config), {}

    def valid(name, value):
        try:
            config = settings.validate(trainer.name, type(trainer.config), values | {name: value}, {})
        except RunError:
            return False
        return type(getattr(config, name)) is type(value)

    for name, value in values.copy().items():
        if name in _COUNTS:
            # In training on a text dataset, epochs is another way to give steps, and is unset.
            found |= {name: (value, value + 1)} if value else {}
        elif name in _AT_START or on_resume(type(trainer.config), name) is OnResume.FIXED:
            continue
        elif (value or name not in LEFT_OFF) and isinstance(value, float | None):
            value = value if value and value != 1 else 0.5
            if higher := [each for each in (value + 1, (value + 1) / 2) if valid(name, each)]:
                found[name], values[name] = (value, higher[0]), value
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_schedule_that_holds_a_value_while_learning_equals_the_setting(name, tiny):  # noqa: F811
    trainer, more = tiny(name), {"schedules": {}}
    found, config = schedulable(trainer), trainer.config
    if name == "cql.discrete":  # It is Q-learning, and refuses these.
        found = {
            key: each for key, each in found.items() if key not in ("actor_lr", "critic_lr", "min_alpha")
        }
    if hasattr(config, "n_step") and name != "fqe":
        more["n_step"] = 2
    assert "lr" in found
    assert "gamma" in found or not hasattr(config, "gamma")
    plain = more | {setting: value for setting, (value, _) in found.items()}
    constant = {setting: {0: value} for setting, (value, _) in found.items()}
    # A run is built for the highest values, so these have to move before it learns.
    moved = {setting: {10**6: value, 10**7: higher} for setting, (value, higher) in found.items()}
    expected = weights(tiny(name, **plain).run(quiet=True))
    for schedules in (constant, moved):
        scheduled = tiny(name, **plain | {"schedules": schedules}).run(quiet=True)
        torch.testing.assert_close(weights(scheduled), expected, atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", ["c51", "td3", "sac"])
def test_a_captured_run_follows_schedules_that_move_during_the_warm_up(algorithm, tmp_path):
    values = {"gamma": 0.5, "tau": 0.2, "lr": 0.01, "updates_per_step": 0.25}
    more = {"env": "CartPole-v1", "n_step": 3, "warmup_steps": 32, "steps": 64}
    schedules = {name: {0: 0.99, 16: value} for name, value in values.items()}
    plain = create(algorithm, tmp_path / "plain", **more | values).run(quiet=True)
    scheduled = create(algorithm, tmp_path / "scheduled", **more, schedules=schedules).run(quiet=True)
    # A recording takes a scheduled number as a float32 tensor, and so rounds differently.
    torch.testing.assert_close(weights(scheduled), weights(plain), atol=1e-5, rtol=0)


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
