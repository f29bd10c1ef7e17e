"""Stable-Baselines3. Its best settings for CartPole are those of its zoo. Its DQN has Huber's loss."""

from types import ModuleType

import gymnasium
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from . import TAU, Watch, Workload


def train(work: Workload, seed: int) -> dict[str, float]:
    return timed(build(stable_baselines3, work, seed), work)


def _atari(id: str) -> gymnasium.Env:
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(id, frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def build(library: ModuleType, work: Workload, seed: int):
    """`library` is this one, or SBX, which has the same interface."""
    env = make_vec_env((lambda: _atari(work.env)) if work.pixels else work.env, work.num_envs, seed)
    options = {"learning_rate": work.lr, "gamma": work.gamma, "batch_size": work.batch_size, "seed": seed}
    options |= {"device": work.device, "policy_kwargs": {"net_arch": [] if work.pixels else [work.width] * 2}}
    if work.solve:
        options |= {"learning_rate": lambda left: left * work.lr, "clip_range": lambda left: left * 0.2}
    if work.algorithm == "ppo":
        options |= {"n_steps": work.rollout_steps, "n_epochs": work.epochs, "gae_lambda": work.gae_lambda}
        return library.PPO("CnnPolicy" if work.pixels else "MlpPolicy", env, **options)
    options |= {"learning_starts": work.warmup_steps, "buffer_size": work.steps, "tau": TAU, "train_freq": 1}
    if work.algorithm == "dqn":
        return library.DQN("MlpPolicy", env, target_update_interval=1, **options)
    return library.SAC("MlpPolicy", env, **options)


def timed(model, work: Workload) -> dict[str, float]:
    watch, before = Watch(), model._n_updates

    def goes_on(variables: dict, _: dict) -> bool:
        ended = [info["episode"]["r"] for info in variables["infos"] if "episode" in info]
        watch.returns += ended
        if watch.returns and model.num_timesteps % work.curve_steps == 0:
            watch.mark(model.num_timesteps)
        return not (ended and watch.reached(work.solve))

    model.learn(work.steps, goes_on)
    # PPO's own counter counts epochs.
    parts = work.rollout_size // work.batch_size if work.algorithm == "ppo" else 1
    return watch.result((model._n_updates - before) * parts)
