"""Chosen fields of a simulator's info dicts, shown under the state's `info`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from rl_specs import Composite, Spec, Unbounded

from ..columns import Columns
from ..errors import unknown

InfoKeys = Sequence[str] | Mapping[str, Spec] | bool


class InfoReader:
    """Picks fields from info dicts. A field that is absent, as many are after a reset, reads as zeros.

    `keys` gives the fields' specs, or only their names; then `sample()` is called for one env's info.
    True stands for all the numbers in that.
    """

    def __init__(self, keys: InfoKeys, sample: Callable[[], Mapping]) -> None:
        if not isinstance(keys, Mapping):
            info = sample() if keys else {}
            names = _numeric(info) if isinstance(keys, bool) else [keys] if isinstance(keys, str) else keys
            keys = {key: _spec_like(key, info) for key in names}
        self._zeros = {key: spec.zero().numpy() for key, spec in keys.items()}
        self.specs = {"info": Composite(keys)} if keys else {}

    def __call__(self, info: Mapping) -> Columns:
        fields = {k: zero if (value := field(info, k)) is None else value for k, zero in self._zeros.items()}
        return {"info": fields} if fields else {}

    def batch(self, info: Mapping, count: int) -> Columns:
        """From a vector info. Gymnasium holds zeros or None there for the envs that did not give a field."""
        fields: Columns = {}
        for key, zero in self._zeros.items():
            values = field(info, key)
            if values is None or not np.ndim(values):
                fields[key] = [zero if values is None else values] * count
            else:
                by_row = getattr(values, "dtype", None) == np.dtype(object)
                fields[key] = [zero if value is None else value for value in values] if by_row else values
        return {"info": fields} if fields else {}


def field(info: Any, key: str) -> Any:
    """The value under `key`, where a dot may reach into a nested dict; or None."""
    if key in info:
        return info[key]
    outer, dot, rest = key.partition(".")
    return field(info[outer], rest) if dot and isinstance(info.get(outer), Mapping) else None


def row_of(info: Mapping, row: int, count: int) -> dict:
    """One env's part of the info of `count` envs, where `_key` marks those that gave `key`."""
    own = {}
    for key, value in info.items():
        marks = info.get(f"_{key}")
        if (isinstance(key, str) and key[:1] == "_" and key[1:] in info) or not (marks is None or marks[row]):
            continue
        if isinstance(value, Mapping):
            own[key] = row_of(value, row, count)
        else:
            own[key] = value[row] if getattr(value, "shape", ())[:1] == (count,) else value
    return own


def _numeric(info: Mapping, prefix: str = "") -> Iterator[str]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _numeric(value, f"{prefix}{key}.")
        elif isinstance(value, Real | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
            yield f"{prefix}{key}"


def _spec_like(key: str, info: Mapping) -> Spec:
    if (found := field(info, key)) is None:
        error = unknown("info field", key, info)
        raise ValueError(f"{error} For a field that appears later, pass info_keys={{{key!r}: spec}}.")
    value = np.asarray(found)
    if value.dtype.kind not in "biuf":
        raise ValueError(f"The info field {key!r} is a {type(found).__name__}, not a number or an array.")
    # A first value of 0 or False does not show that a number stays whole, so only arrays stay integers.
    whole = value.dtype.kind in "iu" and value.ndim > 0
    return Unbounded(value.shape, torch.int64 if whole else torch.float32)
