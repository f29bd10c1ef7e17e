"""Three miners in Melting Pot's coop_mining, each of which sees one pixel for each cell around it."""

import sys
from importlib.util import find_spec
from unittest import mock

from . import Row


def mine() -> object:
    if "tensorflow" not in sys.modules and not find_spec("tensorflow"):  # Only its bots need that.
        sys.modules["tensorflow"] = mock.MagicMock()
    from meltingpot import substrate

    return substrate.build("coop_mining", roles=["default"] * 3)


SETTINGS = {"env": mine, "transforms": [{"Resize": {"size": 11, "key": "observation.player.RGB"}}]}
SETTINGS |= {"observation_keys": ["RGB"], "num_envs": 4, "rollout_steps": 64, "minibatch_size": 128}
SETTINGS |= {"epochs": 2, "lr": 1e-3, "gamma": 0.9, "eval_max_steps": 1000}
ROWS = [
    Row("ippo", "coop_mining", steps, 10, SETTINGS, variant, not steps, first_seed=101, episodes=4)
    for steps, variant in ((0, "untrained"), (80_000, ""))
]
