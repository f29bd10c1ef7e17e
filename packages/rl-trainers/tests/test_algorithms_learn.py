"""Every algorithm reaches the known values of the probe envs."""

import statistics

import pytest
import torch
from feature_table import ENV_ALGORITHMS, family
from tensordict import TensorDict

import rl_envs
import rl_trainers
from rl_trainers.algorithms.on_policy import OnPolicy
from rl_trainers.algorithms.q_learning import QLearning
from rl_trainers.networks.actions import JointActions

QUICK = {
    "on-policy": {
        "num_envs": 32,
        "rollout_steps": 4,
        "steps": 20_000,
        "lr": 0.01,
        "normalize_rewards": False,
    },
    "q": {"num_envs": 8, "steps": 2400, "updates_per_step": 0.125, "epsilon_steps": 1000, "lr": 0.005},
    "actor-critic": {"num_envs": 8, "steps": 2400, "updates_per_step": 0.125, "lr": 0.005, "policy_delay": 1},
}
REPLAY = {"warmup_steps": 400, "batch_size": 64, "tau": 0.2, "target_interval": 1}
OWN = {
    "ppo": {"steps": 6000, "epochs": 4},
    "impala": {"workers": 0, "sync": True},
    "c51": {"v_min": -3, "v_max": 3, "atoms": 21},
    "rainbow": {"v_min": -3, "v_max": 3, "atoms": 21},
    "tqc": {"quantiles": 5, "dropped": 1},
    "redq": {"critics": 3},
}


def trained(algorithm, folder, env, **more):
    settings = QUICK[family(algorithm)] | (REPLAY if family(algorithm) != "on-policy" else {})
    settings |= {"hidden": [32]} | OWN.get(algorithm, {})
    settings |= {"lr_decay_steps": settings["steps"]} | more
    return rl_trainers.train(algorithm, env=env, out=folder, quiet=True, **settings)


@torch.no_grad()
def values(agent, observation):
    agent.eval()
    features = agent.trunk(TensorDict({"observation": observation}, len(observation)))[-1]
    if isinstance(agent, OnPolicy):
        return agent.critic(features).squeeze(-1)
    if isinstance(agent, QLearning):
        return agent.loss.action_values(agent.loss.network(features)).amax(-1)
    if isinstance(agent.actions, JointActions):
        return agent.loss.critic(features).mean((0, -1))
    return agent.loss.critic(features, agent.loss.actor(features).mode).mean((0, -1))


@pytest.mark.parametrize("probe", ["ObservedReward", "DiscountedReward", "Truncated"])
@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_values_reach_the_known_ones(algorithm, probe, tmp_path):
    soft = algorithm in ("sac", "redq", "crossq", "tqc")
    more = {"alpha": 1e-6, "learn_alpha": False} if soft else {}
    agent = trained(algorithm, tmp_path, f"probe/{probe}", gamma=0.5, **more).algorithm
    observation, known = rl_envs.make(f"probe/{probe}").known_values(0.5)
    torch.testing.assert_close(values(agent, observation), known, atol=0.1, rtol=0)


@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_the_policy_follows_the_cue_among_legal_actions(algorithm, tmp_path):
    action = "multi-discrete" if family(algorithm) == "q" else "hybrid"
    trainer = trained(algorithm, tmp_path, "probe/Cue", env_options={"action": action, "masked": True})
    assert statistics.fmean(trainer.evaluate(200)) > 0.85
