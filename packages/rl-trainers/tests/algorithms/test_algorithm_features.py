"""Every algorithm with every feature, alone and all at once, and exact resumption."""

import csv
from pathlib import Path

import pytest
import torch
from feature_table import ENV_ALGORITHMS, FEATURES, REFUSED, family, markdown, replays

import rl_envs
from rl_trainers import RunError, Trainer

SMALL = {"env": "probe/Cue", "num_envs": 4, "rollout_steps": 4, "steps": 48, "hidden": [8], "log_every": 16}
MEMORY = {"memory_size": 8, "sequence_length": 4}
REPLAY = {"warmup_steps": 16, "batch_size": 16, "updates_per_step": 0.125, "buffer_size": 40}
OWN = {
    "ppo": {"epochs": 2, "minibatch_size": 8},
    "pqn": {"epochs": 2, "minibatch_size": 8},
    "impala": {"workers": 0, "sync": True},
    "redq": {"policy_delay": 2},
}


def create(algorithm, folder, **more):
    settings = SMALL | MEMORY | (REPLAY if replays(algorithm) else {}) | OWN.get(algorithm, {})
    return Trainer.create(algorithm, out=folder, **(settings | more))


def weights(trainer):
    return {name: value.clone() for name, value in trainer.algorithm.state_dict().items()}


def logged(trainer):
    with open(trainer.path / "metrics.csv", newline="") as file:
        return [{k: v for k, v in row.items() if not k.endswith("_seconds")} for row in csv.DictReader(file)]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_a_feature_trains_every_weight_or_is_refused(algorithm, feature, tmp_path):
    if reason := REFUSED[family(algorithm)].get(feature):
        with pytest.raises(RunError, match=reason):
            create(algorithm, tmp_path, **FEATURES[feature])
        return
    trainer = create(algorithm, tmp_path, **FEATURES[feature])
    before = trainer.policy()
    after = trainer.run(quiet=True).policy()
    pairs = zip(before.named_parameters(), after.parameters(), strict=True)
    assert [name for (name, old), new in pairs if torch.equal(old, new) and "weight" in name] == []
    env = rl_envs.make(trainer.config.env, num_envs=3, seed=0, **trainer.config.env_options)
    assert env.action_spec.is_in(env.rollout(5, after)["action"])


def everything(algorithm):
    action = "multi-discrete" if family(algorithm).startswith("q") else "hybrid"
    options = {"action": action, "observation": "pixels", "masked": True, "delay": 2}
    settings = {"env_options": options, "memory": "lstm", "curiosity": 0.1, "lr_decay_steps": 200}
    if family(algorithm) == "on-policy":
        return settings | {"shared_trunk": False}
    return settings | ({"prioritized": True, "n_step": 2, "burn_in": 2} if replays(algorithm) else {})


def assert_resumes_exactly(algorithm, folder, **settings):
    whole = create(algorithm, folder / "whole", **settings | {"steps": 128, "eval_every": 0}).run(quiet=True)
    half = create(algorithm, folder / "parts", **settings | {"steps": 64}).run(quiet=True)
    midway = weights(half)
    half.evaluate(2)
    torch.manual_seed(123)
    parts = Trainer.load(folder / "parts", steps=128).run(quiet=True)
    torch.testing.assert_close(weights(parts), weights(whole), atol=0, rtol=0)
    assert logged(parts) == logged(whole)
    assert any(not torch.equal(value, midway[name]) for name, value in weights(parts).items())


@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_all_features_at_once_resume_bit_for_bit(algorithm, tmp_path):
    assert_resumes_exactly(algorithm, tmp_path, **everything(algorithm))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"env": "Hopper-v5", "kl_target": 0.01, "value_clip": 0.2}),
        ("ppo", {"env": "Blackjack-v1"}),
        ("ppo", {"env": "CartPole-v1", "workers": 1}),
        ("dqn", {"env": "Taxi-v4", "dueling": True}),
        ("dqn", {"env": "probe/BitFlip", "hindsight": 0.8, "n_step": 2, "prioritized": True}),
        ("ddpg", {"env": "Pendulum-v1", "noise": "ornstein-uhlenbeck", "normalize_observations": True}),
    ],
)
def test_other_envs_and_options_resume_bit_for_bit(algorithm, settings, tmp_path):
    assert_resumes_exactly(algorithm, tmp_path, **settings)


@pytest.mark.parametrize("algorithm", ["impala", "sac"])
def test_asynchronous_workers_train_and_resume(algorithm, tmp_path):
    trainer = create(algorithm, tmp_path, env="CartPole-v1", workers=2, sync=False).run(quiet=True)
    updates = trainer.algorithm.updates
    assert updates == {"impala": 6, "sac": 4}[algorithm]
    resumed = Trainer.load(tmp_path, steps=96).run(quiet=True)
    assert (resumed.steps, resumed.algorithm.updates) == (96, updates + 6)


def test_the_manual_shows_this_table():
    assert markdown() in (Path(__file__).parents[4] / "docs" / "algorithms.md").read_text(encoding="utf-8")
