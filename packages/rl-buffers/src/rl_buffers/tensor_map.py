"""A hash map from tensors to tensors, looked up a batch at a time."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import archive
from .archive import PathLike
from .checks import require_count
from .hashing import Hasher, RandomProjection
from .layout import Shape
from .leaves import Leaves, flatten, to_tensordict
from .rows import Rows

_KEY, _VALUE = ("<key>",), ("<value>",)


class TensorMap:
    """`table[keys] = values` and `table[keys]`, for a batch of keys of any shape.

    Keys are a TensorDict, or a tensor whose last `key_dims` dimensions make one key. Values are a tensor or a
    TensorDict with the same batch shape. Keys match exactly, unless a `hash` is given.
    """

    def __init__(self, key_dims: int = 1, hash: RandomProjection | None = None) -> None:
        self._key_dims = require_count("key_dims", key_dims, 0)
        self._hasher, self._rows = Hasher(hash), Rows()
        self._positions: dict[bytes, int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._positions)

    def _hash(self, keys: Any) -> tuple[list[bytes], Shape]:
        leaves, shape = _leaves(keys, _KEY)
        if shape is None:
            if _KEY not in leaves or keys.ndim < self._key_dims:
                raise ValueError(
                    f"Keys must be a TensorDict, or a tensor of at least {self._key_dims} dimensions."
                )
            shape = tuple(keys.shape[: keys.ndim - self._key_dims])
        return self._hasher(leaves, shape), shape

    def _find(self, keys: Any) -> np.ndarray:
        hashes, shape = self._hash(keys)
        return np.array([self._positions.get(key, -1) for key in hashes], np.int64).reshape(shape)

    def contains(self, keys: Any) -> Tensor:
        """A bool for each key."""
        return torch.as_tensor(self._find(keys) >= 0, device=self._rows.device)

    def __contains__(self, keys: Any) -> bool:
        return bool(self.contains(keys).all())

    def __setitem__(self, keys: Any, values: Any) -> None:
        """Of several values for one key, the last holds."""
        hashes, shape = self._hash(keys)
        checked = self._rows.check(_leaves(values, _VALUE)[0], shape)
        rows = np.full(len(hashes), -1)
        for key, position in {key: position for position, key in enumerate(hashes)}.items():
            if key not in self._positions:
                self._positions[key] = self._free.pop() if self._free else len(self._positions)
            rows[position] = self._positions[key]
        self._rows.write(rows, checked)

    def __getitem__(self, keys: Any) -> Any:
        rows = self._find(keys)
        if (rows < 0).any():
            missing = np.argwhere(rows < 0)
            raise KeyError(
                f"{len(missing)} of the keys are not in the map, the first at {missing[0].tolist()}."
            )
        return self._wrap(self._rows.read(rows), rows.shape)

    def get(self, keys: Any, default: float = 0) -> Any:
        """As `table[keys]`, with the values of missing keys filled with `default`."""
        rows = self._find(keys)
        if self._rows.layout is None:  # The form of a value is not known yet.
            return torch.full(rows.shape, default)
        leaves = self._rows.read(np.asarray(rows.clip(0)))
        for value in leaves.values():
            value[torch.as_tensor(rows < 0, device=value.device)] = default
        return self._wrap(leaves, rows.shape)

    def __delitem__(self, keys: Any) -> None:
        """Keys that are not in the map are passed over."""
        self._free += [self._positions.pop(key) for key in self._hash(keys)[0] if key in self._positions]

    def _wrap(self, leaves: Leaves, shape: Shape) -> Any:
        return leaves[_VALUE] if _VALUE in leaves else to_tensordict(leaves, shape, self._rows.device)

    def save(self, path: PathLike) -> None:
        """Writes the whole map to the file `path`, atomically."""
        projection = self._hasher.projection and asdict(self._hasher.projection)
        state = (
            self._key_dims,
            projection,
            self._hasher.state(),
            self._rows.state(),
            self._positions,
            self._free,
        )
        archive.write_value(path, "TensorMap", state)

    @classmethod
    def load(cls, path: PathLike) -> "TensorMap":
        """The map that `save` wrote to `path`."""
        key_dims, projection, hasher, rows, positions, free = archive.read_value(path, "TensorMap")
        table = cls(key_dims)
        table._hasher, table._rows = Hasher(projection and RandomProjection(**projection), hasher), Rows(rows)
        table._positions, table._free = positions, free
        return table


def _leaves(data: Any, key: tuple[str]) -> tuple[Leaves, Shape | None]:
    return ({key: data}, None) if isinstance(data, Tensor | np.ndarray) else flatten(data)
