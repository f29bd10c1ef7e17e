"""Items that live outside the records, because rows share them or because their size varies."""

from typing import Any

import numpy as np
import torch

from . import _core
from .encoding import decode, encode
from .extras import require
from .fields import Field, as_array, as_tensor, show
from .memory import Memory
from .tables import HostTable, Record, Table, make_table

_BLOCK = Field(("block",), torch.uint8, (128,))
_LINK_BYTES = 8
_MAX_BLOCKS = 2**32 - 1


class Pool:
    """A growing table of blocks, with the reference counts and links of csrc/pool.h."""

    def __init__(self, memory: Memory, table: Table, rows: int) -> None:
        self.memory, self.table = memory, table
        self._grow(rows)

    def _grow(self, rows: int) -> None:
        # The table grows first: if it cannot, no link may point past its end.
        self.table.grow(rows)
        self._links = self.memory.payload(f"{self.table.name}_links", rows * _LINK_BYTES).view(np.uint32)
        if len(self._links) // 2 > rows:
            self.table.grow(len(self._links) // 2)

    @property
    def links(self) -> np.ndarray:
        if self._links[0] >= len(self._links) // 2:  # Another process has grown the pool.
            self._grow(int(self._links[0]) + 1)
        return self._links

    def allocate(self, lengths: np.ndarray) -> np.ndarray:
        """The blocks of new items of these lengths."""
        while (blocks := _core.pool_allocate(self.links, lengths)) is None:
            rows = len(self._links) // 2
            wanted = rows + max(rows // 2, int(lengths.sum()))
            if wanted > _MAX_BLOCKS:
                raise MemoryError(
                    f"One key of a buffer holds at most {_MAX_BLOCKS:,} blocks. Nothing was written."
                )
            self.table.require_room(wanted - rows, "Growing the buffer")
            self._grow(wanted)
        return blocks

    def used(self) -> dict[str, Any]:
        rows = int(self.links[0]) + 1
        return {f"{self.table.name}_links": self._links[: 2 * rows].view(np.uint8), **self.table.used(rows)}


class FixedPool(Pool):
    """Tensors of one shape, one to a block."""

    def __init__(self, memory: Memory, name: str, field: Field, rows: int, device: torch.device) -> None:
        super().__init__(memory, make_table(memory, name, Record([field]), rows, device), rows)
        self.key = field.key

    def prepare(self, values: Any) -> Any:
        return values

    def put(self, values: Any) -> np.ndarray:
        items = self.allocate(np.ones(len(values), np.int64))
        if len(items):
            self.table.write(items, {self.key: values})
        return items

    def get(self, items: np.ndarray) -> Any:
        _ = self.links
        return self.table.read(items, (self.key,))[self.key]


class BytesPool(Pool):
    """Values of any size in host memory, each a length and its bytes in a chain of blocks."""

    def __init__(self, memory: Memory, name: str, field: Field, compress: bool) -> None:
        super().__init__(memory, HostTable(memory, name, Record([_BLOCK]), 64), 64)
        self.field = field
        self._pack = self._unpack = bytes
        if compress:
            zstandard = require("zstandard", "Storage(compress=True)")
            self._pack = zstandard.ZstdCompressor(level=1).compress
            self._unpack = zstandard.ZstdDecompressor().decompress

    def prepare(self, values: Any) -> list[bytes]:
        """All that can fail about a value, done before anything is changed."""
        if self.field.kind == "tensor":
            values = as_array(values)
        if self.field.kind != "object":
            return [self._pack(value.tobytes()) for value in values]
        try:
            return [self._pack(encode(value)) for value in values]
        except TypeError as error:
            raise TypeError(f"{show(self.field.key)}: {error} Nothing was written.") from None

    def put(self, values: list[bytes]) -> np.ndarray:
        size = _BLOCK.nbytes
        padded = [len(v).to_bytes(8, "little") + v + bytes(-(len(v) + 8) % size) for v in values]
        lengths = np.array([len(value) // size for value in padded], np.int64)
        blocks = self.allocate(lengths)
        self.table.write(blocks, {_BLOCK.key: np.frombuffer(b"".join(padded), np.uint8)})
        return blocks[np.cumsum(lengths) - lengths]

    def get(self, items: np.ndarray) -> Any:
        """A tensor for a tensor field, and otherwise a list with one value for each item."""
        field = self.field
        if field.kind == "object":
            return [decode(data) for data in self._bytes(items.ravel())]
        if field.kind == "ragged":
            arrays = [np.frombuffer(data, field.array_dtype) for data in self._bytes(items.ravel())]
            return [as_tensor(array.reshape(-1, *field.shape), field.dtype) for array in arrays]
        distinct, positions = np.unique(items.ravel(), return_inverse=True)
        array = np.frombuffer(b"".join(self._bytes(distinct)), field.array_dtype)
        array = array.reshape(len(distinct), *field.shape)[positions]
        return torch.from_numpy(array.reshape(items.shape + field.shape)).view(field.dtype)

    def _bytes(self, items: np.ndarray) -> list[bytes]:
        blocks, ends = _core.pool_blocks(self.links, items)
        data = self.table.read(blocks, (_BLOCK.key,))[_BLOCK.key].numpy().reshape(-1).data
        starts = [0, *(ends * _BLOCK.nbytes).tolist()][:-1]
        return [self._unpack(data[i + 8 : i + 8 + int.from_bytes(data[i : i + 8], "little")]) for i in starts]
