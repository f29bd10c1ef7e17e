"""V-D4RL: HDF5 shards of 84-pixel frames, and one NPZ file for each episode of 64-pixel frames.

In both, a row holds an observation with the action and the reward that led to it.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from .steps import Columns, episode, require_names, require_rows

_FIRST = 0


def read_vd4rl(path: Path) -> Iterator[Columns]:
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as file:
            yield _episode(str(path), file, "image", slice(None))
        return
    with require("h5py", "Reading HDF5").File(path, "r") as file:
        require_names(str(path), file, "step_type")
        rows = require_rows(str(path), {repr(name): array for name, array in file.items()})
        # A shard may begin or end in the middle of an episode.
        for start, stop in pairwise(sorted({0, *np.flatnonzero(file["step_type"][()] == _FIRST), rows})):
            yield _episode(f"{path}, episode at row {start}", file, "observation", slice(start, stop))


def _episode(where: str, file: Mapping[str, Any], frames: str, rows: slice) -> Columns:
    require_names(where, file, frames, "action", "reward", "discount")
    seen, action, reward, discount = (file[name][rows] for name in (frames, "action", "reward", "discount"))
    return episode(where, seen, action[1:], reward[1:], bool(discount[-1] == 0))
