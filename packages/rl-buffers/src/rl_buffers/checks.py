"""Checks on arguments."""

from numbers import Integral, Real
from typing import Any

MAX_COUNT = 2**31 - 1


def require_count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not lowest <= int(value) <= MAX_COUNT:
        raise ValueError(f"{name} must lie between {lowest} and {MAX_COUNT:,}, not {int(value):,}.")
    return int(value)


def require_between(name: str, value: Any, lowest: float, highest: float) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not lowest <= float(value) <= highest:
        raise ValueError(f"{name} must lie between {lowest:g} and {highest:g}, not {value}.")
