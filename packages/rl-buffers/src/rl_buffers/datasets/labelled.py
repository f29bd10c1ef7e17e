"""Labelled tables as episodes of one step: the features are the observation, and the label is the action."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..extras import require
from ..fields import REWARD, TERMINATED, TRUNCATED
from .csv_file import CsvFile
from .steps import ACTION, OBSERVATION, Columns, DatasetError, complete

_MOST_CATEGORIES, _MOST_CELLS = 1000, 500_000_000
_BUNDLED = ("digits", "iris", "wine", "breast_cancer")
_MISSING = ("", "?", "na", "n/a", "nan", "null", "none")


def read_sklearn(name: str) -> Iterator[Columns]:
    if name not in _BUNDLED:
        raise DatasetError(f"scikit-learn bundles no labelled table {name!r}, only {', '.join(_BUNDLED)}.")
    table = getattr(_sklearn(), f"load_{name}")()
    columns = dict(zip(table.feature_names, table.data.T, strict=True))
    yield labelled(f"sklearn:{name}", columns | {"label": table.target}, "label")


def read_openml(name: str, *, version: int | str = "active", label: str | None = None) -> Iterator[Columns]:
    """`name` is a table's name or its number."""
    require("pandas", "Reading OpenML")
    which = {"data_id": int(name)} if name.isdecimal() else {"name": name, "version": version}
    table = _sklearn().fetch_openml(**which, target_column=label or "default-target", as_frame="auto")
    if len(table.target_names) != 1:
        raise DatasetError(f"openml:{name} has the targets {table.target_names}. Name one column as label.")
    if table.frame is None:  # a sparse table
        if math.prod(table.data.shape) > _MOST_CELLS:
            raise DatasetError(
                f"openml:{name} has more than {_MOST_CELLS:,} cells once its zeros are filled in."
            )
        columns = dict(zip(table.feature_names, table.data.toarray().T, strict=True))
        columns[table.target_names[0]] = np.asarray(table.target)
    else:
        columns = {
            title: np.asarray(column, object if column.dtype == "category" else None)
            for title, column in table.frame.items()
        }
    if label is None and columns[table.target_names[0]].dtype.kind in "iuf":
        raise DatasetError(
            f"The target {table.target_names[0]!r} of openml:{name} is a number, as in regression. "
            "If its values are classes, give its name as label."
        )
    yield labelled(f"openml:{name}", columns, table.target_names[0])


def _sklearn() -> Any:
    return require("sklearn.datasets", "Reading this table", install="scikit-learn")


def from_text(file: CsvFile, label: str) -> dict[str, np.ndarray]:
    """Each column as numbers if most of its cells are, and else as categories. Gaps become NaN."""
    rows = list(file.rows())
    if not rows:
        raise DatasetError(f"{file.path} has a header, but no rows.")
    lines, columns = np.array([line for line, _ in rows]), {}
    names = [
        label if name.lower() == label.lower() and label not in file.names else name for name in file.names
    ]
    for name, cells in zip(names, zip(*(cells for _, cells in rows), strict=True), strict=False):
        if name in columns:
            raise DatasetError(f"{file.path} has two columns named {name!r}.")
        given = np.array([cell.lower() not in _MISSING[: 1 if name == label else None] for cell in cells])
        words = np.array([unicodedata.normalize("NFKC", cell) for cell in cells], object)[given]
        numeric = 2 * sum(not math.isnan(file.number(word)) for word in words) >= len(words)
        column = np.full(len(cells), math.nan, float if numeric else object)
        column[given] = file.numbers(name, words.tolist(), lines[given].tolist()) if numeric else words
        if name == label and not given.all():
            raise DatasetError(f"{file.path}, line {lines[given.argmin()]}: the label {label!r} is empty.")
        if name:  # The index that pandas writes has no name.
            columns[name] = column
    return columns


def labelled(where: str, columns: Mapping[str, np.ndarray], label: str) -> Columns:
    """Labels are numbered in sorted order. Categories become one-hot, and a missing number the mean."""
    if label not in columns or len(columns) < 2:
        raise DatasetError(
            f"{where} needs features and the column {label!r}, but has {list(columns)!s:.400}."
        )
    if missing := [row for row, value in enumerate(columns[label]) if value is None or value != value]:
        raise DatasetError(f"{where}, row {missing[0]}: the label {label!r} is missing.")
    action = _numbered(where, label, columns[label])
    features = np.concatenate([_features(where, n, values) for n, values in columns.items() if n != label], 1)
    ones = np.ones(len(action), bool)
    steps = {OBSERVATION: features, ACTION: action, REWARD: ones, TERMINATED: ones, TRUNCATED: ~ones}
    return complete(where, steps)


def _numbered(where: str, name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        values = values.astype(str)
        values = values.astype(np.int64) if np.char.isdecimal(values).all() else values
    kinds, numbers = np.unique(values, return_inverse=True)
    if len(kinds) > _MOST_CATEGORIES:
        found = f"{len(kinds):,} different values, but categories are limited to {_MOST_CATEGORIES:,}"
        raise DatasetError(f"{where}: {name!r} has {found}.")
    return numbers


def _features(where: str, name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        numbers = _numbered(where, name, values)
        return np.eye(numbers.max() + 1, dtype=np.float32)[numbers]
    gaps = np.isnan(values := values.astype(np.float32))
    return np.where(gaps, 0 if gaps.all() else values[~gaps].mean(), values)[:, None]
