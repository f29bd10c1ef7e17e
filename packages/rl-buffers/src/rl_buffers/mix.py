"""Batches drawn from several buffers at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from .buffer import ReplayBuffer
from .checks import require_between, require_count
from .columns import length_key
from .fields import Key, as_numbers, show
from .leaves import Leaves, flatten, to_tensordict
from .priorities import as_ids, per_anchor
from .reader import INDEX, MASK, WEIGHT
from .samplers import EmptyError, Prioritized

_SOURCE = ("source",)


class Mix:
    """Draws a set share of each batch from each buffer, such as an offline and an online one.

    A batch has the keys that all the buffers give, and `source`, the position of each row's buffer.
    The share of a buffer with too little to draw goes to the others. `weights` may be assigned at any time.
    A mix has no state of its own: to resume it, save and load its buffers.
    """

    def __init__(self, buffers: Sequence[ReplayBuffer], weights: Sequence[float] | None = None) -> None:
        self.buffers = list(buffers)
        self.weights = [1.0] * len(self.buffers) if weights is None else list(weights)
        self._shares()
        units = [buffer._options.unit for buffer in self.buffers]
        if len({type(unit) for unit in units}) > 1:
            raise ValueError(f"The buffers of a mix need one kind of unit, but have {units}.")

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def _shares(self) -> np.ndarray:
        for weight in self.weights:
            require_between("A weight", weight, 0, 1e30)
        if len(self.weights) != len(self.buffers) or not any(self.weights):
            raise ValueError(
                f"{len(self.buffers)} buffers need as many weights, not all 0, but got {self.weights}."
            )
        return np.array(self.weights, float)

    def sample(self, batch_size: int) -> TensorDict:
        """One batch from all buffers. The share of one that has too little goes to the others."""
        missing, shares = require_count("batch_size", batch_size), self._shares()
        batches: list[tuple[int, TensorDict]] = []
        while missing and shares.any():
            for source, count in enumerate(self._split(missing, shares)):
                try:
                    if count:
                        batches.append((source, self.buffers[source].sample(count)))
                        missing -= len(batches[-1][1])
                except EmptyError:
                    shares[source] = 0
        if not batches:
            raise EmptyError("No buffer of the mix has enough to draw, so there is nothing to sample.")
        return self._join(batches)

    def _split(self, count: int, shares: np.ndarray) -> list[int]:
        """One random offset rounds all the counts: each is right on average and off by less than one."""
        with self.buffers[0]._lock_after_prefetch():
            offset = self.buffers[0]._index.uniform(1)
        sums = np.cumsum(shares)
        return np.diff((sums / sums[-1] * count + offset).astype(int).clip(0, count), prepend=0).tolist()

    def _join(self, batches: list[tuple[int, TensorDict]]) -> TensorDict:
        width, device = max(batch.shape[1:] for _, batch in batches), self.buffers[0]._contents.device
        parts = [self._complete(flatten(_widen(batch, width))[0], source) for source, batch in batches]
        # Keys do not come and go with the buffers that happen to be in a batch.
        stored = [buffer._contents.keys() for buffer in self.buffers if len(buffer)]
        partial = set.union(*stored) - set.intersection(*stored) - {WEIGHT, MASK}
        ragged = set().union(*(buffer._contents.keys("ragged") for buffer in self.buffers))
        partial |= {length_key(key) for key in partial & ragged}
        leaves = {}
        for key in parts[0]:
            if key not in partial and all(key in part for part in parts):
                values = [part[key] for part in parts]
                values = _pad(values, 1 + len(width)) if key in ragged else values
                leaves[key] = _concatenate(key, values, 1 + len(width), device)
        return to_tensordict(leaves, tuple(leaves[INDEX].shape), device)

    def _complete(self, leaves: Leaves, source: int) -> Leaves:
        """Marks the rows with their source, and adds what only other buffers give."""
        if _SOURCE in leaves:
            raise ValueError("A mix adds its own 'source', which would hide that of the data. Rename it.")
        index = leaves[INDEX]
        if any(isinstance(buffer.sampler, Prioritized) for buffer in self.buffers):
            leaves.setdefault(WEIGHT, torch.ones_like(index, dtype=torch.float32))
        if any(b._options.unit._padded or b._options.hindsight for b in self.buffers) and index.ndim == 2:
            leaves.setdefault(MASK, torch.ones_like(index, dtype=torch.bool))
        return leaves | {INDEX: index * len(self.buffers) + source, _SOURCE: torch.full_like(index, source)}

    def update_priority(self, index: Any, priority: Any) -> None:
        """Passes each priority on to its row's buffer, if that is prioritized."""
        ids, values = as_ids(index), as_numbers(priority)
        if ids.ndim == 0 or values.shape[:1] != ids.shape[:1]:
            raise ValueError(f"priority has shape {list(values.shape)}, but index has {list(ids.shape)}.")
        ids, sources = np.divmod(ids, len(self.buffers))
        sources = sources if ids.ndim == 1 else sources[:, 0]
        updates = []
        for source, buffer in enumerate(self.buffers):
            if isinstance(buffer.sampler, Prioritized):
                update = ids[sources == source], values[sources == source]
                buffer._index.check_update(*per_anchor(*update, buffer.sampler, buffer._options.unit))
                updates.append((buffer, update))
        for buffer, update in updates:  # Only now that all are known to be good.
            buffer.update_priority(*update)


def _widen(batch: TensorDict, width: torch.Size) -> TensorDict:
    """Pads episodes to the length of the longest in the whole batch."""
    if batch.shape[1:] == width:
        return batch
    if "mask" not in batch:
        raise ValueError(f"The buffers of a mix gave {batch.shape[1]} and {width[0]} steps for each draw.")
    wider = batch[:, torch.arange(width[0]).clamp(max=batch.shape[1] - 1)]
    wider["mask"][:, batch.shape[1] :] = False
    return wider


def _pad(values: list[Tensor], dim: int) -> list[Tensor]:
    longest = max(value.shape[dim] for value in values)
    return [
        torch.nn.functional.pad(value, (0, 0) * (value.ndim - dim - 1) + (0, longest - value.shape[dim]))
        for value in values
    ]


def _concatenate(key: Key, values: list[Any], batch_dims: int, device: torch.device | None) -> Any:
    if isinstance(values[0], np.ndarray):
        return np.concatenate(values)
    kinds = {(value.dtype, value.shape[batch_dims:]) for value in values}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} {list(shape)}" for dtype, shape in kinds))
        raise ValueError(f"The buffers of a mix hold {show(key)} as {found}.")
    return torch.cat([value.to(device) for value in values])
