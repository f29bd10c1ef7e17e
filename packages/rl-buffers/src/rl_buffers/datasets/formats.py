"""From a source to its files, and from each file to its reader."""

import csv
import inspect
import lzma
import os
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from ..fields import REWARD
from . import atari, d4rl_names, gen_dgrl, labelled, minari, open_x, roboset, saved, table, vd4rl
from .downloads import download
from .order import natural
from .steps import Columns, DatasetError

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Part = tuple[Path | str, str]
"""A file, a folder or a table's name, with its format."""

READERS: dict[str, Callable[..., Iterator[Columns]]] = {
    "buffer": saved.read_saved,
    "minari": minari.read_minari,
    "d4rl": table.read_d4rl,
    "roboset": roboset.read_roboset,
    "v-d4rl": vd4rl.read_vd4rl,
    "gen-dgrl": gen_dgrl.read_gen_dgrl,
    "atari-dqn": atari.read_atari,
    "open-x": open_x.read_open_x,
    "npz": table.read_npz,
    "csv": table.read_csv,
    "parquet": table.read_parquet,
    "openml": labelled.read_openml,
    "sklearn": labelled.read_sklearn,
}
SUFFIXES = {".rlb": "buffer", ".npz": "npz", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
SUFFIXES |= dict.fromkeys([".hdf5", ".h5"], "d4rl") | dict.fromkeys([".npy", ".tar", ".xz"], "gen-dgrl")
_FOLDER_MARKS = {"minari": "metadata.json", "open-x": "features.json", "atari-dqn": atari.SHARDS}
# What the libraries raise for a file that is damaged, cut short or of another kind.
_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, csv.Error, pickle.UnpicklingError)
_DAMAGE += (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)  # type: ignore[assignment]


def parts(source: Source, format: str | None = None) -> list[Part]:
    """What a source consists of, in order, after any download."""
    if format not in (None, *READERS):
        raise DatasetError(f"Unknown format {format!r}. Choose from {', '.join(READERS)}.")
    if not isinstance(source, str | os.PathLike):
        return [part for each in source for part in parts(each, format)]
    scheme, _, name = os.fspath(source).partition(":")
    if name and scheme in ("openml", "sklearn"):
        return [(name, scheme)]
    if name and scheme == "d4rl":
        return parts(d4rl_names.address(name), format)
    if name and scheme == "minari":
        return [(minari.locate(name), scheme)]
    path = download(os.fspath(source)) if name.startswith("//") else Path(source).expanduser()
    if not path.exists():
        raise DatasetError(f"There is no dataset at {path}.")
    found: list[Any] = list(_within(path, format)) if path.is_dir() else [(path, format or _format_of(path))]
    if not found:
        raise DatasetError(f"{path} holds no dataset: no file in it ends in {', '.join(SUFFIXES)}.")
    return found


def _within(folder: Path, format: str | None) -> Iterator[Part]:
    for name, mark in _FOLDER_MARKS.items():
        if format in (None, name) and any(folder.glob(mark)) and (name != "minari" or folder.name == "data"):
            yield folder, name
            return
    for path in sorted(folder.iterdir(), key=natural):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _within(path, format)
        elif path.suffix.lower() in SUFFIXES and format not in _FOLDER_MARKS:
            yield path, format or _format_of(path)


def _format_of(path: Path) -> str:
    """By the suffix, and where several layouts share one, by the names inside."""
    format = SUFFIXES.get(path.suffix.lower() or ".rlb")
    if format is None:
        raise DatasetError(f"{path} does not end in one of {', '.join(SUFFIXES)}. Give its format.")
    try:
        if format == "d4rl":
            with require("h5py", "Reading HDF5").File(path, "r") as file:
                if "step_type" in file:
                    return "v-d4rl"
                trials = [hasattr(g, "keys") and ("actions" in g or "data" in g) for g in file.values()]
                return "roboset" if any(trials) else format
        if format == "npz":
            with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
                if {"image", "discount"} <= set(file):
                    return "v-d4rl"
                if set(file) == set(gen_dgrl.NAMES) and _is_procgen(file["observations"], file["rewards"]):
                    return "gen-dgrl"
    except _DAMAGE as error:
        raise DatasetError(f"{path} is damaged, or not what its suffix says: {error}") from error
    return format


def _is_procgen(observations: np.ndarray, rewards: np.ndarray) -> bool:
    return observations.ndim == 4 and len(observations) == len(rewards) + 1


def chunks(found: Sequence[Part], options: dict[str, Any]) -> Iterator[Columns]:
    """The episodes of all the parts. Each reader gets those of the `options` that it takes."""
    takes = {format: list(inspect.signature(READERS[format]).parameters)[1:] for _, format in found}
    known = sorted(set().union(*takes.values()))
    if unknown := sorted(options.keys() - set(known)):
        raise DatasetError(f"The format {', '.join(takes)} has no option {unknown[0]!r}, only {known}.")

    def placed() -> Iterator[tuple[str, Columns]]:
        for path, format in found:
            yield str(path), {REWARD: np.empty(0)}  # Names the file, should it hold no step.
            try:
                for chunk in READERS[format](path, **{n: options[n] for n in takes[format] if n in options}):
                    yield str(path), chunk
            except DatasetError:
                raise
            except _DAMAGE as error:
                raise DatasetError(f"{path} cannot be read as {format}: {error}") from error

    return saved.alike(placed())
