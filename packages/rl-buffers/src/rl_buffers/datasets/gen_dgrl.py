"""Gen-DGRL's Procgen episodes: one NPZ or NPY file for each, loose or in a tar archive."""

import io
import pickle
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .steps import Columns, DatasetError, episode, require_names, require_rows

NAMES = ("observations", "actions", "rewards", "dones")


def read_gen_dgrl(path: Path, *, max_steps: int | None = None) -> Iterator[Columns]:
    """Procgen does not mark time-outs. Episodes of exactly `max_steps` count as such."""
    if path.suffix.lower() in (".npy", ".npz"):
        yield _episode(str(path), path.read_bytes(), max_steps)
        return
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = Path(member.name)
            if member.isfile() and name.suffix in (".npy", ".npz") and not name.name.startswith("."):
                file: Any = archive.extractfile(member)
                yield _episode(f"{path}, {member.name}", file.read(), max_steps)


def _episode(where: str, data: bytes, max_steps: int | None) -> Columns:
    arrays = _arrays(where, io.BytesIO(data))
    require_names(where, arrays, *NAMES)
    seen, actions, rewards, dones = (np.asarray(arrays[name]) for name in NAMES)
    steps = require_rows(where, {"'actions'": actions, "'rewards'": rewards, "'dones'": dones})
    if steps == max_steps:
        # The last frame is already the next level's, so a time-out has no successor.
        return episode(where, seen[:-1].astype(np.uint8), actions.ravel()[:-1], rewards[:-1], False)
    return episode(where, seen.astype(np.uint8), actions.ravel(), rewards, bool(dones[-1:].any()))


def _arrays(where: str, file: io.BytesIO) -> dict[str, Any]:
    if not file.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        return dict(np.load(file, allow_pickle=False))
    np.lib.format.read_magic(file)
    if not np.lib.format.read_array_header_1_0(file)[2].hasobject:
        raise DatasetError(f"{where} holds one plain array, but an episode is a dict of {NAMES}.")
    return dict(_ArraysOnly(file).load().item())


class _ArraysOnly(pickle.Unpickler):
    """The published NPY files are pickled dicts. This builds NumPy arrays, and refuses any other class."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it holds a pickled {module}.{name}, and only arrays are loaded")
