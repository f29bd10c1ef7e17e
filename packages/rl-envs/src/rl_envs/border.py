"""The border: what a host simulator returns becomes new columns that hold to the specs, or an `EnvError`."""

import numbers
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical

from .columns import Columns
from .errors import EnvError
from .specs import placeholder

# After the first results, only a sample of real numbers is held to its bounds and its dtype's range.
_FIRST_RESULTS, _THEN_EVERY = 1000, 61
RESET_GAVE, STEP_GAVE = "The env's reset gave", "The env's step gave"
_ENDINGS = ("terminated", "truncated", "agent_terminated")


def described(value: Any) -> str:
    """A value in a few words, on one line."""
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        return f"an array of shape {tuple(value.shape)}"
    return " ".join(reprlib.repr(value).split())


class Border:
    """`source` begins each message, as `STEP_GAVE` does. `groups` names the agents in them."""

    def __init__(
        self, spec: Composite, source: str, groups: Mapping[str, Sequence[str]] = {}, path: tuple = ()
    ) -> None:
        self._source, self._path = source, path
        self._takers: dict[str, Any] = {
            key: (Border if isinstance(part, Composite) else Entry)(part, source, groups, (*path, key))
            for key, part in spec.items()
        }
        self._plan: list[tuple[str, Any, Any, Any]] = []
        self._results = self._count = 0

    def stack(self, results: Sequence[Any]) -> Columns:
        """Columns from one dict for each env."""
        self._results = number = self._results + 1
        if number > _FIRST_RESULTS and number % _THEN_EVERY and len(results) == self._count:
            try:
                columns = {}
                for key, dtype, shape, stack in self._plan:
                    values = []
                    for result in results:
                        values.append(result[key])
                    if dtype is None or (column := np.array(values, dtype)).shape != shape:
                        column = stack(values)
                    columns[key] = column
                return columns
            except (LookupError, TypeError, ValueError, RuntimeError):
                pass  # The careful way names the fault.
        try:
            entries = {key: [result[key] for result in results] for key in self._takers}
        except (LookupError, TypeError):
            raise self._lacking(results) from None
        if len(results) != self._count:
            self._count = len(results)
            self._plan = [
                (key, getattr(each, "quick", None), (self._count, *getattr(each, "shape", ())), each.stack)
                for key, each in self._takers.items()
            ]
        return {key: taker.stack(entries[key]) for key, taker in self._takers.items()}

    def batch(self, result: Columns, count: int) -> Columns:
        """Columns from one dict whose values have a row for each of `count` envs."""
        return {key: taker.batch(result[key], count) for key, taker in self._takers.items()}

    def _lacking(self, results: Sequence[Any]) -> EnvError:
        pairs = ((key, result) for key in self._takers for result in results)
        key, wrong = next(
            (k, result) for k, result in pairs if not isinstance(result, Mapping) or k not in result
        )
        found = f"only {list(wrong)}" if isinstance(wrong, Mapping) else described(wrong)
        return EnvError(f"{self._source} {found}, but the env declares {'.'.join((*self._path, key))}.")


class Entry:
    """One leaf of the specs."""

    def __init__(self, spec: Any, source: str, groups: Mapping[str, Sequence[str]], path: tuple) -> None:
        self._spec, self._source, self._name = spec, source, ".".join(path)
        self._shape, self._dtype = tuple(spec.shape), placeholder(spec).dtype
        self._agents = groups.get(path[1], ()) if len(path) > 1 else ()
        self._is_ending, self._results = path[0] in _ENDINGS, 0
        self._largest = float(np.finfo(self._dtype).max) if self._dtype.kind == "f" else 0.0
        self._check: Any = None
        if isinstance(spec, Categorical | MultiCategorical | Binary) and self._dtype.kind in "iu":
            self._unsigned = np.dtype(f"u{self._dtype.itemsize}")
            counts: Any = spec.n if isinstance(spec, Categorical) else 2
            counts = spec.counts if isinstance(spec, MultiCategorical) else counts
            last = np.broadcast_to(np.asarray(counts) - 1, self._shape)
            self._last, self._check = last[None].astype(self._unsigned), self._require_categories
        elif isinstance(spec, Bounded):
            self._low, self._high = spec.low.numpy(force=True), spec.high.numpy(force=True)
            whole = self._dtype.kind in "iu" and np.iinfo(self._dtype)
            if not (whole and (self._low == whole.min).all() and (self._high == whole.max).all()):
                self._check = self._watch_bounds
        self.shape, self.quick = self._shape, self._dtype if self._largest or self._is_ending else None
        """`quick` is the dtype of real numbers and endings, which NumPy may convert unchecked."""

    def stack(self, values: Any) -> np.ndarray:
        """A new column from one value for each env."""
        try:
            column = np.array(values)
        except (ValueError, TypeError, RuntimeError):
            column = self._mended(values)
        if column.shape[1:] != self._shape:
            column = self._mended(values)
        if column.dtype is not self._dtype:
            column = self._cast(column if column.dtype.kind in "fbiu" else self._mended(values))
        if self._check is not None:
            self._check(column)
        return column

    def batch(self, values: Any, count: int) -> np.ndarray:
        if not (isinstance(values, Sequence) or bool(getattr(values, "ndim", None))) or len(values) != count:
            raise self._error(described(values), f"a row for each of {count} envs")
        return self.stack(values)

    def _mended(self, values: Any) -> np.ndarray:
        """Takes value by value what has one plain meaning, and names what has none."""
        if not self._agents:
            return np.array([self._fitted(value, self._shape) for value in values])
        rows = [list(zip(self._agents, value, strict=True)) for value in values]
        return np.array([[self._fitted(x, self._shape[1:], f" for {who}") for who, x in row] for row in rows])

    def _fitted(self, value: Any, shape: tuple[int, ...], where: str = "") -> np.ndarray:
        declared = f"numbers of shape {shape}" if shape else "one flag" if self._is_ending else "one number"
        if value is None and self._is_ending:
            value = False
        try:
            array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            if not (isinstance(value, Sequence) and shape[:1] == (len(value),)):
                raise self._error(described(value), declared, where) from None
            return np.array([self._fitted(x, shape[1:], f"[{i}]{where}") for i, x in enumerate(value)])
        if array.dtype.kind not in "fbiu":
            for item in array.ravel().tolist():
                if isinstance(item, complex) or not isinstance(item, numbers.Number | np.bool_):
                    raise self._error(described(array.tolist()), declared, where)
            array = array.astype(np.float64)
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise self._error(described(array), declared, where)
        return array.reshape(shape)

    def _cast(self, column: np.ndarray) -> np.ndarray:
        if self._largest:
            if column.itemsize > self._dtype.itemsize and not np.vdot(column, column) < self._largest:
                self._refuse(column, np.isfinite(column) & (abs(column) > self._largest), self._dtype.name)
            return column.astype(self._dtype)
        if column.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                cast = column.astype(np.int64 if self._is_ending else self._dtype)
        else:
            cast = column if self._is_ending else column.astype(self._dtype)
        self._refuse(column, cast != column, "a flag" if self._is_ending else self._dtype.name)
        return cast.astype(self._dtype, copy=False)

    def _require_categories(self, column: np.ndarray) -> None:
        wrong = column.view(self._unsigned) > self._last  # As unsigned, a negative number is large.
        if np.count_nonzero(wrong):
            at = _first(wrong)
            start = int(np.broadcast_to(np.asarray(self._spec.start), self._shape)[at[1:]])
            declared = f"the categories {start} to {start + int(self._last[0][at[1:]])}"
            raise self._error(str(int(column[at]) + start), declared, self._place(at))

    def _watch_bounds(self, column: np.ndarray) -> None:
        self._results += 1
        if self._results > _FIRST_RESULTS and self._results % _THEN_EVERY:
            return
        if np.count_nonzero(wrong := (column < self._low) | (column > self._high)):
            at, self._check = _first(wrong), None
            bounds = f"the bounds {self._low[at[1:]]!s} to {self._high[at[1:]]!s}"
            warnings.warn(
                f"{self._error(str(column[at]), bounds, self._place(at))} It is kept.", stacklevel=1
            )

    def _refuse(self, column: np.ndarray, wrong: np.ndarray, holder: str) -> None:
        if np.count_nonzero(wrong):
            at = _first(wrong)
            raise self._error(str(column[at]), f"{holder}, which cannot hold that", self._place(at))

    def _place(self, at: tuple[int, ...]) -> str:
        index, who = (at[2:], f" for {self._agents[at[1]]}") if self._agents else (at[1:], "")
        return f"{list(index) or ''}{who}"

    def _error(self, found: str, declared: str, where: str = "") -> EnvError:
        return EnvError(f"{self._source} {found} as {self._name}{where}, but the env declares {declared}.")


def _first(wrong: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())
