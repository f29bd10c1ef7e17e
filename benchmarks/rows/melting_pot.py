"""Three miners in Melting Pot's coop_mining, each of which sees one pixel for each cell around it."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import rl_trainers

from . import Row, logged


def mine() -> object:
    if "tensorflow" not in sys.modules and not find_spec("tensorflow"):  # Only its bots need that.
        sys.modules["tensorflow"] = mock.MagicMock()
    from meltingpot import substrate

    return substrate.build("coop_mining", roles=["default"] * 3)


def reward_rate(row: Row, seed: int, folder: Path) -> float:
    """For 1,000 steps in the second half of training. Without exploration, the miners earn little."""
    rl_trainers.train(row.algorithm, steps=row.steps, seed=seed, out=folder, quiet=True, **row.settings)
    reward, steps = (sum(logged(folder, name, row.steps / 2).values()) for name in ("return", "length"))
    return 1000 * reward / steps


SETTINGS = {"env": mine, "transforms": [{"Resize": {"size": 11, "key": "observation.player.RGB"}}]}
SETTINGS |= {"observation_keys": ["RGB"], "num_envs": 4, "rollout_steps": 64, "minibatch_size": 128}
SETTINGS |= {"epochs": 2, "lr": 1e-3, "gamma": 0.9}
ROWS = [
    Row(
        "ippo", "coop_mining", 16_000, 50, SETTINGS | {"lr": 1e-12}, "not learning", True, measure=reward_rate
    ),
    Row("ippo", "coop_mining", 80_000, 50, SETTINGS, measure=reward_rate),
]
