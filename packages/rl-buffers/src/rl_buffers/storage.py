"""Where and in what form the rows are kept."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .checks import require_count
from .columns import Column, FrameColumn, frame_of, length_key
from .fields import Field, Key, NestedKey, as_key, is_under, show
from .layout import Layout
from .leaves import Leaves
from .memory import Memory
from .pools import BytesPool, FixedPool
from .tables import Record, make_table

_WORTH_COMPRESSING = 256  # Bytes.


@dataclass
class Storage:
    """Where and in what form rows are kept. No setting changes what is sampled.

    Args:
        device: where rows are kept and batches are returned.
        path: a folder for memory-mapped working files, for a buffer larger than RAM. They go with the buffer.
        shared: the buffer can be passed to other processes, which then all work on the same rows.
        compress: zstd on ragged and non-tensor entries, and on tensors of 256 bytes or more.
        once: a key, or a list of keys, such as "observation", stored once for a step and its successor.
        frames: how many frames the `once` keys stack along their first dimension; each is stored once.
        ragged: a key, or a list of keys, whose first dimension varies. Needed if the first write hides that.
    """

    device: str | torch.device = "cpu"
    path: str | os.PathLike[str] | None = None
    shared: bool = False
    compress: bool = False
    once: NestedKey | list[NestedKey] = ()
    frames: int = 1
    ragged: NestedKey | list[NestedKey] = ()

    def __post_init__(self) -> None:
        self.device = str(torch.device(self.device))
        self.path = None if self.path is None else os.fspath(self.path)
        self.once, self.ragged = [*_keys(self.once)], [*_keys(self.ragged)]
        require_count("frames", self.frames)
        if self.frames > 1 and not self.once:
            raise ValueError('frames describes the keys in once. Add once="observation".')
        if torch.device(self.device).type != "cpu" and (self.shared or self.path is not None):
            raise ValueError(
                f"Shared and memory-mapped rows are in host memory, so they cannot be on {self.device}."
            )

    def _ragged_keys(self) -> list[Key]:
        return _keys(self.ragged)


def _keys(keys: NestedKey | list[NestedKey]) -> list[Key]:
    return [as_key(key) for key in (keys if isinstance(keys, list) else [keys]) if key]


class Store:
    """The rows themselves: one table of records, and a column for each field that needs a pool."""

    def __init__(
        self, memory: Memory, layout: Layout, storage: Storage, capacity: int, device: torch.device
    ) -> None:
        self.device = device
        self.keys = tuple(layout.fields)
        frames = _frame_counts(layout, storage)
        successors = {("next", *key) for key in frames}
        fields = [field for field in layout.fields.values() if field.key not in successors]
        as_bytes = {
            field.key
            for field in fields
            if field.kind != "tensor" or (storage.compress and field.nbytes >= _WORTH_COMPRESSING)
        }
        pooled = [field for field in fields if field.key in frames or field.key in as_bytes]
        record = Record([field for field in fields if field not in pooled])
        _check_ragged(layout, storage)

        # An eighth more frames than rows leaves room for the extra ones that each episode has.
        frame_rows = capacity + capacity // 8 + 8
        if device.type == "cpu" and not memory.exists("records"):
            sizes = [frame_of(f, frames[f.key]).nbytes for f in pooled if f.key not in as_bytes]
            memory.require_room(
                capacity * (record.width + sum(sizes)), f"A capacity of {capacity:,} such steps"
            )
        self.table = make_table(memory, "records", record, capacity, device)
        self.columns: list[Column] = []
        for number, field in enumerate(pooled):
            name, item = f"pool{number}", frame_of(field, frames.get(field.key, 1))
            pool = (
                BytesPool(memory, name, item, storage.compress)
                if field.key in as_bytes
                else FixedPool(memory, name, item, frame_rows, device)
            )
            kind = FrameColumn if field.key in frames else Column
            self.columns.append(kind(memory, field, pool, capacity, frames.get(field.key, 1)))

    def stage(self, values: Leaves, streams: int, steps: int, tails: np.ndarray) -> list[Any]:
        """Puts pooled values in their pools, where no row refers to them yet."""
        prepared = [column.stage(values, streams, steps, tails) for column in self.columns]
        staged: list[Any] = []
        try:
            for column, value in zip(self.columns, prepared, strict=True):
                staged.append(column.put(value))
        except BaseException:
            self.unstage(staged)
            raise
        return staged

    def unstage(self, staged: Sequence[Any]) -> None:
        nothing = np.empty(0, np.int64)
        for column, (_, fresh) in zip(self.columns, staged, strict=False):
            column.assign(nothing, nothing, fresh)

    def write(self, slots: np.ndarray, values: Leaves, staged: Sequence[Any]) -> None:
        self.table.write(slots, values)
        for number, (items, fresh) in enumerate(staged):
            self.columns[number].assign(slots, items, fresh)

    def read(self, slots: np.ndarray, keys: tuple[Key, ...]) -> Leaves:
        leaves = self.table.read(slots, keys)
        for column in self.columns:
            for key in column.keys:
                if key in keys:
                    leaves.update(column.read(slots, key, self.device))
        return leaves

    def read_one(self, slots: np.ndarray, key: Key) -> Any:
        return self.read(slots, (key,))[key]

    def used(self, rows: int) -> dict[str, Any]:
        arrays = self.table.used(rows)
        for column in self.columns:
            arrays.update(column.used(rows))
        return arrays


def _frame_counts(layout: Layout, storage: Storage) -> dict[Key, int]:
    """The keys that are stored once, and how many frames each has."""
    counts = {}
    for prefix in _keys(storage.once):
        fields = [field for key, field in layout.fields.items() if is_under(key, prefix)]
        for field in fields or [layout.require(prefix, "Storage(once=...)")]:
            if field.kind != "tensor" or field.nbytes == 0:
                continue
            successor = layout.require(("next", *field.key), "Storage(once=...)")
            if (successor.dtype, successor.shape) != (field.dtype, field.shape):
                raise ValueError(
                    f"{show(field.key)} and its successor differ in dtype or shape. Nothing was written."
                )
            counts[field.key] = storage.frames if _is_stack(field, storage.frames) else 1
    if storage.frames > 1 and storage.frames not in counts.values():
        raise ValueError(
            f"No key in once has {storage.frames} frames along its first dimension. Nothing was written."
        )
    return counts


def _is_stack(field: Field, frames: int) -> bool:
    return bool(field.shape) and field.shape[0] % frames == 0


def _check_ragged(layout: Layout, storage: Storage) -> None:
    for key in storage._ragged_keys():
        if key not in layout.fields:
            raise ValueError(f"Storage(ragged=...) names {show(key)}, but the data has {layout.describe()}.")
    for key, field in layout.fields.items():
        if field.kind == "ragged" and length_key(key) in layout.fields:
            raise ValueError(
                f"Rename {show(length_key(key))}: that key is where the lengths of {show(key)} go."
            )
