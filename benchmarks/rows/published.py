"""Presets against RL Baselines3 Zoo's benchmark.md, on seeds that they were not tuned on.

A row's target is the published return less a tenth of its size.
"""

from . import Row

PUBLISHED = [
    ("ppo", "Pendulum-v1", 100_000, -172),
    ("ppo", "MiniGrid-DoorKey-5x5-v0", 100_000, 0.96),
    ("ppo", "MountainCar-v0", 1_000_000, -110),
    ("ppo", "LunarLander-v3", 1_000_000, 242),
    ("dqn", "CartPole-v1", 50_000, 500),
    ("dqn", "Acrobot-v1", 100_000, -77),
    ("dqn", "MountainCar-v0", 120_000, -101),
    ("dqn", "LunarLander-v3", 100_000, 154),
    ("sac", "MountainCarContinuous-v0", 50_000, 94.7),
    ("ppo", "Swimmer-v5", 1_000_000, 282),
    ("ppo", "HalfCheetah-v5", 1_000_000, 5819),
    ("ppo", "Hopper-v5", 1_000_000, 2410),
    ("ppo", "Walker2d-v5", 1_000_000, 3479),
    ("ppo", "Ant-v5", 1_000_000, 1327),
]
ROWS = [
    Row(
        name,
        env,
        steps,
        round(value - abs(value) / 10, 2),
        variant="preset",
        first_seed=104 if (name, env) == ("dqn", "MountainCar-v0") else 101,
        episodes=episodes,
    )
    for name, env, steps, value in PUBLISHED
    for episodes in [20 if env.endswith("-v5") else 100]
]
