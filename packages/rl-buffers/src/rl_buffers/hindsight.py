"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .checks import MAX_COUNT, require_between
from .fields import DONE, REWARD, TERMINATED, TRUNCATED, Key, NestedKey, as_key, show
from .layout import Layout
from .leaves import Leaves
from .storage import Store


@dataclass
class Hindsight:
    """Replaces the goals of a share of each batch by goals that the same episode went on to achieve.

    Args:
        reward: `(achieved [n, ...], desired [n, ...]) -> [n]`, on tensors.
        terminated: the same for a task that ends at its goal. An n-step return or a slice stops there.
        probability: the share of draws that get a new goal.
        strategy: the goal achieved by the drawn step or any later one ("future"), or by the last ("final").
        achieved, desired: the keys of the two goals, which are also under "next".
    """

    reward: Callable[[Tensor, Tensor], Any]
    terminated: Callable[[Tensor, Tensor], Any] | None = None
    probability: float = 0.8
    strategy: Literal["future", "final"] = "future"
    achieved: NestedKey = ("observation", "achieved_goal")
    desired: NestedKey = ("observation", "desired_goal")

    def __post_init__(self) -> None:
        require_between("probability", self.probability, 0, 1)
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise TypeError("reward and terminated must be functions of (achieved, desired).")
        if self.strategy not in ("future", "final"):
            raise ValueError(f"strategy must be 'future' or 'final', not {self.strategy!r}.")

    def _check(self, layout: Layout) -> None:
        layout.require(REWARD, "Hindsight")
        if self.terminated is not None:
            layout.require(TERMINATED, "Hindsight(terminated=...)")
        achieved = layout.require(("next", *as_key(self.achieved)), "Hindsight")
        desired = layout.require(as_key(self.desired), "Hindsight")
        if achieved.shape != desired.shape:
            found = f"{show(achieved.key)} has shape {list(achieved.shape)}"
            raise ValueError(
                f"{found}, but {show(desired.key)} has {list(desired.shape)}. Nothing was written."
            )


class Goals:
    """The new goals of one batch, one for each anchor."""

    def __init__(self, options: Hindsight, index: Any, store: Store, anchors: np.ndarray) -> None:
        self.options, self.store = options, store
        self.achieved: Key = ("next", *as_key(options.achieved))
        self.desired = as_key(options.desired)
        coins, fractions = index.uniform(2 * len(anchors)).reshape(2, -1)
        chosen = coins < options.probability
        slots, remaining = index.seek(anchors, np.where(chosen, MAX_COUNT, 0))
        if options.strategy == "future":
            slots, _ = index.seek(anchors, (fractions * (remaining + 1)).astype(np.int64))
        self.chosen = torch.from_numpy(chosen).to(store.device)
        self.goals: Tensor = store.read_one(slots, self.achieved)

    def outcomes(self, slots: np.ndarray) -> Leaves:
        """The reward and the flags of the steps [anchor, ...] under the new goals."""
        old = self.store.read(slots, (self.achieved, self.desired, REWARD, TERMINATED, TRUNCATED, DONE))
        achieved, desired = old.pop(self.achieved), old.pop(self.desired)

        def evaluate(function: Callable[[Tensor, Tensor], Any], goals: Tensor, like: Tensor) -> Tensor:
            result = torch.as_tensor(
                function(achieved.flatten(0, slots.ndim - 1), goals.flatten(0, slots.ndim - 1))
            )
            if result.numel() != like.numel():
                raise ValueError(
                    f"A hindsight function gave shape {list(result.shape)} for {slots.size} goals."
                )
            return result.to(like).reshape(like.shape)

        goals = self._spread(desired)
        new = {REWARD: evaluate(self.options.reward, goals, old[REWARD])}
        if self.options.terminated is not None:
            was = old[TERMINATED].bool()
            # An end that the old goal does not explain, such as a fall, is an end under any goal.
            now = evaluate(self.options.terminated, goals, was) | (
                was & ~evaluate(self.options.terminated, desired, was)
            )
            # An episode that stopped at the old goal is, for the new one, merely cut short.
            truncated = (was & ~now) | (old[TRUNCATED].bool() if TRUNCATED in old else False)
            new |= {TERMINATED: now, TRUNCATED: truncated, DONE: now | truncated}
        return {key: self._choose(value.to(old[key]), old[key]) for key, value in new.items() if key in old}

    def relabel(self, leaves: Leaves, last: np.ndarray) -> None:
        leaves.update(self.outcomes(last))
        for key in (self.desired, ("next", *self.desired)):
            if key in leaves:
                leaves[key] = self._choose(self._spread(leaves[key]), leaves[key])

    def _spread(self, like: Tensor) -> Tensor:
        """The goals, repeated over any dimensions between the anchor's and the goal's own."""
        between = (1,) * (like.ndim - self.goals.ndim)
        goals = self.goals.view(len(like), *between, *self.goals.shape[1:]).to(like.dtype)
        return goals.expand_as(like)

    def _choose(self, new: Tensor, old: Tensor) -> Tensor:
        return torch.where(self.chosen.view(-1, *(1,) * (old.ndim - 1)), new, old)
