"""The NumPy shortcuts give what torch gives, and step aside for all that they do not recognise."""

import copy

import pytest
import torch
from test_algorithm_features import create, logged, weights

import rl_envs
from rl_objectives.functional import policy
from rl_trainers import trainer
from rl_trainers.algorithms.ppo import PPO
from rl_trainers.fused import fuse
from rl_trainers.fused import ppo as fused_ppo
from rl_trainers.fused.acting import FusedPolicy
from rl_trainers.fused.wide import WideDense

FUSED = {
    "choice": {"env": "CartPole-v1", "env_options": {"max_episode_steps": 6}, "hidden": [8, 5]},
    "masked": {"env_options": {"masked": True, "observation": "dict"}, "entropy_coef": 0.1},
    "normal": {"env": "Hopper-v5", "entropy_coef": 0.1, "log_std": -0.5, "activation": "relu"},
    "linear": {"env": "Pendulum-v1", "hidden": [], "max_grad_norm": None, "normalize_observations": False},
    "uneven parts": {"env": "Blackjack-v1", "minibatch_size": 5, "curiosity": 0.1, "shared_trunk": False},
}


def shortcuts(algorithm):
    return isinstance(algorithm.behaviour, FusedPolicy), "learn" in vars(algorithm)


def assert_same_without_shortcuts(algorithm, folder, monkeypatch, **settings):
    fused = create(algorithm, folder / "fused", **settings).run(quiet=True)
    monkeypatch.setattr(trainer, "fuse", lambda algorithm: None)
    plain = create(algorithm, folder / "plain", **settings).run(quiet=True)
    assert shortcuts(fused.algorithm) == (True, True)
    assert shortcuts(plain.algorithm) == (False, False)
    torch.testing.assert_close(weights(fused), weights(plain), atol=1e-4, rtol=1e-3)
    for ours, theirs in zip(logged(fused), logged(plain), strict=True):
        numbers = [{name: float(text or 0) for name, text in row.items()} for row in (ours, theirs)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-3, abs=1e-4)
    return logged(plain)


@pytest.mark.parametrize("case", FUSED)
def test_fused_ppo_has_the_weights_and_metrics_of_the_plain_one(case, tmp_path, monkeypatch):
    settings = FUSED[case] | {"lr": 0.01, "clip": 0.02, "epochs": 3}
    rows = assert_same_without_shortcuts("ppo", tmp_path, monkeypatch, **settings)
    assert any(float(row["clip_fraction"]) > 0 for row in rows)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Hopper-v5", "hidden": [8, 5], "max_grad_norm": 0.5},
        {"env": "Pendulum-v1", "prioritized": True, "n_step": 2, "critics": 3, "target_entropy": 0.5},
        {
            "env_options": {"action": "continuous"},
            "learn_alpha": False,
            "policy_delay": 2,
            "activation": "tanh",
        },
    ],
)
def test_fused_sac_has_the_weights_and_metrics_of_the_plain_one(settings, tmp_path, monkeypatch):
    rows = assert_same_without_shortcuts("sac", tmp_path, monkeypatch, lr=0.01, steps=96, **settings)
    assert rows[-1]["updates"] == "10"


@pytest.mark.parametrize("processor", ["Intel Xeon", "AMD EPYC"])
def test_wide_networks_give_the_same_on_either_library_s_kernels(processor, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor})
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    settings = {"env": "Pendulum-v1", "hidden": [128, 128]}
    step = create("sac", tmp_path / "built", **settings).algorithm.learn
    assert isinstance(step._critic, WideDense) == ("Intel" in processor)
    assert_same_without_shortcuts("sac", tmp_path, monkeypatch, **settings)


def test_both_paths_cap_a_ratio_alike():
    assert fused_ppo._MAX_LOG_RATIO == policy._MAX_LOG_RATIO


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"activation": "gelu"}, (False, False)),
        ({"precision": "bfloat16"}, (False, False)),
        ({"env_options": {"action": "hybrid"}}, (False, False)),
        ({"env_options": {"observation": "pixels"}}, (True, False)),
        ({"memory": "gru"}, (True, False)),
        ({"optimizer": "sgd"}, (True, False)),
        ({"value_clip": 0.2}, (True, False)),
    ],
)
def test_what_is_not_recognised_is_left_to_torch(settings, expected, tmp_path):
    assert shortcuts(create("ppo", tmp_path, **settings).algorithm) == expected


def test_a_subclass_keeps_its_own_step(tmp_path):
    class Mine(PPO):
        def step(self, batch):
            return super().step(batch)

    algorithm = Mine(create("ppo", tmp_path).config)
    fuse(algorithm)
    assert shortcuts(algorithm) == (True, False)


def test_a_copy_of_a_fused_policy_acts_with_its_own_weights(tmp_path):
    original = create("ppo", tmp_path, env="CartPole-v1").algorithm.behaviour
    env = rl_envs.make("CartPole-v1", num_envs=32, seed=0)
    env.rollout(1, original)
    twin = copy.deepcopy(original)
    twin.actor.network.layers[-1].bias.data.copy_(torch.tensor([-50.0, 50.0]))
    assert env.rollout(1, twin)["action"].all()
    assert not env.rollout(1, original)["action"].all()
