"""Values that are not numbers in an interval: Python objects, and choices from a list."""

import math
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, is_tensor_collection
from torch import Generator, Tensor

from .discrete import Categorical
from .numeric import as_array, as_tensor
from .spec import VARIABLE, Device, Shape, Spec, as_size


class NonTensor(Spec):
    """Any Python object in each element, such as a prompt. `rand` and `zero` give `example`.

    Members are tensordict's NonTensorData or NonTensorStack; a bare object counts as one element.
    """

    def __init__(self, shape: Shape = (), example: Any = None, device: Device = None) -> None:
        super().__init__(shape, None, device)
        if VARIABLE in self.shape:
            raise ValueError("A NonTensor has a fixed shape; the objects in it may have any length.")
        self.example = example

    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        self._refuse_mask(mask)
        return self.zero(batch_shape)

    def zero(self, batch_shape: Shape = ()) -> Any:
        return NonTensorData(self.example, batch_size=as_size(batch_shape) + self.shape)

    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        if isinstance(value, Tensor) or (is_tensor_collection(value) and not is_packed(value)):
            return f"Found {type(value).__name__} where a Python object should be."
        items, shape = unpack(value)
        strays = (f"Value {item!r} is not in {self}." for item in items if not self._holds(item))
        return self._shape_mismatch(shape, batch_shape) or next(strays, None)

    def project(self, value: Any) -> Any:
        items, shape = unpack(value)
        if reason := self._shape_mismatch(shape, None):
            raise ValueError(reason)
        return pack([item if self._holds(item) else self.example for item in items], shape)

    def encode(self, data: Any) -> Any:
        items = [data]
        for size in () if is_packed(data) else self.shape:
            if any(not isinstance(row, list | tuple) or len(row) != size for row in items):
                raise ValueError(f"Value {data!r} is not a nested list of shape {list(self.shape)}.")
            items = [item for row in items for item in row]
        value = data if is_packed(data) else pack(items, self.shape)
        self.assert_is_in(value)
        return value

    def decode(self, value: Any) -> Any:
        return _nest(*unpack(value), list)

    def cardinality(self) -> int | float:
        return math.inf

    def _holds(self, item: Any) -> bool:
        return True

    def _arguments(self) -> dict[str, Any]:
        return {"shape": self.shape, "example": self.example}


class Choice(Spec):
    """One of a list of options: numbers, tensors of one shape, or Python objects. Its mask is `[..., n]`.

    `shape` is the whole shape, so it ends in that of an option.
    """

    def __init__(
        self,
        options: Sequence[Any] | Tensor,
        shape: Shape | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        if len(options) == 0:
            raise ValueError("A Choice needs at least one option.")
        self.options: Any = list(options)
        self._numeric = all(isinstance(option, Number | Tensor | np.ndarray) for option in self.options)
        option_shape = torch.Size()
        if self._numeric:
            rows = [torch.as_tensor(option, dtype=dtype, device=device) for option in self.options]
            if len({row.shape for row in rows}) > 1:
                raise ValueError(f"The options differ in shape: {[list(row.shape) for row in rows]}.")
            self.options = torch.stack(rows).detach()
            if not self.options.isfinite().all():
                raise ValueError(f"The options {self.options.tolist()} hold NaN or infinity.")
            option_shape, dtype, device = rows[0].shape, self.options.dtype, self.options.device
        super().__init__(option_shape if shape is None else shape, dtype if self._numeric else None, device)
        free = self.ndim - len(option_shape)
        if free < 0 or self.shape[free:] != option_shape or VARIABLE in self.shape:
            raise ValueError(f"Shape {list(self.shape)} must be fixed and end in {list(option_shape)}.")
        self.n = len(self.options)
        self._numbers = Categorical(self.n, self.shape[:free], device=self.device)
        distinct = len(self.options.unique(dim=0)) if self._numeric else len(set(map(repr, self.options)))
        if distinct < self.n:
            raise ValueError(f"The options of {self} repeat.")

    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        return self._chosen(self._numbers.rand(batch_shape, generator=generator, mask=mask))

    def zero(self, batch_shape: Shape = ()) -> Any:
        first = self._chosen(self._numbers.zero(batch_shape))
        return torch.zeros_like(first) if self._numeric else first

    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        if not self._numeric:
            return self._listed().mismatch(value, batch_shape)
        if not isinstance(value, Tensor) or value.dtype != self.dtype:
            return f"Found {getattr(value, 'dtype', type(value).__name__)} where {self.dtype} should be."
        if reason := self._shape_mismatch(value.shape, batch_shape):
            return reason
        stray = value != self.project(value)
        return f"Value {value[stray][0].item()} is not part of an option of {self}." if stray.any() else None

    def project(self, value: Any) -> Any:
        if not self._numeric:
            return self._listed().project(value)
        value = as_tensor(value)
        if reason := self._shape_mismatch(value.shape, None):
            raise ValueError(reason)
        options = self.options.to(value.device).reshape(self.n, -1)
        rows = value.reshape(-1, 1, options.shape[1])
        points, targets = rows.double().nan_to_num(), options.double()
        if options.shape[1] == 1:
            # Seen from far away, all distances would round to one number.
            points = points.clamp(targets.min(), targets.max())
        # Equality is tested by itself, since float64 cannot tell large integers apart.
        distance = (points - targets).square().sum(-1).masked_fill((rows == options).all(-1), -1)
        return options[distance.argmin(-1)].reshape(value.shape)

    def encode(self, data: Any) -> Any:
        if not self._numeric:
            return self._listed().encode(data)
        value = as_tensor(data)
        cast = value.to(self.device, self.dtype, copy=True)
        if not self.dtype.is_floating_point and (cast.cpu() != value.cpu()).any():
            raise ValueError(f"Value {value.tolist()} is not an option of {self}.")
        self.assert_is_in(cast)
        return cast

    def decode(self, value: Any) -> Any:
        return as_array(value) if self._numeric else self._listed().decode(value)

    def cardinality(self) -> int | float:
        return self._numbers.cardinality()

    def _members(self, number: Tensor) -> Any:
        return self._chosen(self._numbers._members(number))

    def _chosen(self, numbers: Tensor) -> Any:
        if self._numeric:
            # Indexing by a scalar would give a view of the options.
            return self.options[numbers].clone()
        return pack([self.options[number] for number in numbers.reshape(-1).tolist()], numbers.shape)

    def _listed(self) -> "_Listed":
        return _Listed(self)

    def _free_ndim(self) -> int:
        return self._numbers.ndim

    def _arguments(self) -> dict[str, Any]:
        return {"options": self.options, "shape": self.shape, "dtype": self.dtype}


class _Listed(NonTensor):
    """The membership rules of a Choice among Python objects."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice.shape, choice.options[0], choice.device)
        self.options = choice.options

    def _holds(self, item: Any) -> bool:
        return item in self.options

    def __repr__(self) -> str:
        return repr(self.options)


def is_packed(value: Any) -> bool:
    """Whether `value` is one of tensordict's containers of Python objects."""
    return isinstance(value, NonTensorData | NonTensorStack)


def pack(items: list[Any], shape: Sequence[int]) -> Any:
    """A flat list of objects as a container of that shape."""
    if not items:
        return NonTensorData(None, batch_size=shape)
    return _nest([NonTensorData(item) for item in items], shape, lambda rows: NonTensorStack(*rows))


def unpack(value: Any) -> tuple[list[Any], torch.Size]:
    """The inverse of `pack`."""
    if isinstance(value, NonTensorStack):
        return [item for row in value.unbind(0) for item in unpack(row)[0]], value.batch_size
    if isinstance(value, NonTensorData):
        return [value.data] * value.batch_size.numel(), value.batch_size
    return [value], torch.Size()


def _nest(items: list[Any], shape: Sequence[int], join: Callable[[list[Any]], Any]) -> Any:
    if not shape:
        return items[0]
    step = math.prod(shape[1:])
    return join([_nest(items[row * step : (row + 1) * step], shape[1:], join) for row in range(shape[0])])
