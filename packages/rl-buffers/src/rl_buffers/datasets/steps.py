"""What every reader yields: whole episodes end to end, as checked arrays under the library's keys."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..fields import DONE, REWARD, TERMINATED, TRUNCATED, Key, show

Columns = dict[Key, np.ndarray]
OBSERVATION, ACTION, IS_INIT, LOG_PROB = ("observation",), ("action",), ("is_init",), ("log_prob",)
_USUAL_TEXT = 256


class DatasetError(ValueError):
    """A dataset cannot be read or written. The message names the file, the place and the cause."""


def under(prefix: Key, tree: Any) -> Columns:
    """The arrays of a nested mapping or tuple, or one array, with keys that begin with `prefix`."""
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        return {prefix: np.asarray(tree)}
    return {
        key: leaf for name, part in tree.items() for key, leaf in under((*prefix, str(name)), part).items()
    }


def as_bytes(strings: Any, length: int = _USUAL_TEXT) -> np.ndarray:
    """Each string as `length` bytes of UTF-8, cut or padded with zeros."""
    encoded = [text if isinstance(text, bytes) else text.encode(errors="replace") for text in strings]
    if max(map(len, encoded), default=0) > length:
        warnings.warn(f"A dataset's text is cut to its first {length} bytes.", stacklevel=1)
    return np.array(encoded, f"S{length}").view(np.uint8).reshape(-1, length)


def require_names(where: str, found: Any, *names: str) -> None:
    for name in names:
        if name not in found:
            raise DatasetError(f"{where} has no {name!r}, only {sorted(found)}.")


def episode(
    where: str, seen: Any, action: Any, reward: Any, terminated: bool, info: Columns | None = None
) -> Columns:
    """One episode from its observations, the last one included, and the actions and rewards between them."""
    count = len(reward)
    columns: dict[Any, Any] = {}
    for key, values in under(OBSERVATION, seen).items():
        if values.shape[:1] != (count + 1,):
            found = f"{show(key)} has shape {list(values.shape)}"
            raise DatasetError(f"{where} is ragged: {found}, but {count} rewards need {count + 1} rows.")
        columns |= {key: values[:-1], ("next", *key): values[1:]}
    columns |= under(ACTION, action) | {REWARD: np.asarray(reward)} | (info or {})
    flags = {TERMINATED: (np.arange(count) == count - 1) & terminated, TRUNCATED: np.zeros(count, bool)}
    return complete(where, columns | flags)


def complete(where: str, columns: Columns, first_row: int = 0) -> Columns:
    """Checks the arrays, and adds `done`, `is_init` and any missing successors.

    An episode that stops without a flag, at the last row or where the observations jump, is truncated.
    """
    key: tuple[str, ...]
    for key in (OBSERVATION, ACTION, REWARD, TERMINATED, TRUNCATED):
        if not any(other[: len(key)] == key for other in columns):
            raise DatasetError(f"{where} has no {show(key)}, only {', '.join(map(show, columns))}.")
    count = require_rows(where, {show(key): values for key, values in columns.items()})
    columns = {key: _typed(where, key, values, first_row) for key, values in columns.items()}
    if not count:
        return columns
    terminated, cut = columns[TERMINATED], np.arange(count) == count - 1
    shown = [key for key in columns if key[0] in ("observation", "action_mask")]
    unknown = [key for key in shown if ("next", *key) not in columns]
    for key in shown:
        if key not in unknown and key[0] == "observation":
            cut[:-1] |= _jumps(where, key, columns[key], columns["next", *key])
    truncated = columns[TRUNCATED] | (cut & ~terminated)
    done = terminated | truncated
    for key in unknown:
        # Nothing is learned from a terminal observation, so the one before it may stand in.
        following = columns["next", *key] = columns[key][np.arange(count) + ~done]
        if key[0] == "action_mask":
            following[done] = True
    columns |= {TRUNCATED: truncated, IS_INIT: np.roll(done, 1)}
    if any(key[0] == "observation" for key in unknown) and (lost := truncated & ~terminated).any():
        # A time-out's successor was not recorded, so its episode has to end one step earlier.
        truncated[:-1] |= lost[1:] & ~done[:-1]
        columns = {key: values[~lost] for key, values in columns.items()}
    return columns | {DONE: columns[TERMINATED] | columns[TRUNCATED]}


def require_rows(where: str, arrays: Mapping[str, Any]) -> int:
    """The number of rows, which must be the same in every array."""
    (first, count), *others = ((name, len(array) if array.shape else 0) for name, array in arrays.items())
    for name, rows in others:
        if rows != count:
            raise DatasetError(f"{where} is ragged: {name} has {rows} rows, but {first} has {count}.")
    return count


def flags(where: str, name: str, values: np.ndarray, first_row: int = 0) -> np.ndarray:
    values = _scalars(where, name, values)
    _refuse(where, name, values, (values != 0) & (values != 1), first_row, "0 or 1")
    return values.astype(bool)


def _scalars(where: str, name: str, values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise DatasetError(f"{where}: {name} has shape {list(values.shape)}, but needs one number a step.")
    return values.reshape(len(values))


def _typed(where: str, key: Key, values: np.ndarray, first_row: int) -> np.ndarray:
    """Real numbers become float32, and whole actions int64. An observation's text becomes bytes.

    What is under `info` stays as it is.
    """
    role = key[key[0] == "next"]
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if role == "info":
        return values.astype(object) if values.dtype.kind == "U" else values
    is_text = (
        values.ndim == 1 and values.dtype.kind in "USO" and all(isinstance(x, str | bytes) for x in values)
    )
    if is_text and role == "observation" and key[-1] != role:
        return as_bytes(values)
    if values.dtype.kind not in "biuf":
        raise DatasetError(f"{where}: {show(key)} holds {values.dtype}, but needs numbers of one shape.")
    if key in (TERMINATED, TRUNCATED):
        return flags(where, show(key), values, first_row)
    if role == "action_mask":
        return values.astype(bool)
    if key in (REWARD, LOG_PROB):
        values = _scalars(where, show(key), values).astype(np.float32)
    if values.dtype.kind != "f":
        return values.astype(np.int64) if role == "action" else values
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if values.ndim <= 2:  # A depth image may mark its holes so.
        _refuse(where, show(key), values, ~np.isfinite(narrow), first_row, "a finite number")
    return narrow


def _refuse(where: str, name: str, values: np.ndarray, bad: np.ndarray, first_row: int, needs: str) -> None:
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        raise DatasetError(
            f"{where}, row {first_row + place[0]}: {name} is {values[place]}, but needs {needs}."
        )


def _jumps(where: str, key: Key, now: np.ndarray, following: np.ndarray) -> np.ndarray:
    """Where the next row does not begin at this row's successor."""
    if now.shape != following.shape:
        shapes = f"{list(now.shape)}, but its successor has {list(following.shape)}"
        raise DatasetError(f"{where}: {show(key)} has shape {shapes}.")
    if now.dtype.kind == "f":
        same = np.isclose(now[1:], following[:-1], 1e-5, 1e-6, equal_nan=True)
    else:
        same = now[1:] == following[:-1]
    return ~same.all(tuple(range(1, same.ndim)))
