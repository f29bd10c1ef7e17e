"""The names of Stable-Baselines3 and CleanRL, and files in RL Zoo's form."""

import pytest

from rl_trainers import RunError, Trainer

ZOO = """
CartPole-v1: &small
  n_envs: 4
  n_timesteps: !!float 1e4
  policy: 'MlpPolicy'
  n_steps: 16
  batch_size: 32
  learning_rate: lin_0.002
  clip_range: lin_0.3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  frame_stack: 2
  callback: [my.Callback]
  policy_kwargs: "dict(activation_fn=nn.ReLU, ortho_init=False,
                       net_arch=dict(pi=[32], vf=[32]))"
Acrobot-v0:
  <<: *small
  n_envs: 2
"""
OFF_POLICY = """
CartPole-v1:
  n_timesteps: 20000
  policy: 'MlpPolicy'
  learning_starts: 1000
  train_freq: 256
  gradient_steps: 128
  target_update_interval: 10
  exploration_fraction: 0.2
"""


def config(tmp_path, algorithm, text=None, **settings):
    (file := tmp_path / "zoo.yml").write_text(text or "")
    return Trainer.create(
        algorithm, out=tmp_path / "run", config=file, **{"env": "CartPole-v1"} | settings
    ).config


def test_a_zoo_file_is_translated_and_what_is_not_is_named(tmp_path, caplog):
    found = config(tmp_path, "ppo", ZOO)
    expected = {"num_envs": 4, "steps": 10_000, "rollout_steps": 16, "minibatch_size": 32, "lr": 0.002}
    expected |= {"lr_decay_steps": 10_000, "lr_floor": 0, "hidden": (32,), "activation": "relu"}
    expected |= {"normalize_observations": True, "normalize_rewards": False}
    expected |= {"epochs": 10, "gamma": 0.99, "entropy_coef": 0}  # Their defaults, and not our preset.
    assert {name: getattr(found, name) for name in expected} == expected
    assert (found.schedules["clip"][0], found.transforms) == (0.3, ({"FrameStack": {"frames": 2}},))
    assert "callback" in caplog.text
    assert "ortho_init" in caplog.text


def test_what_our_atari_preprocessing_leaves_out_is_named(tmp_path, caplog):
    pytest.importorskip("ale_py")
    block = "atari: {policy: CnnPolicy, frame_stack: 4, env_wrapper: [wrappers.AtariWrapper]}"
    found = config(tmp_path, "ppo", block, env="ALE/Breakout-v5")
    assert (found.preprocess, found.reward_clip, found.transforms) == ("atari", 1, ())
    assert "at a lost life, and its FIRE" in caplog.text


def test_counts_of_env_steps_become_counts_of_gradient_steps(tmp_path):
    found = config(tmp_path, "dqn", OFF_POLICY)
    assert (found.rollout_steps, found.updates_per_step, found.target_interval) == (256, 0.5, 5)
    assert (found.epsilon_steps, found.tau, found.double, found.dueling, found.n_step) == (
        3000,
        1,
        False,
        False,
        1,
    )


def test_another_version_of_the_env_serves_and_another_env_does_not(tmp_path, caplog):
    with pytest.raises(RunError, match=r"Unknown env in .* 'Pendulum-v1'"):
        config(tmp_path, "ppo", ZOO, env="Pendulum-v1")
    assert config(tmp_path, "ppo", ZOO, env="Acrobot-v1").num_envs == 2
    assert "Acrobot-v0" in caplog.text


def test_python_in_a_zoo_file_is_not_run(tmp_path):
    with pytest.raises(RunError, match="policy_kwargs of CartPole-v1"):
        config(tmp_path, "dqn", OFF_POLICY + "  policy_kwargs: \"dict(net_arch=open('x', 'w'))\"")


def test_a_name_with_one_meaning_is_understood_and_another_gives_ours(tmp_path):
    with pytest.raises(RunError, match="updates_per_step"):
        config(tmp_path, "dqn", train_freq=4)
    with pytest.raises(RunError, match="both set lr"):
        config(tmp_path, "ppo", lr=0.1, learning_rate=0.2)
    found = config(tmp_path, "ppo", n_steps=8, ent_coef=0.1, total_timesteps=50, batch_size=4)
    assert (found.rollout_steps, found.entropy_coef, found.steps, found.minibatch_size) == (8, 0.1, 50, 4)
