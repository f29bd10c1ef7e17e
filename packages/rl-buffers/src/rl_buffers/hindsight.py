"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .checks import MAX_COUNT, require_between
from .fields import DONE, REWARD, TERMINATED, TRUNCATED, Key, NestedKey, as_key, is_under, show
from .layout import Layout
from .leaves import Leaves, to_tensordict
from .storage import Store


@dataclass
class Hindsight:
    """Replaces the goals of a share of each batch by goals that the same episode went on to achieve.

    Args:
        reward: `(achieved [n, ...], desired [n, ...]) -> [n]`, on tensors, or TensorDicts for nested goals.
        terminated: the same for a task that ends at its goal. An n-step return or a slice stops there.
        probability: the share of draws that get a new goal.
        strategy: the goal achieved by the drawn step or any later one ("future"), or by the last ("final").
        achieved, desired: the keys of the two goals, which are also under "next".
        info: a key, such as `("next", "info")`, whose entries both functions get as a third argument.
    """

    reward: Callable[..., Any]
    terminated: Callable[..., Any] | None = None
    probability: float = 0.8
    strategy: Literal["future", "final"] = "future"
    achieved: NestedKey = ("observation", "achieved_goal")
    desired: NestedKey = ("observation", "desired_goal")
    info: NestedKey | None = None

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
        if self.info is not None:
            _shapes(layout, as_key(self.info))
        keys = ("next", *as_key(self.achieved)), as_key(self.desired)
        achieved, desired = (_shapes(layout, key) for key in keys)
        if achieved != desired:
            found = f"{show(keys[0])} has shape {achieved.get((), achieved)}"
            raise ValueError(
                f"{found}, but {show(keys[1])} has {desired.get((), desired)}. Nothing was written."
            )


def _shapes(layout: Layout, prefix: Key) -> dict[Key, list[int]]:
    keys = [key for key in layout.fields if is_under(key, prefix)] or [prefix]
    return {key[len(prefix) :]: list(layout.require(key, "Hindsight").shape) for key in keys}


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
        self.goals = self._read(slots, self.achieved)

    def _read(self, slots: np.ndarray, prefix: Key) -> Leaves:
        """The entries under `prefix`, by the rest of their keys."""
        leaves = self.store.read(slots, tuple(key for key in self.store.keys if is_under(key, prefix)))
        return {key[len(prefix) :]: value for key, value in leaves.items()}

    def outcomes(self, slots: np.ndarray) -> Leaves:
        """The reward and the flags of the steps [anchor, ...] under the new goals."""
        old = self.store.read(slots, (REWARD, TERMINATED, TRUNCATED, DONE))
        achieved, desired = self._read(slots, self.achieved), self._read(slots, self.desired)
        info = [] if self.options.info is None else [self._read(slots, as_key(self.options.info))]

        def argument(parts: Leaves) -> Any:
            rows = {key: value.flatten(0, slots.ndim - 1) for key, value in parts.items()}
            return rows[()] if () in rows else to_tensordict(rows, (slots.size,), self.store.device)

        def evaluate(function: Callable[..., Any], goals: Leaves, like: Tensor) -> Tensor:
            result = torch.as_tensor(function(*map(argument, (achieved, goals, *info))))
            if result.numel() != like.numel():
                raise ValueError(
                    f"A hindsight function gave shape {list(result.shape)} for {slots.size} goals."
                )
            return result.to(like).reshape(like.shape)

        goals = {part: _spread(goal, desired[part]) for part, goal in self.goals.items()}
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
        for part, goal in self.goals.items():
            for key in ((*self.desired, *part), ("next", *self.desired, *part)):
                if key in leaves:
                    leaves[key] = self._choose(_spread(goal, leaves[key]), leaves[key])

    def _choose(self, new: Tensor, old: Tensor) -> Tensor:
        return torch.where(self.chosen.view(-1, *(1,) * (old.ndim - 1)), new, old)


def _spread(goals: Tensor, like: Tensor) -> Tensor:
    """The goals, repeated over any dimensions between the anchor's and the goal's own."""
    between = (1,) * (like.ndim - goals.ndim)
    return goals.view(len(like), *between, *goals.shape[1:]).to(like.dtype).expand_as(like)
