"""One step of `predict` against Stable-Baselines3's, with equal layers: `python benchmarks/predict.py`.

Our DQN is dueling by default and theirs cannot be, so DQN runs both ways.
"""

import tempfile
from functools import partial

import gymnasium
import numpy as np
import stable_baselines3
import torch
from timing import compare

from rl_trainers import Trainer

CASES = [
    ("ppo", "CartPole-v1", 64, {}),
    ("ppo", "Pendulum-v1", 64, {}),
    ("dqn", "CartPole-v1", 64, {}),
    ("dqn", "CartPole-v1", 64, {"dueling": False}),
    ("sac", "Pendulum-v1", 256, {}),
]


def contenders(algorithm: str, env: str, width: int, settings: dict) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        ours = Trainer.create(algorithm, env=env, hidden=[width, width], out=folder, **settings)
    kind = getattr(stable_baselines3, algorithm.upper())
    theirs = kind("MlpPolicy", env, policy_kwargs={"net_arch": [width, width]}, device="cpu")
    return {"rl_trainers": ours, "Stable-Baselines3": theirs}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for algorithm, env, width, settings in CASES:
        models, single = contenders(algorithm, env, width, settings), gymnasium.make(env).reset(seed=0)[0]
        for title, observation in {"one observation": single, "16": np.stack([single] * 16)}.items():
            steps = {
                name: partial(model.predict, observation, deterministic=True)
                for name, model in models.items()
            }
            compare(f"{algorithm}{settings or ''} on {env}, {title}", steps, seconds=0.05)
