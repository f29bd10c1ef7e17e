"""Averages what updates report between two rows of `metrics.csv`, and notices when it is not finite."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict

from .errors import NotFinite


class Averages:
    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = {}

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            total = self._totals.setdefault(name, [0.0, 0])
            total[0] += value
            total[1] += 1

    def drain(self) -> dict[str, float]:
        means = {name: total / count for name, (total, count) in self._totals.items()}
        self._totals = {}
        return means

    def state_dict(self) -> dict[str, Any]:
        return self._totals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state


def finite_numbers(metrics: Mapping[str, torch.Tensor], batch: TensorDict) -> dict[str, float]:
    """The metrics as floats. If one is not finite, the data is blamed before the arithmetic on it."""
    numbers = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
    for name, value in numbers.items():
        if not math.isfinite(value):
            require_finite(batch)
            raise NotFinite(f"{name} is {value} on finite data; a lower --lr may help")
    return numbers


def require_finite(data: TensorDict) -> None:
    for key, value in data.items(include_nested=True, leaves_only=True):
        if value.is_floating_point() and not value.isfinite().all():
            raise NotFinite(f"{key!r} holds {value[~value.isfinite()][0].item()}")
