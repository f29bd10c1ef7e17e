"""Episodes into a file of any format that can hold them."""

import csv
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..archive import replacing
from ..extras import require
from ..fields import DONE, REWARD, TERMINATED, TRUNCATED, Key
from .dataset import counted, episodes_of
from .formats import SUFFIXES
from .minari import write_minari
from .saved import alike, from_steps, write_saved
from .steps import IS_INIT, Columns, DatasetError

Arrays = dict[str, np.ndarray]
_D4RL_NAMES: dict[Key, str] = {
    ("observation",): "observations",
    ("next", "observation"): "next_observations",
    ("action",): "actions",
    REWARD: "rewards",
    TERMINATED: "terminals",
    TRUNCATED: "timeouts",
    ("next", "action_mask"): "next_action_mask",
}


def write(episodes: Iterable[Any], destination: str | os.PathLike[str], **options: Any) -> None:
    """Writes `episodes`, each `[time]`, to `destination`, which is a file or `minari:ID`.

    A file's suffix gives its format, and the file is replaced at once.
    `options` are `compress` for a buffer, and those of `minari.create_dataset_from_buffers`.
    """
    named = ((f"Episode {number}", steps) for number, steps in enumerate(episodes))
    chunks = counted(alike((where, from_steps(where, steps)) for where, steps in named), "Writing")
    scheme, _, name = os.fspath(destination).partition(":")
    if name and scheme == "minari":
        return write_minari(name, episodes_of(chunks), **options)
    path = Path(destination).expanduser()
    format = SUFFIXES.get(path.suffix.lower() or ".rlb")
    if format == "buffer":
        return write_saved(path, chunks, **options)
    if format not in _WRITERS:
        raise DatasetError(f"Cannot write {path}. End it in .rlb, .hdf5, .npz, .parquet or .csv.")
    with replacing(path) as draft:
        return _WRITERS[format](draft, _joined(path, chunks), **options)


def _joined(path: Path, chunks: Iterable[Columns]) -> Arrays:
    """All steps under D4RL's names."""
    held, arrays = list(chunks), {}
    for key in held[-1]:
        if key not in (DONE, IS_INIT):
            prefix = next((prefix for prefix in _D4RL_NAMES if key[: len(prefix)] == prefix), key[:1])
            name = "/".join((_D4RL_NAMES.get(prefix, key[0]), *key[len(prefix) :]))
            arrays[name] = np.concatenate([chunk[key] for chunk in held])
            if arrays[name].dtype == object:
                raise DatasetError(
                    f"{path} can hold only numbers, but {name} is not. Exclude it, or write .rlb."
                )
    return arrays


def _hdf5(path: Path, arrays: Arrays) -> None:
    with require("h5py", "Writing HDF5").File(path, "w") as file:
        file.update(arrays)


def _npz(path: Path, arrays: dict[str, Any]) -> None:
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)


def _parquet(path: Path, arrays: Arrays) -> None:
    arrow, columns = require("pyarrow", "Writing Parquet"), {}
    for name, values in arrays.items():
        columns[name] = arrow.array(values.ravel())
        for size in reversed(values.shape[1:]):
            columns[name] = arrow.FixedSizeListArray.from_arrays(columns[name], size)
    require("pyarrow.parquet", "Writing Parquet").write_table(arrow.table(columns), path)


def _csv(path: Path, arrays: Arrays) -> None:
    """A column for each number. Anything with more dimensions than a vector is flattened."""
    columns = {
        name + f"[{place}]" * (values.ndim > 1): column.astype(np.uint8) if values.dtype == bool else column
        for name, values in arrays.items()
        for place, column in enumerate(values.reshape(len(values), math.prod(values.shape[1:])).T)
    }
    with open(path, "w", encoding="utf-8", newline="") as file:
        # A spreadsheet would run a name such as "=x" as a formula.
        csv.writer(file).writerow(name if name[:1].isalnum() else f"'{name}" for name in columns)
        csv.writer(file).writerows(zip(*columns.values(), strict=True))


_WRITERS: dict[str | None, Callable[..., None]] = {
    "d4rl": _hdf5,
    "npz": _npz,
    "parquet": _parquet,
    "csv": _csv,
}
