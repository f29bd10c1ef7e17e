"""Stable-Baselines3. Its best settings for CartPole are those of its zoo."""

from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from . import Watch, Workload


def train(work: Workload, seed: int) -> dict[str, float]:
    env = make_vec_env(work.env, work.num_envs, seed)
    shared = {"learning_rate": work.lr, "gamma": work.gamma, "batch_size": work.batch_size, "seed": seed}
    if work.solve:
        shared |= {"learning_rate": lambda left: left * work.lr, "clip_range": lambda left: left * 0.2}
    if work.algorithm == "ppo":
        own = {"n_steps": work.rollout_steps, "n_epochs": work.epochs, "gae_lambda": work.gae_lambda}
        model = PPO("MlpPolicy", env, device=work.device, **shared, **own)
    else:
        model = SAC("MlpPolicy", env, device=work.device, learning_starts=work.warmup_steps, **shared)
    watch = Watch()

    def goes_on(variables: dict, _: dict) -> bool:
        ended = [info["episode"]["r"] for info in variables["infos"] if "episode" in info]
        watch.returns += ended
        if watch.returns and model.num_timesteps % work.curve_steps == 0:
            watch.mark(model.num_timesteps)
        return not (ended and watch.reached(work.solve))

    model.learn(work.steps, goes_on)
    # PPO's own counter counts epochs.
    parts = work.num_envs * work.rollout_steps // work.batch_size if work.algorithm == "ppo" else 1
    return watch.result(model._n_updates * parts)
