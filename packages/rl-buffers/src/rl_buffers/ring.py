"""The rows and priorities of a `DeviceBuffer`. No operation here reads a value on the host."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from .n_step import n_step_return
from .units import NStep


class Ring:
    """The newest `capacity` rows. The one written as number `n` lies in slot `n % capacity`."""

    def __init__(
        self, capacity: int, like: TensorDict, n_step: NStep | None, priorities: "Priorities | None"
    ) -> None:
        self.capacity, self.written, self.size = capacity, 0, 0
        self._n_step, self.priorities = n_step, priorities
        self.device = device = like.get("is_init").device
        self.rows: Any = like.apply(
            lambda leaf: leaf.new_zeros(capacity, *leaf.shape[1:]), batch_size=[capacity]
        )
        self._gaps = torch.zeros(capacity, dtype=torch.int64, device=device)

    def write(self, rows: TensorDict, gaps: Tensor | int, priority: Tensor | None = None) -> None:
        """`gaps` says how many rows later the next one of the same env comes, or will come. 0 is never."""
        self.written, self.size = self.written + len(rows), min(self.size + len(rows), self.capacity)
        slots = self.newest(len(rows))
        self.rows[slots] = rows
        self._gaps[slots] = gaps if isinstance(gaps, Tensor) else torch.full_like(slots, gaps)
        if self.priorities is not None:
            self.priorities.admit(slots, priority)

    def newest(self, count: int) -> Tensor:
        """The slots of the last `count` rows, oldest first."""
        return torch.arange(self.written - count, self.written, device=self.device) % self.capacity

    def read(self, slots: Tensor) -> TensorDict:
        batch = self.rows[slots].set("index", slots)
        if self._n_step is None:
            return batch
        done, is_init = self.rows.get(("next", "done")), self.rows.get("is_init")
        path, steps = [last := slots], torch.ones_like(slots)
        for _ in range(self._n_step.n - 1):
            gap, newer = self._gaps[last], (self.written - 1 - last) % self.capacity
            following = (last + gap) % self.capacity
            goes_on = (gap > 0) & (gap <= newer) & ~(done[last] | is_init[following])
            path.append(last := torch.where(goes_on, following, last))
            steps += goes_on
        outcome, rewards = (
            self.rows.get("next")[last],
            self.rows.get(("next", "reward"))[torch.stack(path, 1)],
        )
        total, discount = n_step_return(rewards, steps, outcome.get("terminated"), gamma=self._n_step.gamma)
        return batch.set("next", outcome.set("reward", total)).set("discount", discount)


class Priorities:
    """A sum tree of two levels: a GPU pays for each level, and hardly for its width."""

    def __init__(self, capacity: int, alpha: float, device: torch.device) -> None:
        self.alpha, self._width = alpha, math.isqrt(capacity - 1) + 1
        self._blocks = torch.zeros(self._width, self._width, dtype=torch.float64, device=device)
        self.values = self._blocks.view(-1)
        """By slot, and 0 where there is no row."""
        self._sums, self._highest = self._blocks.new_zeros(self._width), self._blocks.new_zeros(self._width)
        self._lowest = torch.full_like(self._sums, math.inf)

    def admit(self, slots: Tensor, priority: Tensor | None) -> None:
        """New rows in adjacent slots. By default they get the highest priority among the rows that stay."""
        # One slot of each block. The extremes stand for the blocks where the slots wrap round.
        spread = slots[:: self._width], slots[-1:], torch.stack(slots.aminmax())
        blocks = torch.cat(spread) // self._width
        if priority is None:
            self.values.index_fill_(0, slots, 0.0)
            self._refresh(blocks)
            highest = self._highest.amax()
            priority = torch.where(highest > 0, highest, 1.0)
        self.values[slots] = priority
        self._refresh(blocks)

    def update(self, slots: Tensor, priority: Tensor) -> None:
        # The largest of several for one slot holds: a GPU does not write them in any order.
        self.values.scatter_reduce_(0, slots, priority, "amax", include_self=False)
        self._refresh(slots // self._width)

    def sample(self, count: int, beta: float) -> tuple[Tensor, Tensor]:
        """Slots, and importance weights of which the largest possible one is 1."""
        fractions = torch.rand(2, count, 1, dtype=torch.float64, device=self.values.device)
        blocks = _pick(self._sums, fractions[0, :, 0])
        slots = blocks * self._width + _pick(self._masses(self._blocks[blocks]), fractions[1])[:, 0]
        return slots, ((self._lowest.amin() / self.values[slots]) ** (self.alpha * beta)).float()

    def _masses(self, priorities: Tensor) -> Tensor:
        # A priority that is not finite counts as 0: refusing it would wait for the device.
        return torch.where((priorities > 0) & (priorities < math.inf), priorities**self.alpha, 0.0)

    def _refresh(self, blocks: Tensor) -> None:
        priorities = self._blocks[blocks]
        self._sums[blocks] = self._masses(priorities).sum(1)
        self._highest[blocks] = priorities.amax(1)
        self._lowest[blocks] = torch.where(priorities > 0, priorities, math.inf).amin(1)


def _pick(masses: Tensor, fractions: Tensor) -> Tensor:
    """The places along the last dimension that lie at `fractions` of the total. None has a mass of 0."""
    # A parallel sum may rise by a rounding error at an empty place, so those repeat the sum before them.
    sums = torch.where(masses > 0, masses.cumsum(-1), 0.0).cummax(-1).values
    return torch.searchsorted(sums, (1 - fractions) * sums[..., -1:])
