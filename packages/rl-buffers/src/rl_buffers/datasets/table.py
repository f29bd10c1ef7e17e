"""Files with one row for each step: D4RL's HDF5, and plain NPZ, Parquet and CSV."""

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from ..fields import DONE, TERMINATED, TRUNCATED, Key
from .csv_file import CsvFile
from .labelled import from_text, labelled
from .names import EPISODE, Names, claim, listed, role_of
from .steps import Columns, DatasetError, complete, flags, require_rows

_CHUNK_BYTES = 1 << 26
_ENDS, _SUCCESSOR = (TERMINATED, TRUNCATED, DONE), ("next", "observation")


def read_d4rl(path: Path, *, columns: Names | None = None, max_steps: int | None = None) -> Iterator[Columns]:
    with require("h5py", "Reading HDF5").File(path, "r") as file:
        # `export_hdf5` keeps its steps in a group.
        arrays = hdf5_arrays(file["steps"] if "episode_lengths" in file else file)
        steps = {name: array for name, array in arrays.items() if not name.startswith("metadata/")}
        yield from _episodes(str(path), steps, columns, max_steps)


def hdf5_arrays(group: Any) -> dict[str, Any]:
    """Every array in a group by its path, unread."""
    found: dict[str, Any] = {}
    group.visititems(lambda name, item: found.update({name: item} if hasattr(item, "shape") else {}))
    return found


def read_npz(path: Path, *, columns: Names | None = None, max_steps: int | None = None) -> Iterator[Columns]:
    with np.load(path, allow_pickle=False) as file:
        arrays = {}
        for name in file:
            try:
                arrays[name] = file[name]
            except ValueError:  # Python objects, such as a list of infos. Only a pickle could read them.
                arrays[name] = np.empty((), object)
    yield from _episodes(str(path), arrays, columns, max_steps)


def read_parquet(
    path: Path, *, columns: Names | None = None, max_steps: int | None = None, label: str | None = None
) -> Iterator[Columns]:
    arrow = require("pyarrow", "Reading Parquet")
    table = require("pyarrow.parquet", "Reading Parquet").read_table(path)
    while any(arrow.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    if label is not None:
        yield labelled(str(path), {name: table[name].to_numpy() for name in names}, label)
        return
    needed = {name for found in claim(str(path), names, columns).values() for name in listed(found)}
    arrays = {}
    for name in names:
        try:
            arrays[name] = _dense(path, name, table[name].combine_chunks())
        except DatasetError:
            if name in needed:
                raise
    yield from _episodes(str(path), arrays, columns, max_steps)


def _dense(path: Path, name: str, column: Any) -> np.ndarray:
    """An Arrow column of numbers, or of lists of one shape, as an array."""
    shape = [len(column)]
    column = getattr(column, "storage", column)
    while True:
        bad = column.is_null().to_numpy(zero_copy_only=False)
        nested = hasattr(column, "value_lengths")
        if nested and len(column) and not bad.any():
            lengths = column.value_lengths().to_numpy()
            bad = lengths != lengths[0]
        if bad.any():
            row = bad.argmax() // math.prod(shape[1:])
            raise DatasetError(f"{path}, row {row}: {name!r} has a gap, or another length than in row 0.")
        if not nested or not len(column):
            return column.to_numpy(zero_copy_only=False).reshape(shape)
        shape.append(lengths[0])
        column = column.flatten()


def read_csv(
    path: Path,
    *,
    columns: Names | None = None,
    max_steps: int | None = None,
    label: str | None = None,
    decimal: str | None = None,
) -> Iterator[Columns]:
    named = [label] if label is not None else listed((columns or {}).get("action"))

    def is_header(name: str) -> bool:
        return name.lower() in map(str.lower, named) if named else (role_of(name) or [None])[0] == "action"

    file = CsvFile(path, is_header, decimal)
    if label is not None:
        yield labelled(str(path), from_text(file, label), label)
        return
    claimed = claim(str(path), file.names, columns)
    needed = [name for found in claimed.values() for name in listed(found)]
    arrays = file.arrays(needed, text=listed(claimed.get(EPISODE)))
    actions = [name for key, found in claimed.items() if key[0] == "action" for name in listed(found)]
    if all((arrays[name] % 1 == 0).all() for name in actions):
        arrays |= {name: arrays[name].astype(np.int64) for name in actions}
    yield from _episodes(str(path), arrays, columns, max_steps, file.first_line)


def _episodes(
    where: str, arrays: Mapping[str, Any], names: Names | None, max_steps: int | None, first_row: int = 0
) -> Iterator[Columns]:
    """Slices the arrays, which may still be on disk, into runs of whole episodes."""
    claimed = claim(where, arrays, names)
    used = {name: arrays[name] for found in claimed.values() for name in listed(found)}
    for name, array in used.items():
        if not array.shape:
            raise DatasetError(f"{where}: {name!r} is not an array with a row of numbers for each step.")
    count = require_rows(where, {repr(name): array for name, array in used.items()})
    if not count:
        return
    for name, array in arrays.items():
        if name not in used and name and array.shape[:1] == (count,) and array.dtype.kind in "biuf":
            claimed["info", *name.removeprefix("infos/").removeprefix("info/").split("/")] = name

    def take(key: Key, rows: slice = slice(0, count)) -> np.ndarray:
        found = claimed[key]
        if found is None:
            return np.zeros(rows.stop - rows.start)
        if isinstance(found, str):
            return np.asarray(arrays[found][rows])
        return np.stack([arrays[name][rows] for name in found], 1)

    ends: dict[Key, np.ndarray] = {
        key: flags(where, repr(claimed[key]), take(key), first_row) for key in _ENDS if key in claimed
    }
    if EPISODE in claimed:
        ends[EPISODE] = _last_rows(where, take(EPISODE), first_row)
    if max_steps is None and ends.keys() == {TERMINATED} and not any(k[:2] == _SUCCESSOR for k in claimed):
        warnings.warn(
            f"{where} marks no time-outs. If its episodes had a limit, give max_steps.", stacklevel=2
        )
    terminated, truncated = _endings(where, ends, max_steps)
    kept = [key for key in claimed if key not in (*_ENDS, EPISODE)]
    row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
    stops, start = np.append(np.flatnonzero(terminated | truncated) + 1, count), 0
    while start < count:
        stop = stops[np.searchsorted(stops, min(start + 1 + _CHUNK_BYTES // row_bytes, count))]
        rows = slice(start, int(stop))
        ended = {TERMINATED: terminated[rows], TRUNCATED: truncated[rows]}
        yield complete(where, {key: take(key, rows) for key in kept} | ended, first_row + start)
        start = rows.stop


def _last_rows(where: str, ids: np.ndarray, first_row: int) -> np.ndarray:
    last = np.append(ids[1:] != ids[:-1], True)
    firsts = np.flatnonzero(np.roll(last, 1))
    if len(again := np.setdiff1d(firsts, firsts[np.unique(ids[firsts], return_index=True)[1]])):
        raise DatasetError(
            f"{where}, row {first_row + again[0]}: episode {ids[again[0]]} goes on after another one. "
            "Sort the rows by episode, and then by time."
        )
    return last


def _endings(where: str, ends: Columns, max_steps: int | None) -> tuple[np.ndarray, np.ndarray]:
    """`terminated` and `truncated`, from whichever flags the file has."""
    if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
        raise DatasetError(f"max_steps is {max_steps!r}, but must be a positive whole number.")
    done = np.logical_or.reduce(list(ends.values()))
    rows = np.arange(len(done))
    started = np.maximum.accumulate(np.where(np.roll(done, 1), rows, 0))
    truncated = ends.get(TRUNCATED, np.zeros_like(done))
    if max_steps is not None:
        truncated = truncated | ((rows - started + 1) % max_steps == 0)
    if TERMINATED not in ends and TRUNCATED not in ends and max_steps is None:
        raise DatasetError(
            f"{where} has a done column, which does not tell time-outs from terminations. Give max_steps, "
            "the length at which episodes time out, or name the column as 'terminated' in columns."
        )
    terminated = ends[TERMINATED] if TERMINATED in ends else ends[DONE] & ~truncated
    return terminated, truncated | (done & ~terminated)
