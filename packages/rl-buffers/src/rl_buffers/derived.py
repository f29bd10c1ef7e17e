"""Entries that are worked out from a step's neighbours: frame stacks and returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _core
from .checks import require_between, require_count
from .fields import REWARD, Field, Key, NestedKey, as_key, is_under
from .layout import Layout
from .leaves import Leaves
from .memory import Memory
from .storage import Store


@dataclass
class FrameStack:
    """Steps are written with one frame at `key`, and sampled with the last `frames` in a new first dimension.

    An episode's first frame is repeated to fill its first stacks. If the environment stacks the frames
    itself, use `Storage(once=key, frames=...)` instead.
    """

    frames: int
    key: NestedKey = "observation"

    def __post_init__(self) -> None:
        require_count("frames", self.frames)
        self.key = as_key(self.key)

    def _keys(self, layout: Layout) -> tuple[Key, ...]:
        prefix = as_key(self.key)
        keys = [key for key in layout.fields if is_under(key, prefix)] or [prefix]
        return tuple(layout.require(key, "FrameStack").key for key in keys)

    def _stack(
        self, leaves: Leaves, keys: tuple[Key, ...], index: Any, store: Store, slots: Any, last: Any
    ) -> None:
        """Stacks the frames that end at `slots`, and those that end after `last`."""
        stacks = store.read(index.windows(slots, self.frames - 1, 0)[0], keys)
        leaves.update(stacks)
        if last is not slots:
            stacks = store.read(index.windows(last, self.frames - 1, 0)[0], keys)
        for key, frames in stacks.items():
            if (newest := leaves.get(("next", *key))) is not None:
                older = frames.narrow(slots.ndim, 1, self.frames - 1)
                leaves["next", *key] = torch.cat([older, newest.unsqueeze(slots.ndim)], slots.ndim)


@dataclass
class ReturnToGo:
    """Adds at `key` the sum of the rewards from each step to the end of its episode, discounted by `gamma`.

    Steps are drawn only once their episode has ended. With `key=("next", "reward")` it densifies a sparse
    reward: every step gets the reward that is still to come. At `step_key` it adds how many steps of the
    episode came before, among those that the buffer held when it ended.
    """

    gamma: float = 1.0
    key: NestedKey = "return_to_go"
    step_key: NestedKey | None = None

    def __post_init__(self) -> None:
        require_between("gamma", self.gamma, 0, 1)
        self.key = as_key(self.key)
        self.step_key = None if self.step_key is None else as_key(self.step_key)


class Returns:
    """The returns of finished episodes, computed once as each one ends."""

    def __init__(self, options: ReturnToGo, memory: Memory, reward: Field, capacity: int) -> None:
        self.key, self.gamma, self.shape = as_key(options.key), options.gamma, reward.shape
        data = memory.array("returns", 4 * capacity * math.prod(self.shape))
        self.values = data.view(np.float32).reshape(capacity, -1)
        self.step_key = None if options.step_key is None else as_key(options.step_key)
        if self.step_key:
            self.steps = memory.array("episode_steps", 8 * capacity).view(np.int64)

    def finish(self, index: Any, store: Store, tails: np.ndarray) -> None:
        if len(tails):
            slots, lengths = index.chains(tails)
            rewards = store.read_one(slots, REWARD).cpu().double().numpy().reshape(len(slots), -1)
            self.values[slots] = _core.returns_to_go(rewards, lengths, self.gamma)
            if self.step_key:
                lengths = lengths.astype(np.int64)
                self.steps[slots] = np.arange(len(slots)) - np.repeat(lengths.cumsum() - lengths, lengths)

    def sizes(self, rows: int) -> dict[str, int]:
        """The bytes that the first `rows` have in each array."""
        return {"returns": self.values[:rows].nbytes, "episode_steps": 8 * rows}

    def read(self, slots: np.ndarray, device: torch.device) -> Tensor:
        return torch.from_numpy(self.values[slots].reshape(slots.shape + self.shape)).to(device)
