"""From drawn anchors to the entries of a batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .derived import Returns
from .fields import REWARD, TERMINATED, as_numbers, is_under, show
from .hindsight import Goals
from .layout import Layout
from .leaves import Leaves
from .n_step import fit, n_step_return
from .options import Options
from .samplers import Prioritized
from .storage import Store
from .units import NStep

INDEX, WEIGHT, MASK, DISCOUNT = ("index",), ("weight",), ("mask",), ("discount",)


class Reader:
    def __init__(
        self, options: Options, layout: Layout, index: Any, store: Store, returns: Returns | None
    ) -> None:
        self.options, self.index, self.store, self.returns = options, index, store, returns
        self.unit = options.unit
        self.stacked = options.frame_stack._keys(layout) if options.frame_stack else ()
        self.keys = tuple(key for key in layout.fields if key not in self.stacked)
        self.next_keys = tuple(key for key in self.keys if key[0] == "next")
        self.own_keys = tuple(key for key in self.keys if key[0] != "next")
        self.stops_at_goals = options.hindsight is not None and options.hindsight.terminated is not None

    @staticmethod
    def check(options: Options, layout: Layout) -> None:
        """Raises if batches could not be made from such data."""
        added = {INDEX: True, WEIGHT: isinstance(options.sampler, Prioritized)}
        for key, is_added in (added | {DISCOUNT: isinstance(options.unit, NStep)}).items():
            if is_added and any(is_under(stored, key) for stored in layout.fields):
                raise ValueError(
                    f"The buffer adds its own {show(key)} to batches, which would hide that of the data. "
                    "Rename or exclude it. Nothing was written."
                )
        if isinstance(options.unit, NStep):
            layout.require(REWARD, "NStep")
            layout.require(TERMINATED, "NStep")
        if options.hindsight:
            options.hindsight._check(layout)
        if options.frame_stack:
            options.frame_stack._keys(layout)
        if options.returns:
            layout.require(REWARD, "ReturnToGo")

    def read(self, anchors: np.ndarray, weights: np.ndarray | None) -> tuple[Leaves, tuple[int, ...]]:
        options, unit = self.options, self.unit
        goals = Goals(options.hindsight, self.index, self.store, anchors) if options.hindsight else None
        slots, lengths = unit._window(self.index, anchors)
        if lengths is not None and goals and self.stops_at_goals:
            slots, lengths = _stop_at_goals(goals, slots, lengths, unit.burn_in)

        if isinstance(unit, NStep):
            leaves, last = self._read_n_steps(unit, slots, goals)
        else:
            leaves, last = self.store.read(slots, self.keys), slots
            self._finish(leaves, slots, last, goals)

        leaves[INDEX] = self._tensor(self.index.ids(slots))
        if weights is not None:
            spread = weights if lengths is None else weights[:, None].repeat(slots.shape[1], 1)
            leaves[WEIGHT] = self._tensor(spread)
        if lengths is not None and (unit._padded or self.stops_at_goals):
            position = np.arange(slots.shape[1]) - unit.burn_in
            mask = self._tensor((position >= 0) & (position < lengths[:, None]))
            # A stored mask, say of agents or tokens, keeps its shape and is false on padding as well.
            leaves[MASK] = fit(mask, leaves[MASK]) & leaves[MASK].bool() if MASK in leaves else mask
        return leaves, slots.shape

    def _finish(self, leaves: Leaves, slots: np.ndarray, last: np.ndarray, goals: Goals | None) -> None:
        """Adds what depends on other rows. The entries under "next" are those of the rows `last`."""
        if self.options.frame_stack:
            self.options.frame_stack._stack(leaves, self.stacked, self.index, self.store, slots, last)
        if goals:
            goals.relabel(leaves, last)
        if self.returns:
            leaves[self.returns.key] = self.returns.read(slots, self.store.device)
            if self.returns.step_key:
                leaves[self.returns.step_key] = self._tensor(self.returns.steps[slots])

    def _read_n_steps(self, unit: NStep, slots: np.ndarray, goals: Goals | None) -> tuple[Leaves, np.ndarray]:
        path, taken = self.index.windows(slots, 0, unit.n - 1)
        if goals and self.stops_at_goals:
            path, taken = _stop_at_goals(goals, path, taken, 0)
        last = path[:, -1].copy()
        leaves = self.store.read(slots, self.own_keys) | self.store.read(last, self.next_keys)
        self._finish(leaves, slots, last, goals)

        if goals:
            rewards = goals.outcomes(path)[REWARD]
        elif self.returns and self.returns.key == REWARD:
            rewards = self.returns.read(path, self.store.device)
        else:
            rewards = self.store.read_one(path, REWARD)
        steps, terminated = self._tensor(taken), leaves[TERMINATED].bool()
        leaves[REWARD], leaves[DISCOUNT] = n_step_return(rewards, steps, terminated, gamma=unit.gamma)
        return leaves, last

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.store.device.type == "cpu" else tensor.to(self.store.device)


def _stop_at_goals(
    goals: Goals, slots: np.ndarray, lengths: np.ndarray, start: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ends each window at its first step from `start` on that terminates under its new goal."""
    window = slots[:, start:]
    ends: Any = as_numbers(goals.outcomes(window)[TERMINATED]).reshape(*window.shape, -1).all(-1)
    lengths = np.where(ends.any(1), np.minimum(ends.argmax(1) + 1, lengths), lengths)
    columns = np.minimum(np.arange(slots.shape[1]), start + lengths[:, None] - 1)
    return np.take_along_axis(slots, columns, 1), lengths
