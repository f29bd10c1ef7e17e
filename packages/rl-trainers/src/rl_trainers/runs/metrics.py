"""What a run counts, averages and times, and the check that what updates report is finite."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from tensordict import TensorDict

from ..errors import Diverged, NotFinite

RECENT_EPISODES = 20
_HUGE = 1e15
"""Sums of the squares of such numbers are near the end of float32."""


@dataclass
class Tally:
    steps: int = 0
    episodes: int = 0
    rows: int = 0
    """Rows of metrics.csv."""
    record: float | None = None
    """The score that an evaluation has to beat for `patience`."""
    stale: int = 0
    """Evaluations since one did."""
    seconds: dict[str, float] = field(default_factory=lambda: {"train": 0.0, "sample": 0.0, "update": 0.0})
    recent: list[float] = field(default_factory=list)
    totals: dict[str, list[float]] = field(default_factory=dict)
    """Sum and count of each metric since the last row."""
    capture: dict[str, str] = field(default_factory=dict)
    """For each part of the run: "captured", or why it was not."""

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.recent) if self.recent else None

    def reached(self, target: float | None) -> bool:
        """Whether there are enough recent episodes to judge by, and their mean is at least `target`."""
        return (
            target is not None
            and len(self.recent) == RECENT_EPISODES
            and statistics.fmean(self.recent) >= target
        )

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            total = self.totals.get(name) or self.totals.setdefault(name, [0.0, 0])
            total[0] += value
            total[1] += 1

    def add_episodes(self, finished: Iterable[tuple[float, int]]) -> None:
        for episode_return, length in finished:
            self.episodes += 1
            self.recent.append(episode_return)
            self.add({"return": episode_return, "length": length})
        del self.recent[:-RECENT_EPISODES]

    def drain(self) -> dict[str, float]:
        """The means for one row."""
        means = {name: total / count for name, (total, count) in self.totals.items()}
        self.totals = {}
        self.rows += 1
        return means

    def counters(self) -> dict[str, float]:
        train, sample, update = (self.seconds[part] for part in ("train", "sample", "update"))
        split = {"train": train, "collect": train - sample - update, "sample": sample, "update": update}
        seconds = {f"{part}_seconds": round(value, 3) for part, value in split.items()}
        return {"steps": self.steps, **seconds, "episodes": self.episodes}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def finite_numbers(metrics: Mapping[str, Any], batch: TensorDict | None) -> dict[str, float]:
    """The metrics as floats. If one is not finite, the data is blamed before the arithmetic on it."""
    values: Any = list(metrics.values())
    if set(map(type, values)) == {float} and math.isfinite(sum(values)):
        return dict(metrics)
    # A GPU is asked once for all of them.
    on_gpu = bool(values) and isinstance(values[0], torch.Tensor) and not values[0].is_cpu
    numbers = dict(zip(metrics, torch.stack(values).tolist() if on_gpu else map(float, values), strict=True))
    for name, value in numbers.items():
        if not math.isfinite(value):
            if batch is not None:
                require_finite(batch)
                _require_moderate(batch, f"{name} is {value}")
            raise Diverged(f"{name} is {value} on finite data; a lower --lr may help")
    return numbers


def _require_moderate(data: TensorDict, outcome: str) -> None:
    value: Any
    for key, value in data.items(include_nested=True, leaves_only=True):
        if value.is_floating_point() and value.numel() and (size := value.abs().max().item()) >= _HUGE:
            raise NotFinite(f"{outcome}, and {key!r} holds a number of size {size:.3g}; scale that down")


class Unread:
    """Checks of data, and metrics, that stay on a GPU until all are fetched at once.

    They are judged in their order, since each kind of fault soon causes the other.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[list[Any], bool, torch.Tensor]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add_data(self, data: TensorDict) -> None:
        leaves: Any = data.items(include_nested=True, leaves_only=True)
        self._add({key: x.abs().amax() for key, x in leaves if x.is_floating_point() and x.numel()}, True)

    def add_metrics(self, metrics: Mapping[str, torch.Tensor]) -> None:
        self._add(metrics, False)

    def _add(self, scalars: Mapping[Any, torch.Tensor], is_data: bool) -> None:
        if scalars:
            self._entries.append((list(scalars), is_data, torch.stack(list(scalars.values())).detach()))

    def fetch(self) -> list[dict[str, float]]:
        """The metrics of each gradient step since the last call."""
        entries, self._entries, steps = self._entries, [], []
        values = iter(torch.cat([scalars for _, _, scalars in entries]).tolist() if entries else ())
        for names, is_data, _ in entries:
            numbers = {name: next(values) for name in names}
            if not is_data:
                steps.append(finite_numbers(numbers, None))
            elif faulty := [key for key, size in numbers.items() if not math.isfinite(size)]:
                raise NotFinite(f"{faulty[0]!r} holds {numbers[faulty[0]]}")
        return steps


def require_finite(data: TensorDict) -> None:
    value: Any
    for key, value in data.items(include_nested=True, leaves_only=True):
        # A sum is quicker, and only an overflow makes it err.
        if value.is_floating_point() and not math.isfinite(value.sum()) and not value.isfinite().all():
            raise NotFinite(f"{key!r} holds {value[~value.isfinite()][0].item()}")
