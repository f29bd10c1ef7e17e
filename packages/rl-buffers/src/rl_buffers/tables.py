"""Rows of fixed-size fields, packed into records in host memory or on a GPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _core
from .fields import Field, Key, as_array, as_tensor, bits_dtype, numpy_dtype
from .leaves import Leaves
from .memory import Memory


class Record:
    """Where each field lies in a row. The widest dtypes come first, which aligns them all."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = {field.key: field for field in fields}
        self.offsets: dict[Key, int] = {}
        self.width = 0
        for field in sorted(fields, key=lambda field: -field.dtype.itemsize):
            self.offsets[field.key] = self.width
            self.width += field.nbytes
        self.width = max(self.width, 1)
        self.width += -self.width % max((field.dtype.itemsize for field in fields), default=1)

    @cached_property
    def all_columns(self) -> _core.Fields:
        return self.columns(list(self.fields))

    def columns(self, keys: Sequence[Key]) -> _core.Fields:
        """Dtypes that NumPy lacks appear as their bits, as in `as_array`."""
        described = []
        for field in (self.fields[key] for key in keys):
            dtype = bits_dtype(field.dtype) if numpy_dtype(field.dtype) is None else field.dtype
            like = torch.empty(0, dtype=dtype, device="cpu")
            described.append((field.key, self.offsets[field.key], like, tuple(field.shape)))
        return _core.Fields(described)


class HostTable:
    def __init__(self, memory: Memory, name: str, record: Record, rows: int) -> None:
        self.memory, self.name, self.record = memory, name, record
        self._plans: dict[tuple[Key, ...], tuple[_core.Fields, list[Field]]] = {}
        self.grow(rows)

    def grow(self, rows: int) -> None:
        self.data = self.memory.payload(self.name, rows * self.record.width)

    def require_room(self, rows: int, purpose: str) -> None:
        self.memory.require_room(rows * self.record.width, purpose)

    def write(self, slots: np.ndarray, values: Leaves) -> None:
        """Takes a value for every field. Rows whose slot is negative are left out."""
        arrays = [v if type(v := values[key]) is np.ndarray else as_array(v) for key in self.record.fields]
        _core.scatter(self.data, self.record.width, slots, self.record.all_columns, arrays)

    def read(self, slots: np.ndarray, keys: tuple[Key, ...]) -> Leaves:
        """New tensors for those of `keys` that the table has."""
        columns, foreign = self._plans.get(keys) or self._plan(keys)
        leaves = _core.gather(self.data, self.record.width, slots, columns)
        for field in foreign:
            leaves[field.key] = leaves[field.key].view(field.dtype)
        return leaves

    def _plan(self, keys: tuple[Key, ...]) -> tuple[_core.Fields, list[Field]]:
        fields = [self.record.fields[key] for key in keys if key in self.record.fields]
        foreign = [field for field in fields if numpy_dtype(field.dtype) is None]
        self._plans[keys] = self.record.columns([field.key for field in fields]), foreign
        return self._plans[keys]

    def used(self, rows: int) -> dict[str, Any]:
        return {self.name: self.data[: rows * self.record.width]}


class DeviceTable:
    """The same bytes as a `HostTable` in a torch tensor, so a save loads into either."""

    def __init__(self, memory: Memory, name: str, record: Record, rows: int, device: torch.device) -> None:
        self.name, self.record = name, record
        saved = memory.saved.pop(name, np.empty(0, np.uint8))
        self.data = torch.empty(0, record.width, dtype=torch.uint8, device=device)
        self.grow(max(rows, len(saved) // record.width))
        for start in range(0, len(saved), _CHUNK):
            chunk = saved[start : start + _CHUNK]
            self.data.view(-1)[start : start + len(chunk)] = torch.from_numpy(chunk.copy())

    def grow(self, rows: int) -> None:
        if rows <= len(self.data):
            return
        try:
            with torch.inference_mode(False):
                data = self.data.new_zeros(rows, self.record.width)
        except torch.OutOfMemoryError as error:
            needed = f"{rows * self.record.width / 1e9:,.1f} GB"
            raise MemoryError(
                f"The buffer needs {needed}, which {self.data.device} does not have free."
            ) from error
        data[: len(self.data)] = self.data
        self.data = data

    def require_room(self, rows: int, purpose: str) -> None:
        """Nothing to check: a GPU refuses at once what does not fit."""

    def write(self, slots: np.ndarray, values: Leaves) -> None:
        device, count = self.data.device, len(slots)
        kept = None if slots.min() >= 0 else torch.from_numpy(np.flatnonzero(slots >= 0)).to(device)
        targets = torch.from_numpy(slots[slots >= 0]).to(device)

        def put(column: Tensor, rows: Tensor) -> None:
            rows = rows.to(device).reshape(count, column.shape[1])
            column[targets] = rows if kept is None else rows[kept]

        if all(isinstance(values[key], np.ndarray) for key in self.record.fields):
            packed = HostTable(
                Memory(), "", self.record, count
            )  # One transfer instead of one for each field.
            packed.write(np.arange(count), values)
            put(self.data, torch.from_numpy(packed.data))
            return
        for key, field in self.record.fields.items():
            put(self._column(field), as_tensor(values[key], field.dtype).view(bits_dtype(field.dtype)))

    def read(self, slots: np.ndarray, keys: tuple[Key, ...]) -> Leaves:
        rows = torch.tensor(slots.reshape(-1), dtype=torch.int64, device=self.data.device)
        fields = [self.record.fields[key] for key in keys if key in self.record.fields]
        return {
            field.key: self._column(field)
            .index_select(0, rows)
            .view(field.dtype)
            .view(slots.shape + field.shape)
            for field in fields
        }

    def _column(self, field: Field) -> Tensor:
        start = self.record.offsets[field.key]
        return self.data[:, start : start + field.nbytes].view(bits_dtype(field.dtype))

    def used(self, rows: int) -> dict[str, Any]:
        return {self.name: self.data[:rows].view(-1)}


Table = HostTable | DeviceTable
_CHUNK = 1 << 26


def make_table(memory: Memory, name: str, record: Record, rows: int, device: torch.device) -> Table:
    if device.type == "cpu":
        return HostTable(memory, name, record, rows)
    return DeviceTable(memory, name, record, rows, device)
