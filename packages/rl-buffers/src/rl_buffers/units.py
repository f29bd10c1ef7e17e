"""What one draw gives: a step, or a window of steps round it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .checks import MAX_COUNT, require_between, require_count
from .fields import NestedKey, as_key

Window = tuple[np.ndarray, np.ndarray | None]


class Unit:
    """The base of all units."""

    burn_in: int = 0
    _padded = False

    def _rules(self) -> dict[str, Any]:
        """What an anchor needs round it (see Rules in csrc/index.h)."""
        return {}

    def _window(self, index: Any, anchors: np.ndarray) -> Window:
        """The slots to read. If there are several for each anchor, also how many from it on are valid."""
        return anchors, None

    def _has_width(self, width: int) -> bool:
        """Whether batches can be [batch, width]."""
        return False


@dataclass
class Steps(Unit):
    """Single steps: a batch is [batch]."""


@dataclass
class NStep(Unit):
    """Steps whose `next` lies up to `n` steps on, with the discounted sum of the rewards in between.

    `discount` is the factor for the bootstrap value: gamma ** (steps taken), or 0 after a termination.
    Fewer steps are taken at the end of an episode and among a stream's newest rows.
    """

    n: int
    gamma: float = 0.99

    def __post_init__(self) -> None:
        require_count("n", self.n)
        require_between("gamma", self.gamma, 0, 1)


@dataclass
class Slices(Unit):
    """Consecutive steps of one episode: a batch is [batch, burn_in + length].

    Args:
        pad: also draw slices that are cut short by the end of their episode or stream. They repeat their
            last step, which `mask` marks false.
        burn_in: this many earlier steps come first and are false in `mask`. Where the episode has fewer,
            its first step is repeated.
        stride: slices begin only at every so many steps of an episode.
    """

    length: int
    pad: bool = False
    burn_in: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        require_count("length", self.length)
        require_count("burn_in", self.burn_in, 0)
        require_count("stride", self.stride)
        self._padded = self.pad or self.burn_in > 0

    def _rules(self) -> dict[str, Any]:
        return {"history": self.burn_in, "future": 0 if self.pad else self.length - 1, "stride": self.stride}

    def _window(self, index: Any, anchors: np.ndarray) -> Window:
        return index.windows(anchors, self.burn_in, self.length - 1)

    def _has_width(self, width: int) -> bool:
        return width == self.burn_in + self.length


@dataclass
class Episodes(Unit):
    """Whole finished episodes: a batch is [batch, longest], padded like `Slices`, with a `mask`."""

    _padded = True

    def _rules(self) -> dict[str, Any]:
        return {"whole": True, "stride": 2**62}

    def _window(self, index: Any, anchors: np.ndarray) -> Window:
        _, remaining = index.seek(anchors, np.full(anchors.shape, MAX_COUNT))
        return index.windows(anchors, 0, int(remaining.max()))

    def _has_width(self, width: int) -> bool:
        return width > 0


@dataclass
class Groups(Unit):
    """`size` rows with the same integer at `key`, such as the completions of a prompt: [batch, size].

    The rows of a key fill one group after another in the order written. Only whole groups are drawn.
    """

    size: int
    key: NestedKey = "group"

    def __post_init__(self) -> None:
        require_count("size", self.size)
        self.key = as_key(self.key)

    def _rules(self) -> dict[str, Any]:
        return {"group": self.size, "future": self.size - 1, "stride": self.size}

    def _window(self, index: Any, anchors: np.ndarray) -> Window:
        return index.windows(anchors, 0, self.size - 1)

    def _has_width(self, width: int) -> bool:
        return width == self.size
