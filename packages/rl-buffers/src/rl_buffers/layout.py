"""The keys, shapes and dtypes of a buffer: learned from its first write, and checked on every later one."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .aliases import ALIASES, renaming
from .fields import DONE, REWARD, TERMINATED, TRUNCATED, Field, Key, as_array, dtype_name, numpy_dtype, show
from .leaves import Leaves

Shape = tuple[int, ...]

_FLAGS: tuple[Key, ...] = (DONE, TERMINATED, TRUNCATED)
_PLAIN_FLAGS: tuple[Key, ...] = (("done",), ("terminated",), ("truncated",))
_SCALARS = (*_FLAGS, *_PLAIN_FLAGS, REWARD, ("reward",), ("is_init",), ("env_id",))
_OTHER_FLAGS = [(name,) for key in _FLAGS for name in ALIASES[key]]
_OTHER_STARTS = [(name,) for name in ALIASES["is_init",]]
_OTHER_SCALARS = [*_OTHER_FLAGS, *_OTHER_STARTS, *((name,) for name in ALIASES[REWARD])]


class Layout:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = {field.key: field for field in fields}
        tensors = {field.key for field in fields if field.kind == "tensor"}
        # Where the flags are not under "next", as in a flat dict, those at the top end an episode.
        self.flags = [key for key in _FLAGS if key in self.fields] or [
            key for key in _OTHER_FLAGS if key in tensors or (key in _PLAIN_FLAGS and key in self.fields)
        ]
        others = [key for key in _OTHER_STARTS if key in tensors and ("is_init",) not in self.fields]
        self.starts: Key = others[0] if others else ("is_init",)
        self._shape: Shape | None = None
        self._expected: list[tuple[Key, Field, Shape, Any, Any]] = []

    @classmethod
    def infer(cls, leaves: Leaves, shape: Shape, ragged: Collection[Key]) -> "Layout":
        if not leaves:
            raise ValueError("The data has no entries. Nothing was written.")
        return cls([_infer_field(key, value, shape, key in ragged) for key, value in leaves.items()])

    def to_json(self) -> list[Any]:
        return [field.to_json() for field in self.fields.values()]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Layout":
        return cls([Field.from_json(field) for field in saved])

    def require(self, key: Key, purpose: str) -> Field:
        if key not in self.fields or self.fields[key].kind != "tensor":
            found = f"the data has {self.describe()}.{renaming(self.fields)}"
            raise ValueError(f"{purpose} needs a tensor at {show(key)}, but {found}")
        return self.fields[key]

    def describe(self) -> str:
        return ", ".join(map(show, self.fields))

    def batch_shape(self, leaves: Leaves) -> Shape | None:
        """What a plain dict has in front of the known shape of an entry."""
        for key, field in self.fields.items():
            if field.kind == "tensor" and key in leaves:
                shape = _shape_of(leaves[key])
                dims = len(shape) - len(field.shape)
                if dims >= 0 and shape[dims:] == field.shape:
                    return shape[:dims]
        return None

    def check(self, leaves: Leaves, shape: Shape) -> Leaves:
        """Tensor entries as arrays (or tensors, if on a GPU), the others as a list with one item per row."""
        if leaves.keys() != self.fields.keys():
            raise self._key_error(leaves)
        if shape != self._shape:
            self._expected = [
                (key, f, shape + f.shape, f.dtype, numpy_dtype(f.dtype))
                if f.kind == "tensor"
                else (key, f, shape, None, None)
                for key, f in self.fields.items()
            ]
            self._shape = shape
        values = {}
        for key, field, full_shape, dtype, array_dtype in self._expected:
            value = leaves[key]
            kind = type(value)
            if kind is Tensor and value.dtype is dtype and array_dtype is not None:
                try:
                    value = value.numpy()
                except (TypeError, RuntimeError):  # On a GPU, or part of a graph.
                    value = _convert(field, value, shape)
            elif kind is not np.ndarray or value.dtype is not array_dtype:
                value = _convert(field, value, shape)
            if dtype is not None and value.shape != full_shape:
                raise _mismatch(key, "shape", list(value.shape), list(full_shape))
            values[key] = value
        return values

    def _key_error(self, leaves: Leaves) -> ValueError:
        missing = [f"lacks {show(key)}" for key in self.fields if key not in leaves]
        extra = [f"has the unknown key {show(key)}" for key in leaves if key not in self.fields]
        problems = " and ".join(missing + extra)
        return ValueError(f"The data {problems}; this buffer holds {self.describe()}. Nothing was written.")


def tensor_layout(leaves: Leaves, shape: Shape) -> Layout:
    layout = Layout.infer(leaves, shape, ())
    for key, field in layout.fields.items():
        if field.kind != "tensor":
            raise TypeError(f"{show(key)} is not a tensor of one shape. Nothing was written.")
    return layout


def guess_batch_shape(leaves: Leaves, default_dims: int) -> Shape:
    """The batch shape of a first plain dict: that of its per-step scalars, as far as all arrays share it."""
    scalars = [_shape_of(leaves[key]) for key in _SCALARS if key in leaves]
    arrays = [value for value in leaves.values() if isinstance(value, Tensor | np.ndarray)]
    shapes = [tuple(value.shape) for value in arrays if not getattr(value, "is_nested", False)]
    scalars = scalars or _other_scalars(leaves, shapes, default_dims)
    shapes = scalars + shapes
    if not shapes:
        shapes = [(len(value),) for value in leaves.values() if isinstance(value, list | tuple)] or [()]
    shape = min(scalars, key=len)[: default_dims + 1] if scalars else shapes[0][:default_dims]
    # Scalars may have a trailing 1, as in TorchRL.
    if (
        scalars
        and len(shape) > default_dims
        and shape[-1] == 1
        and any(s[: len(shape)] != shape for s in shapes)
    ):
        return shape[:-1]
    return shape


def _other_scalars(leaves: Leaves, shapes: list[Shape], time_dims: int) -> list[Shape]:
    """The shapes of per-step scalars under other libraries' names, if they show the batch shape."""
    scalars = [_shape_of(leaves[key]) for key in _OTHER_SCALARS if key in leaves]
    shape = min(scalars, key=len, default=())[: time_dims + 1]
    if not scalars or any(each[: len(shape)] != shape for each in (*scalars, *shapes)):
        return []
    if time_dims and len(shape) > 1:
        if shape[1] > 1:
            warnings.warn(
                f"The data's batch shape {list(shape)} may be [time, env], as in Stable-Baselines3, so it is "
                f"stored as {shape[0]} steps of one env. To store each env's steps, call add at every step, "
                "or extend a TensorDict [env, time].",
                stacklevel=6,
            )
        return []
    return scalars


def _mismatch(key: Key, what: str, found: Any, held: Any) -> ValueError:
    return ValueError(f"{show(key)} has {what} {found}, but this buffer holds {held}. Nothing was written.")


def _shape_of(value: Any) -> Shape:
    if isinstance(value, list | tuple):
        return (len(value), *(_shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _dense(value: Any, wanted: torch.dtype | None = None) -> Tensor | None:
    """The value as a tensor, or None if it is ragged or not numbers. Single numbers take the wanted dtype."""
    if isinstance(value, Tensor):
        return None if value.is_nested else value.detach().to_dense()
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        return torch.stack(list(value)) if len({(item.shape, item.dtype) for item in value}) == 1 else None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biufc":
        return None
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and wanted is None):
        return tensor
    if wanted is None:
        return tensor.float() if tensor.dtype is torch.float64 else tensor
    fits = wanted.is_floating_point and not tensor.is_complex()
    return tensor.to(wanted) if fits or torch.equal(tensor.to(wanted).to(tensor.dtype), tensor) else tensor


def _rows(key: Key, value: Any, shape: Shape) -> list[Any]:
    """One item for each row of the batch."""
    if not shape:
        return [value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value]
    if isinstance(value, Tensor) and value.ndim:
        value = value.unbind()
    elif isinstance(value, np.ndarray) and value.ndim:
        value = value.tolist() if value.dtype.kind in "US" else list(value)
    if not isinstance(value, list | tuple) or len(value) != shape[0]:
        found = len(value) if isinstance(value, list | tuple) else "no list of"
        raise ValueError(f"{show(key)} has {found} items, but the batch has {shape[0]}. Nothing was written.")
    if len(shape) == 1:
        return list(value)
    return [row for item in value for row in _rows(key, item, shape[1:])]


def _infer_field(key: Key, value: Any, shape: Shape, ragged: bool) -> Field:
    if not ragged and (tensor := _dense(value)) is not None:
        if tensor.shape[: len(shape)] != shape:
            found = f"{show(key)} has shape {list(tensor.shape)}"
            raise ValueError(f"{found}, but the batch has shape {list(shape)}. Nothing was written.")
        return Field(key, tensor.dtype, tuple(tensor.shape[len(shape) :]))
    rows = _rows(key, value, shape)
    if not ragged and not all(isinstance(row, Tensor | np.ndarray) for row in rows):
        return Field(key, kind="object")
    longest = _dense(max(rows, key=lambda row: math.prod(_shape_of(row))))
    if longest is None or longest.ndim == 0:
        if ragged:
            raise ValueError(
                f"{show(key)} is ragged, so each row needs a sequence of numbers. Nothing was written."
            )
        return Field(key, kind="object")
    return Field(key, longest.dtype, tuple(longest.shape[1:]), "ragged")


def _convert(field: Field, value: Any, shape: Shape) -> Any:
    if field.kind == "object":
        return _rows(field.key, value, shape)
    if field.kind == "tensor":
        tensor = _checked_tensor(field, value)
        return as_array(tensor) if tensor.is_cpu else tensor
    rows = [_checked_tensor(field, row) for row in _rows(field.key, value, shape)]
    for row in rows:
        if row.ndim == 0 or row.shape[1:] != field.shape:
            raise _mismatch(field.key, "a row of shape", list(row.shape), ["any", *field.shape])
    return [as_array(row) for row in rows]


def _checked_tensor(field: Field, value: Any) -> Tensor:
    tensor = _dense(value, field.dtype)
    if tensor is None:
        held = "numbers of one shape (name keys whose length varies in Storage(ragged=...))"
        raise _mismatch(field.key, "a value of type", type(value).__name__, held)
    if tensor.dtype is not field.dtype:
        raise _mismatch(field.key, "dtype", dtype_name(tensor.dtype), dtype_name(field.dtype))
    return tensor
