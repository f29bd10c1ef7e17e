"""AgileRL's PPO. It has no SAC."""

import gymnasium
import numpy as np
import torch
from agilerl.algorithms import PPO
from agilerl.rollouts import collect_rollouts

from . import Watch, Workload


def train(work: Workload, seed: int) -> dict[str, float] | None:
    if work.algorithm != "ppo" or work.pixels:
        return None
    torch.manual_seed(seed)
    np.random.seed(seed)
    env = gymnasium.make_vec(work.env, work.num_envs, "sync")
    env.reset(seed=seed)
    networks = {
        "latent_dim": env.single_observation_space.shape[0],
        "min_latent_dim": 1,
        "head_config": {"hidden_size": [64, 64], "activation": "Tanh", "layer_norm": False},
    }
    batch = work.rollout_size
    agent = PPO(
        env.single_observation_space,
        env.single_action_space,
        net_config=networks,
        share_encoders=False,
        num_envs=work.num_envs,
        learn_step=batch,
        batch_size=work.batch_size,
        update_epochs=work.epochs,
        lr=work.lr,
        gamma=work.gamma,
        gae_lambda=work.gae_lambda,
        ent_coef=0.0,
        action_std_init=0.0,
    )
    # Its networks always begin with an encoder. Passing that by leaves the same two 64x64 nets.
    agent.actor.encoder.forward = agent.critic.encoder.forward = lambda x: x
    agent.set_training_mode(True)
    watch, last, updates = Watch(), {}, 0
    for _ in range(0, work.steps, batch):
        returns, *state = collect_rollouts(agent, env, work.rollout_steps, **last)
        last = dict(zip(("last_obs", "last_done", "last_scores", "last_info"), state, strict=True))
        watch.returns += returns
        if watch.reached(work.solve):
            break
        agent.learn()
        updates += work.epochs * batch // work.batch_size
    return watch.result(updates)
