"""Every algorithm reaches the known values of the probe envs."""

import statistics

import pytest
import torch
from feature_table import ENV_ALGORITHMS, family, replays
from tensordict import TensorDict

import rl_envs
import rl_trainers
from rl_objectives.nn import BatchRenorm
from rl_trainers.algorithms.online.dqn import DQN
from rl_trainers.algorithms.online.on_policy import OnPolicy
from rl_trainers.algorithms.online.pqn import PQN
from rl_trainers.algorithms.online.xqc import XQC
from rl_trainers.networks.actions import JointActions

QUICK = {
    "on-policy": {
        "num_envs": 128,
        "rollout_steps": 2,
        "steps": 20_000,
        "lr": 0.03,
        "normalize_rewards": False,
    },
    "q": {"steps": 4000, "epsilon_steps": 1000, "lr": 0.02},
    "q without replay": {"steps": 4000, "epsilon_steps": 1000, "lr": 0.02, "q_lambda": 0, "rollout_steps": 8},
    "actor-critic": {"steps": 4000, "lr": 0.02, "policy_delay": 1},
}
REPLAY = {"num_envs": 160, "warmup_steps": 800, "updates_per_step": 1 / 32, "batch_size": 96}
REPLAY |= {"buffer_size": 10_000, "tau": 0.4, "target_interval": 1}
OWN = {
    "reinforce": {"steps": 10_000},
    "td3": {"steps": 16_000, "policy_delay": 2},
    "ddpg": {"steps": 8000},
    "ppo": {"steps": 5000, "epochs": 4},
    "impala": {"workers": 0, "sync": True},
    "c51": {"v_min": -3, "v_max": 3, "atoms": 21},
    "rainbow": {"v_min": -3, "v_max": 3, "atoms": 21},
    "tqc": {"quantiles": 5, "dropped": 1},
    "redq": {"critics": 3},
    "xqc": {"steps": 12_000, "atoms": 41},
}


def trained(algorithm, folder, env, **more):
    settings = QUICK[family(algorithm)] | (REPLAY if replays(algorithm) else {})
    settings |= {"hidden": [32]} | OWN.get(algorithm, {})
    settings |= {"lr_decay_steps": settings["steps"]} | more
    trainer = rl_trainers.Trainer.create(algorithm, env=env, out=folder, **settings)
    for module in trainer.algorithm.modules():
        if isinstance(module, BatchRenorm):
            module.momentum = 0.2  # so that running statistics settle within a hundred updates
    return trainer.run(quiet=True)


@torch.no_grad()
def values(agent, observation):
    agent.eval()
    features = agent.trunk(TensorDict({"observation": observation}, len(observation)))[-1]
    if isinstance(agent, OnPolicy):
        return agent.critic(features).squeeze(-1)
    if isinstance(agent, PQN):
        return agent.values.network(features).amax(-1)
    if isinstance(agent, XQC):
        logits = agent.loss.critic(features, agent.loss.actor(features).mode)
        return (logits.softmax(-1) @ torch.linspace(-5, 5, logits.shape[-1])).mean(0) * agent.reward_scale
    if isinstance(agent, DQN):
        return agent.loss.action_values(agent.loss.network(features)).amax(-1)
    if isinstance(agent.actions, JointActions):
        return agent.loss.critic(features).mean((0, -1))
    return agent.loss.critic(features, agent.loss.actor(features).mode).mean((0, -1))


@pytest.mark.parametrize("probe", ["ObservedReward", "DiscountedReward", "Truncated"])
@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_values_reach_the_known_ones(algorithm, probe, tmp_path):
    soft = algorithm in ("sac", "redq", "crossq", "tqc", "xqc")
    more = {"alpha": 1e-6, "learn_alpha": False} if soft else {}
    agent = trained(algorithm, tmp_path, f"probe/{probe}", gamma=0.5, **more).algorithm
    observation, known = rl_envs.make(f"probe/{probe}").known_values(0.5)
    torch.testing.assert_close(values(agent, observation), known, atol=0.1, rtol=0)


@pytest.mark.parametrize("algorithm", ENV_ALGORITHMS)
def test_the_policy_follows_the_cue_among_legal_actions(algorithm, tmp_path):
    action = "multi-discrete" if family(algorithm).startswith("q") else "hybrid"
    trainer = trained(algorithm, tmp_path, "probe/Cue", env_options={"action": action, "masked": True})
    assert statistics.fmean(trainer.evaluate(200)) > 0.85
