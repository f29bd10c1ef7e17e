"""An imported model gives the actions that Stable-Baselines3 gives with it, and trains on."""

import base64
import json
import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import rl

from rl_trainers import Trainer

sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

BOX, WIDE = spaces.Box(-3, 3, (4,)), spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict([("z", BOX), ("a", spaces.Discrete(3)), ("m", spaces.MultiDiscrete([2, 3]))])
UNLIKE = {"net_arch": {"pi": [8, 4], "vf": [6, 6]}, "activation_fn": torch.nn.ELU}


class Random(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, np.random.rand() < 0.2, False, {}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a model with random weights. `rl import` then finds its env as ENV."""
    monkeypatch.chdir(tmp_path)

    def save(algorithm, seen=BOX, taken=WIDE, policy="MlpPolicy", normalize=False, **options):
        monkeypatch.setattr(Random, "observation_space", seen, raising=False)
        monkeypatch.setattr(Random, "action_space", taken, raising=False)
        env = vec_env.DummyVecEnv([Random])
        env = vec_env.VecNormalize(env) if normalize else env
        options |= (
            {"n_steps": 8} if algorithm in ("PPO", "A2C") else {"buffer_size": 64, "learning_starts": 12}
        )
        options |= {} if algorithm == "A2C" else {"batch_size": 8}
        model = getattr(sb3, algorithm)(policy, env, seed=0, **options).learn(16)
        with torch.no_grad():
            for weight in model.policy.parameters():
                weight.add_(torch.randn_like(weight) * 0.3 / weight[0].numel() ** 0.5)
        model.save("model")
        return model

    return save


def imported(*words):
    return rl("import", "model.zip", "--env", f"{__name__}:Random", "--out", "run", *words)


def observations():
    Random.observation_space.seed(0)
    return [Random.observation_space.sample() for _ in range(20)]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {}),
        ("PPO", {"seen": MIXED, "policy": "MultiInputPolicy", "policy_kwargs": UNLIKE}),
        (
            "PPO",
            {"taken": spaces.MultiDiscrete([3, 2]), "policy_kwargs": {"net_arch": {"pi": [8], "vf": []}}},
        ),
        ("PPO", {"seen": spaces.Discrete(7), "taken": spaces.MultiBinary(3)}),
        ("PPO", {"use_sde": True, "learning_rate": lambda left: 1e-3 * left}),
        ("PPO", {"seen": PICTURE, "taken": spaces.Discrete(4), "policy": "CnnPolicy"}),
        ("A2C", {"seen": spaces.Box(0, 255, (6, 7, 3), np.uint8)}),
        ("A2C", {"seen": spaces.Dict(view=PICTURE, arm=BOX), "policy": "MultiInputPolicy"}),
        ("DQN", {"taken": spaces.Discrete(5), "seen": spaces.Box(-1, 1, (5, 5, 5))}),
        (
            "SAC",
            {"seen": MIXED, "policy": "MultiInputPolicy", "policy_kwargs": {"net_arch": [8], "n_critics": 3}},
        ),
        ("SAC", {"use_sde": True, "train_freq": 2, "policy_kwargs": {"net_arch": [8, 8]}}),
        ("TD3", {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [12]}}}),
    ],
)
def test_the_run_gives_the_models_actions_and_trains_on(algorithm, options, saved, capsys):
    model = saved(algorithm, **options)
    assert imported() == 0, capsys.readouterr().err
    trainer = Trainer.load("run")
    for seen in observations():
        np.testing.assert_allclose(
            trainer.predict(seen)[0], model.predict(seen, deterministic=True)[0], atol=1e-4
        )
    assert rl("resume", "run", "--steps", 24) == 0, capsys.readouterr().err
    assert Trainer.load("run").algorithm.updates > 0


def test_critics_the_temperature_and_the_settings_come_along(saved):
    model = saved("SAC", gamma=0.9, train_freq=4, gradient_steps=2, policy_kwargs={"net_arch": [8]})
    assert imported("--tau", 0.1) == 0
    trainer = Trainer.load("run")
    config, seen, taken = trainer.config, torch.randn(5, 4), torch.rand(5, 2)
    assert (config.gamma, config.rollout_steps, config.updates_per_step, config.tau) == (0.9, 4, 0.5, 0.1)
    assert config.alpha == pytest.approx(model.log_ent_coef.exp().item())
    torch.testing.assert_close(
        trainer.algorithm.loss.critic(seen, taken), torch.stack(model.critic(seen, taken))
    )


def test_statistics_are_needed_and_unpickled_only_on_request(saved, capsys):
    model = saved("PPO", normalize=True)
    (env := model.get_vec_normalize_env()).save("statistics.pkl")
    for words in ([], ["--vec-normalize", "statistics.pkl"]):
        assert imported(*words) == 1
        assert "--unpickle" in capsys.readouterr().err
    assert imported("--vec-normalize", "statistics.pkl", "--unpickle") == 0
    trainer = Trainer.load("run")
    for seen in observations():
        expected = model.predict(env.normalize_obs(seen), deterministic=True)[0]
        np.testing.assert_allclose(trainer.predict(seen)[0], expected, atol=1e-4)


class Marker:
    def __reduce__(self):
        return open, ("marker", "w")


def test_no_pickle_in_the_model_is_loaded(saved, tmp_path):
    saved("PPO")
    with zipfile.ZipFile("model.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(files["data"])
    for value in data.values():
        if isinstance(value, dict) and ":serialized:" in value:
            value[":serialized:"] = base64.b64encode(pickle.dumps(Marker())).decode()
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, content in (files | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)
    assert imported() == 0
    assert not (tmp_path / "marker").exists()


def test_another_env_and_another_file_are_refused_by_name(saved, capsys, tmp_path):
    saved("SAC", seen=spaces.Box(-1, 1, (3,)), taken=spaces.Box(-1, 1, (1,)))
    for env, cause in [("Pendulum-v1", "bounds"), ("MountainCarContinuous-v0", "reads 3 numbers, not 2")]:
        assert rl("import", "model", "--env", env, "--out", "run") == 1
        assert cause in capsys.readouterr().err
    (tmp_path / "model.zip").write_text("no zip")
    assert imported() == 1
    assert "no model that Stable-Baselines3 saved" in capsys.readouterr().err
