"""Games on a screen: one of ALE's with its preset, and one of MinAtar's with its paper's network."""

import gymnasium

from . import Row, random_return

ATARI = "ALE/Breakout-v5"
_MINATAR = {"channels": [16], "kernels": [3], "strides": [1], "image_features": 128, "hidden": []}
_MINATAR |= {"encode_as": {"observation": "image"}, "batch_size": 32, "lr": 5e-4, "lr_decay_steps": 400_000}
_MINATAR |= {"lr_floor": 0.05}


def minatar_breakout() -> gymnasium.Env:
    """MinAtar/Breakout-v1. MinAtar is under the GPL, so only this benchmark imports it."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


ROWS = [
    Row("random", ATARI, 0, 5, control=True, seeds=1, episodes=30, measure=random_return),
    Row("ppo", ATARI, 400_000, 5, variant="preset", first_seed=104, episodes=10),
    Row(
        "dqn",
        "MinAtar/Breakout-v1",
        400_000,
        9,
        _MINATAR | {"env": minatar_breakout},
        episodes=100,
    ),
]
