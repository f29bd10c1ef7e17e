"""A table of tensors that grows as it is written to."""

from typing import Any

import numpy as np
import torch

from .fields import as_array
from .layout import Layout, Shape, tensor_layout
from .leaves import Leaves
from .memory import Memory
from .tables import Record, Table, make_table


class Rows:
    """It is on the device of its first values."""

    def __init__(self, saved: Any = None) -> None:
        self.layout: Layout | None = None
        self.device = torch.device("cpu")
        self.count = 0
        if saved is not None:
            fields, device, self.count, data = saved
            self._open(Layout.from_json(fields), torch.device(device), Memory(None, {"rows": data}))

    def state(self) -> Any:
        if self.layout is None:
            return None
        data = as_array(self._table.used(self.count)["rows"])
        return self.layout.to_json(), str(self.device), self.count, data

    def _open(self, layout: Layout, device: torch.device, memory: Memory) -> None:
        self._room = max(self.count, 64)
        self._table: Table = make_table(
            memory, "rows", Record(list(layout.fields.values())), self._room, device
        )
        self.layout, self.device = layout, device

    def check(self, leaves: Leaves, shape: Shape) -> Leaves:
        if self.layout is None:
            device = next((v.device for v in leaves.values() if isinstance(v, torch.Tensor)), self.device)
            self._open(tensor_layout(leaves, shape), device, Memory())
        assert self.layout is not None
        return self.layout.check(leaves, shape)

    def write(self, rows: np.ndarray, values: Leaves) -> None:
        """`values` come from `check`. Rows that are negative are left out, and the others are distinct."""
        if not rows.size:
            return
        self.count = max(self.count, int(rows.max()) + 1)
        if self.count > self._room:
            self._table.grow(2 * self.count)
            self._room = 2 * self.count
        self._table.write(rows.ravel(), values)

    def read(self, rows: np.ndarray) -> Leaves:
        return self._table.read(rows, tuple(self.layout.fields)) if self.layout else {}
