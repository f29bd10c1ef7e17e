"""How likely each row is to be drawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .checks import require_between, require_count

Sampled = tuple[np.ndarray, np.ndarray | None]


class EmptyError(ValueError):
    """The buffer has too little to draw for this sample."""


@dataclass
class Linear:
    """A value that goes from `start` to `end` over a number of sampled `batches`, and then stays."""

    start: float
    end: float
    batches: int

    def __post_init__(self) -> None:
        require_count("batches", self.batches)

    def __call__(self, batch: int) -> float:
        return (
            self.end if batch >= self.batches else self.start + (self.end - self.start) * batch / self.batches
        )


class Sampler:
    """The base of all samplers."""

    def _rules(self) -> dict[str, Any]:
        """What the index has to keep track of (see Rules in csrc/index.h)."""
        return {}

    def _begin_epoch(self, index: Any, count: int) -> None:
        """Starts a new pass over the rows, if the last one is over."""

    def _can_sample(self, index: Any, count: int) -> bool:
        return index.available > 0

    def _sample(self, index: Any, count: int) -> Sampled | None:
        """The slots of the anchors and their importance weights, or None if there are too few."""
        return index.draw(count, 0.0, False) if self._can_sample(index, count) else None


@dataclass
class Uniform(Sampler):
    """Every row is as likely as any other, each time."""


@dataclass
class WithoutReplacement(Sampler):
    """Every row once in each epoch. The last batch of an epoch is short, or left out with `drop_last`."""

    drop_last: bool = False

    def _rules(self) -> dict[str, Any]:
        return {"takes": True}

    def _can_sample(self, index: Any, count: int) -> bool:
        return index.available >= (count if self.drop_last else 1)

    def _begin_epoch(self, index: Any, count: int) -> None:
        if not self._can_sample(index, count):
            index.refill()

    def _sample(self, index: Any, count: int) -> Sampled | None:
        return index.draw(min(count, index.available), 0.0, False) if self._can_sample(index, count) else None


@dataclass
class ConsumeOnce(Sampler):
    """Every row at most once, in random order. `buffer.available` counts those that are left."""

    def _rules(self) -> dict[str, Any]:
        return {"takes": True}

    def _can_sample(self, index: Any, count: int) -> bool:
        return index.available >= count


@dataclass
class Recent(Sampler):
    """A row's chance halves with every `half_life` steps that are written after it."""

    half_life: float

    def __post_init__(self) -> None:
        require_between("half_life", self.half_life, 0.01, 1e15)

    def _rules(self) -> dict[str, Any]:
        return {"weighted": True, "half_life": self.half_life}


@dataclass
class Prioritized(Sampler):
    """Prioritized experience replay (Schaul et al., 2016). A row's chance goes with priority ** alpha.

    Batches have a `weight`, scaled so that the largest in the buffer is 1. `alpha` and `beta` may be `Linear`
    schedules, and may be assigned at any time: `buffer.sampler.beta = 0.7`.

    Args:
        epsilon: added to each priority that is given. Without it, a row of priority 0 is never drawn.
        eta: a slice's priority is eta * max + (1 - eta) * mean over its steps (Kapturowski et al., 2019).
    """

    alpha: float | Linear = 0.6
    beta: float | Linear = 0.4
    epsilon: float = 0.0
    eta: float = 0.9

    def __setattr__(self, name: str, value: Any) -> None:
        for number in (value.start, value.end) if isinstance(value, Linear) else (value,):
            require_between(name, number, 0, 4 if name == "alpha" else 1)
        super().__setattr__(name, value)

    def _rules(self) -> dict[str, Any]:
        return {"weighted": True}

    def _can_sample(self, index: Any, count: int) -> bool:
        return index.total > 0

    def _exponent(self, batch: int) -> float:
        """A new alpha costs a pass over all priorities, so a schedule moves it in steps of 0.01."""
        if not isinstance(self.alpha, Linear):
            return self.alpha
        alpha = self.alpha(batch)
        return alpha if alpha in (self.alpha.start, self.alpha.end) else round(alpha, 2)

    def _beta(self, batch: int) -> float:
        return self.beta(batch) if isinstance(self.beta, Linear) else self.beta

    def _sample(self, index: Any, count: int) -> Sampled | None:
        batch = index.batches
        if (alpha := self._exponent(batch)) != index.alpha:
            index.alpha = alpha
        return index.draw(count, self._beta(batch), True) if self._can_sample(index, count) else None
