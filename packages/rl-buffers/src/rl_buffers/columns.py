"""Fields whose rows hold references into a pool."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import _core
from .fields import Field, Key, as_array, as_tensor, bits_dtype
from .leaves import Leaves
from .memory import Memory
from .pools import BytesPool, FixedPool

_CONTINUES, _REPEATS, _SHIFTS = 1, 2, 4  # The overlaps of csrc/pool.h.

Staged = tuple[Any, np.ndarray | None]


class Column:
    """One item for each row: a compressed tensor, a ragged one, or any other value.

    A write has three stages. `stage` may fail and changes nothing, `put` may fail and changes nothing that
    can be seen, and `assign` cannot fail.
    """

    def __init__(
        self, memory: Memory, field: Field, pool: FixedPool | BytesPool, capacity: int, width: int = 1
    ) -> None:
        self.field, self.pool, self.width = field, pool, width
        self.keys: tuple[Key, ...] = (field.key,)
        self.name = f"{pool.table.name}_items"
        data = memory.payload(self.name, capacity * width * 4)
        self.items = data.view(np.uint32).reshape(-1, width)

    def stage(self, values: Leaves, streams: int, steps: int, tails: np.ndarray) -> Staged:
        value = values[self.field.key]
        if self.field.kind == "tensor":
            value = value.reshape(streams * steps, *self.field.shape)
        return self.pool.prepare(value), None

    def put(self, staged: Staged) -> tuple[np.ndarray, np.ndarray]:
        """The items of each row, and those among them that are new."""
        prepared, labels = staged
        fresh = self.pool.put(prepared)
        if labels is None:
            return fresh, fresh
        items = -labels
        items[labels >= 0] = fresh[labels[labels >= 0]]
        return items, fresh

    def assign(self, slots: np.ndarray, items: np.ndarray, fresh: np.ndarray) -> None:
        _core.pool_assign(self.pool.links, self.items, self.width, slots, items, fresh)

    def read(self, slots: np.ndarray, key: Key, device: torch.device) -> Leaves:
        values = self.pool.get(self.items[slots.ravel(), 0])
        if self.field.kind == "object":
            return {key: np.fromiter(values, object, slots.size).reshape(slots.shape)}
        if self.field.kind == "tensor":
            return {key: values.view(slots.shape + self.field.shape).to(device)}
        empty = torch.empty(0, 0, *self.field.shape, dtype=self.field.dtype)
        padded = pad_sequence(values, batch_first=True) if values else empty
        lengths = torch.tensor([len(value) for value in values], dtype=torch.int64)
        return {
            key: padded.view(slots.shape + padded.shape[1:]).to(device),
            length_key(key): lengths.view(slots.shape).to(device),
        }

    def used(self, rows: int) -> dict[str, Any]:
        return {self.name: self.items[:rows].reshape(-1).view(np.uint8), **self.pool.used()}


def length_key(key: Key) -> Key:
    return (*key[:-1], f"{key[-1]}_length")


def frame_of(field: Field, frames: int) -> Field:
    """The part of a stack that is one frame, whether frames have their own dimension or share the first."""
    return field if frames == 1 else replace(field, shape=(field.shape[0] // frames, *field.shape[1:]))


class FrameColumn(Column):
    """An observation and its successor, as references to frames that neighbouring rows share.

    Only frames found to be equal bit for bit are shared. So any data comes back as it was written, and a row
    stays whole when its neighbours are evicted.
    """

    def __init__(
        self, memory: Memory, field: Field, pool: FixedPool | BytesPool, capacity: int, frames: int
    ) -> None:
        super().__init__(memory, field, pool, capacity, 2 * frames)
        self.keys = (field.key, ("next", *field.key))
        self.frames = frames

    def stage(self, values: Leaves, streams: int, steps: int, tails: np.ndarray) -> Staged:
        now, then = (values[key] for key in self.keys)
        if isinstance(now, Tensor) or isinstance(then, Tensor):  # Compared where they are, on the GPU.
            device = (now if isinstance(now, Tensor) else then).device
            now, then = (as_tensor(value, self.field.dtype).to(device) for value in (now, then))
        now, then = (_bits(value).reshape(streams, steps, self.frames, -1) for value in (now, then))

        before = np.zeros((streams, self.frames), np.int64)
        overlaps = np.zeros((streams, steps), np.uint8)
        known = np.flatnonzero(tails >= 0)
        if len(known):
            before[known] = self.items[tails[known], self.frames :]
            stored = self.pool.get(before[known])
            stored = stored.to(now.device) if isinstance(now, Tensor) else as_array(stored)
            overlaps[known, 0] = _equal(now[known, 0], _bits(stored).reshape(len(known), self.frames, -1))
        if steps > 1:
            overlaps[:, 1:] = _equal(now[:, 1:], then[:, :-1])
        if self.frames > 1:
            firsts = np.nonzero(overlaps != _CONTINUES)
            overlaps[firsts] = _equal(now[firsts][:, 1:], now[firsts][:, :-1]) * np.uint8(_REPEATS)
            overlaps |= _equal(then[:, :, :-1], now[:, :, 1:]) * np.uint8(_SHIFTS)

        labels, fresh = _core.frame_labels(overlaps, before)
        stream, step, side, frame = np.unravel_index(fresh, (streams, steps, 2, self.frames))
        new = then[stream, step, frame]
        if len(early := np.flatnonzero(side == 0)):
            new[early] = now[stream[early], step[early], frame[early]]
        new = new.view(self.field.dtype if isinstance(new, Tensor) else self.field.array_dtype)
        return self.pool.prepare(new), labels

    def read(self, slots: np.ndarray, key: Key, device: torch.device) -> Leaves:
        start = self.keys.index(key) * self.frames
        frames = self.pool.get(self.items[slots.ravel(), start : start + self.frames])
        return {key: frames.view(slots.shape + self.field.shape).to(device)}


def _bits(value: Any) -> Any:
    """Integers with the same bits, so that NaN equals itself and -0.0 differs from 0.0."""
    if isinstance(value, Tensor):
        return value.view(bits_dtype(value.dtype))
    return value.view(f"u{value.itemsize}" if value.itemsize <= 8 else "V16")


def _equal(first: Any, second: Any) -> np.ndarray:
    """Compares stacks of frames [..., frame, element]."""
    return as_array((first == second).all(-1).all(-1))
