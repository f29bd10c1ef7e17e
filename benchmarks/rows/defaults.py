"""Our defaults against those of Stable-Baselines3, with no preset and at equal steps.

Ours were tuned on the first two tasks of each algorithm, with other seeds, and not on the others.
"""

import csv
import statistics
from dataclasses import replace
from pathlib import Path

from . import Row, mean_return

_CONTINUOUS = {"Pendulum-v1": 8000, "Hopper-v5": 15_000, "Reacher-v5": 10_000, "InvertedPendulum-v5": 10_000}
_UNSEEN_BY_PPO = ["InvertedDoublePendulum-v5", "Pusher-v5", "BipedalWalker-v3", "Walker2d-v5"]
TASKS = {
    "ppo": dict.fromkeys(["Pendulum-v1", "LunarLander-v3", *_UNSEEN_BY_PPO], 100_000),
    "dqn": dict.fromkeys(["CartPole-v1", "LunarLander-v3", "FrozenLake-v1", "Taxi-v4"], 100_000),
    "sac": _CONTINUOUS,
    "td3": _CONTINUOUS,
}


def sb3_return(row: Row, seed: int, folder: Path) -> float:
    import gymnasium
    import stable_baselines3
    import torch
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    torch.set_num_threads(1)
    env = Monitor(gymnasium.make(row.env))
    model = getattr(stable_baselines3, row.algorithm.upper())("MlpPolicy", env, seed=seed).learn(row.steps)
    folder.mkdir(parents=True)
    with (folder / "metrics.csv").open("w", newline="") as file:
        steps, returns, writer = 0, env.get_episode_rewards(), csv.writer(file)
        writer.writerow(["steps", "return"])
        for count, length in enumerate(env.get_episode_lengths(), 1):
            steps += length
            writer.writerow([steps, statistics.fmean(returns[max(0, count - 20) : count])])
    return float(evaluate_policy(model, env, row.episodes)[0])


def return_without_preset(row: Row, seed: int, folder: Path) -> float:
    """No preset matches an id that names its module."""
    return mean_return(replace(row, env=f"gymnasium.envs:{row.env}"), seed, folder)


def beside_sb3(name: str, env: str, steps: int) -> Row:
    episodes = 200 if env == "FrozenLake-v1" else 30
    both = Row(name, env, steps, None, episodes=episodes)
    # Seeds 101 to 103 showed that dqn needs its learning rate to fall, so they count as tuning.
    ours = replace(both, variant="no preset", first_seed=104 if name == "dqn" else 101)
    theirs = replace(both, variant="Stable-Baselines3", measure=sb3_return)
    return replace(ours, target=theirs, measure=return_without_preset)


ROWS = [beside_sb3(name, env, steps) for name, tasks in TASKS.items() for env, steps in tasks.items()]
