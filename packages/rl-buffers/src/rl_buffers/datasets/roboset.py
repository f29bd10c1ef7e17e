"""RoboSet: one HDF5 group for each trial, as RoboHive's logger writes it in simulation or on the robot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from .order import natural
from .steps import Columns, DatasetError, episode, require_names, require_rows
from .table import hdf5_arrays

_CONTROLS = ("data/ctrl_arm", "data/ctrl_ee")
_PARTS = "env_infos/obs_dict/"


def read_roboset(path: Path) -> Iterator[Columns]:
    """A trial's last row holds its final observation and no action."""
    with require("h5py", "Reading HDF5").File(path, "r") as file:
        for trial in sorted(file, key=natural):
            arrays = hdf5_arrays(file[trial])
            read = _on_robot if any(name.startswith("data/") for name in arrays) else _simulated
            yield read(f"{path}, {trial}", arrays)


def _simulated(where: str, arrays: dict[str, Any]) -> Columns:
    """A row's reward and flag belong to the action of the row before it."""
    names = ("observations", "actions", "rewards", "done")
    require_names(where, arrays, *names)
    rows = require_rows(where, {repr(name): arrays[name] for name in names})
    seen, actions, rewards, done = (arrays.pop(name)[()] for name in names)
    # RoboHive's replay tool steps on after the end, and by default saves no observations.
    end = int(done[1:].argmax()) + 2 if done[1:].any() else rows
    if seen.size:
        seen = seen[:end]
    else:
        parts = [
            name for name in arrays if name.startswith(_PARTS) and name not in (f"{_PARTS}time", f"{_PARTS}t")
        ]
        if not parts:
            raise DatasetError(f"{where}: 'observations' is empty, and there is no {_PARTS[:-1]!r} either.")
        seen = {name.removeprefix(_PARTS): arrays.pop(name)[:end] for name in parts}
    info = {key: values[: end - 1] for key, values in _info(arrays, rows).items()}
    return episode(where, seen, actions[: end - 1], rewards[1:end], bool(done[end - 1]), info)


def _on_robot(where: str, arrays: dict[str, Any]) -> Columns:
    """Demonstrations have no rewards, and end when the recording does."""
    require_names(where, arrays, *_CONTROLS)
    sensors = [n for n in arrays if n.startswith("data/") and n not in (*_CONTROLS, "data/time", "data/user")]
    rows = require_rows(where, {repr(name): arrays[name] for name in (*_CONTROLS, *sensors)})
    actions = np.concatenate([arrays.pop(name)[()].reshape(rows, -1) for name in _CONTROLS], 1)
    seen = {name.removeprefix("data/"): arrays.pop(name)[()] for name in sensors}
    return episode(where, seen, actions[:-1], np.zeros(rows - 1), False, _info(arrays, rows))


def _info(arrays: dict[str, Any], rows: int) -> Columns:
    """The other numbers of each row. One number for the whole trial, such as `solved`, is repeated."""
    return {
        ("info", *name.split("/")): array[:-1] if array.size > 1 else np.repeat(array[()], rows - 1)
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and (array.shape[:1] == (rows,) or array.size == 1)
    }
