"""Where D4RL's datasets are hosted, by their names."""

import difflib
from itertools import product

from .steps import DatasetError

_HOST = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
_QUALITIES = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")
_ANT_MAZE = "ant_maze_v2/Ant_maze_{}_noisy_multistart_{}_multigoal_{}_sparse_fixed"
_FILES = {
    f"{robot}-{quality}-v2": f"gym_mujoco_v2/{robot}_{quality.replace('-', '_')}-v2"
    for robot, quality in product(("ant", "halfcheetah", "hopper", "walker2d"), _QUALITIES)
}
_FILES |= {
    f"{task}-{quality}-v1": f"hand_dapg_v1/{task}-{quality}-v1"
    for task, quality in product(("door", "hammer", "pen", "relocate"), ("human", "cloned", "expert"))
}
_FILES |= {
    f"maze2d-{size}{dense}-v1": f"maze2d/maze2d-{size}{dense or '-sparse'}-v1"
    for size, dense in product(("umaze", "medium", "large"), ("", "-dense"))
}
_FILES |= {
    f"antmaze-{name}-v2": _ANT_MAZE.format(*how)
    for name, *how in [
        ("umaze", "u-maze", False, False),
        ("umaze-diverse", "u-maze", True, True),
        ("medium-play", "big-maze", True, False),
        ("medium-diverse", "big-maze", True, True),
        ("large-play", "hardest-maze", True, False),
        ("large-diverse", "hardest-maze", True, True),
    ]
}


def address(name: str) -> str:
    if name.lower() not in _FILES:
        nearest = ", ".join(difflib.get_close_matches(name.lower(), _FILES, cutoff=0))
        raise DatasetError(
            f"No D4RL dataset is known as {name!r}. The nearest are {nearest}. A URL works too."
        )
    return f"{_HOST}/{_FILES[name.lower()]}.hdf5"
