"""A run's settings and metrics, read without torch. The run may still be training."""

import csv
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.settings import read_settings
from ..errors import RunError

MAX_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Record:
    path: Path
    settings: dict[str, Any]
    columns: dict[str, np.ndarray]
    """Those of metrics.csv, with NaN for an empty cell."""

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls(path, read_settings(path / "config.yaml"), _read_columns(path / "metrics.csv"))

    def series(self, *names: str) -> list[np.ndarray]:
        """The named columns, in the rows where all of them hold a finite number."""
        if not set(names) <= self.columns.keys():
            return [np.empty(0) for _ in names]
        table = np.stack([self.columns[name] for name in names])
        return list(table[:, np.isfinite(table).all(0)])


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each path that is a run, and all runs at any depth in those that are not. No run is listed twice."""
    runs: dict[Path, Path] = {}
    for path in paths:
        found = []
        for folder, inside, files in os.walk(path):
            # A population stands for its best member, of which members/ holds a second copy.
            inside[:] = ["best"] if "evolution.yaml" in files else sorted(inside)
            if "config.yaml" in files and "metrics.csv" in files:
                found.append(Path(folder))
                inside.clear()
        if not found:
            raise RunError(f"{path} holds no run: a run is a folder with config.yaml and metrics.csv.")
        runs |= {run.resolve(): run for run in found}
    return list(runs.values())


def _read_columns(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RunError(f"{path} is larger than 256 MiB, the limit for a run's metrics.")
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [(number, row) for number, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    except (UnicodeError, csv.Error) as error:
        raise RunError(f"{path} is not CSV in UTF-8: {error}") from None
    names = [name.strip() for name in lines.pop(0)[1]] if lines else []
    for separator, plural in {";": "semicolons", "\t": "tabs"}.items():
        if len(names) == 1 and separator in names[0]:
            raise RunError(f"{path} has {plural} between its cells. Save it with commas and decimal points.")
    if "steps" not in names:
        raise RunError(f"{path} should start with a line of names between commas, one of them `steps`.")
    if lines and len(lines[-1][1]) < len(names):
        lines.pop()  # The run is writing this line, or was killed while it did.
    table = np.empty((len(lines), len(names)))
    for values, (number, row) in zip(table, lines, strict=True):
        if len(row) != len(names):
            raise RunError(f"{path}, line {number}: found {len(row)} cells under {len(names)} names.")
        try:
            values[:] = [float(cell.strip() or "nan") for cell in row]
        except ValueError as error:
            raise RunError(f"{path}, line {number}: {error!s:.100}") from None
    return dict(zip(names, table[np.argsort(table[:, names.index("steps")], kind="stable")].T, strict=True))
