"""What one entry of a step is, and how its values pass between torch and NumPy."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Key = tuple[str, ...]
NestedKey = str | Key

REWARD, TERMINATED, TRUNCATED, DONE = (
    ("next", name) for name in ("reward", "terminated", "truncated", "done")
)

_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def as_key(key: NestedKey) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def show(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)


def is_under(key: Key, prefix: Key) -> bool:
    return key[: len(prefix)] == prefix


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"This version of torch has no dtype {name!r}.")
    return dtype


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """A dtype of the same size that NumPy and every indexing kernel know."""
    return _BY_SIZE[dtype.itemsize]


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype | None:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return None


def as_array(value: Tensor | np.ndarray) -> np.ndarray:
    """The value in host memory. Dtypes that NumPy lacks, such as bfloat16, come as their bits."""
    if isinstance(value, np.ndarray):
        return value
    if numpy_dtype(value.dtype) is None:
        value = value.detach().view(bits_dtype(value.dtype))
    return value.numpy(force=True)


def as_numbers(value: Any) -> np.ndarray:
    """Any tensor, array, list or scalar as an array of the same numbers."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if numpy_dtype(value.dtype) is None else value).numpy(force=True)


def as_tensor(value: Tensor | np.ndarray, dtype: torch.dtype) -> Tensor:
    """Undoes `as_array`."""
    return value if isinstance(value, Tensor) else torch.from_numpy(value.copy()).view(dtype)


@dataclass(frozen=True)
class Field:
    """One entry of a step. The `shape` of a ragged field leaves out its first, varying dimension."""

    key: Key
    dtype: torch.dtype = torch.uint8
    shape: tuple[int, ...] = ()
    kind: Literal["tensor", "ragged", "object"] = "tensor"

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def array_dtype(self) -> Any:
        """The dtype of `as_array` of its values."""
        return numpy_dtype(self.dtype) or numpy_dtype(bits_dtype(self.dtype))

    def to_json(self) -> list[Any]:
        return [self.key, dtype_name(self.dtype), self.shape, self.kind]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Field":
        key, dtype, shape, kind = saved
        return cls(tuple(key), named_dtype(dtype), tuple(shape), kind)
