"""Dreamer on the trainer: every kind of observation and action, exact resumption, and what it learns."""

import statistics

import gymnasium
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from tensordict import TensorDict
from test_algorithm_features import logged, weights

import rl_envs
from rl_collectors import CEM, evaluate
from rl_trainers import RunError, Trainer

TINY = {"env": "probe/Cue", "num_envs": 4, "steps": 24, "warmup_steps": 8, "log_every": 8, "buffer_size": 30}
TINY |= {"hidden": [8], "memory_size": 8, "groups": 2, "classes": 4, "bins": 9, "bin_limit": 3}
TINY |= {"batch_size": 12, "sequence_length": 3, "dreams": 8, "horizon": 2, "updates_per_step": 0.25}
LEARNS = {"num_envs": 16, "warmup_steps": 128, "updates_per_step": 0.0625, "buffer_size": 5000, "lr": 0.01}
LEARNS |= {"hidden": [32], "memory_size": 16, "batch_size": 64, "dreams": 64, "sequence_length": 2}
LEARNS |= {"actor_lr": 0.01, "log_every": 1000, "tau": 0.5}
EVERYTHING = {"action": "hybrid", "observation": "pixels", "masked": True, "delay": 2}


def create(folder, **settings):
    return Trainer.create("dreamer", out=folder, **TINY | settings)


@pytest.mark.parametrize(
    "options",
    [
        {"action": "multi-discrete", "observation": "dict"},
        {"action": "multi-binary", "observation": "discrete"},
        {"action": "continuous"},
        {"masked": True},
        EVERYTHING,
    ],
)
def test_every_weight_trains_and_actions_are_legal(options, tmp_path):
    trainer = create(tmp_path, env_options={"delay": 2} | options, free_nats=0)
    before = weights(trainer)
    trained = trainer.run(quiet=True).algorithm.named_parameters()
    assert [name for name, value in trained if torch.equal(value, before[name])] == []
    env = rl_envs.make("probe/Cue", num_envs=3, seed=0, **trainer.config.env_options)
    assert env.action_spec.is_in(env.rollout(5, trainer.policy())["action"])


@pytest.mark.parametrize("settings", [{"env_options": EVERYTHING, "curiosity": 0.1}, {"env": "Pendulum-v1"}])
def test_a_run_resumes_bit_for_bit(settings, tmp_path):
    whole = create(tmp_path / "whole", steps=48, **settings).run(quiet=True)
    create(tmp_path / "parts", steps=32, **settings).run(quiet=True).evaluate(1)
    torch.manual_seed(123)
    parts = Trainer.load(tmp_path / "parts", steps=48).run(quiet=True)
    torch.testing.assert_close(weights(parts), weights(whole), atol=0, rtol=0)
    assert logged(parts) == logged(whole)
    assert {"model_loss", "kl", "actor_loss", "critic_loss"} <= logged(parts)[-1].keys()


def test_the_policy_remembers_the_actions_taken_within_an_episode_only(tmp_path):
    policy = create(tmp_path, env="native/Pendulum-v1").policy()
    rollout = rl_envs.make("native/Pendulum-v1", num_envs=2, seed=0, max_steps=3).rollout(5, policy)
    memory = torch.zeros(2, 8)
    for step in rollout[:, 3:].unbind(1):
        latent = policy.rssm.latent(memory, policy.rssm.posterior(memory, policy.encoder(step)), sample=False)
        memory = policy.rssm.advance(latent, step["action"] / 2)
        torch.testing.assert_close(step["next", "memory"], memory)


def first_latents(agent, observation):
    rssm, memory = agent.model.rssm, torch.zeros(len(observation), agent.config.memory_size)
    embedding = agent.model.encoder(TensorDict(observation=observation, batch_size=len(observation)))
    return rssm.latent(memory, rssm.posterior(memory, embedding), sample=False)


def test_values_reach_the_known_ones(tmp_path):
    settings = {"env": "probe/DiscountedReward", "gamma": 0.5, "steps": 1600, "lr_decay_steps": 2000}
    agent = create(tmp_path, **LEARNS | settings).run(quiet=True).algorithm
    observation, known = rl_envs.make("probe/DiscountedReward").known_values(0.5)
    value = agent.loss.critic(first_latents(agent, observation)).mean
    torch.testing.assert_close(value, known, atol=0.1, rtol=0)


def test_a_time_limit_is_not_learned_as_an_end(tmp_path):
    trainer = create(tmp_path, **LEARNS | {"env": "probe/Truncated", "steps": 400, "sequence_length": 1})
    agent = trainer.run(quiet=True).algorithm
    dreams = agent.model.imagine(first_latents(agent, torch.eye(2)), agent.loss.actor, 1)
    assert dreams["next", "terminated"].max() < 0.1


class Lever(gymnasium.Env):
    """One step, which pays half for the last gear and up to half for pushing hard."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Dict(
        gear=gymnasium.spaces.Discrete(3), push=gymnasium.spaces.Box(2, 4, (1,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, (action["gear"] == 2) / 2 + (action["push"].item() - 2) / 4, True, False, {}


def test_the_actor_and_a_planner_find_the_best_action(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Lever-v0", EnvSpec("Lever-v0", Lever))
    settings = {"env": "Lever-v0", "steps": 1600, "sequence_length": 1, "horizon": 1, "actor_lr": 0.003}
    trainer = create(tmp_path, **LEARNS | settings).run(quiet=True)
    assert statistics.fmean(trainer.evaluate(1)) > 0.9
    planner = trainer.algorithm.planning_policy(CEM, horizon=1, iterations=4)
    assert evaluate(rl_envs.make("Lever-v0"), planner, 1, seed=0).mean_return > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_step": 3}, "lambda-returns"),
        ({"memory": "lstm"}, "should be 'gru'"),
        ({"classes": 1}, "classes is 1"),
    ],
)
def test_settings_without_a_meaning_here_are_refused(settings, message, tmp_path):
    with pytest.raises(RunError, match=message):
        create(tmp_path, **settings)
