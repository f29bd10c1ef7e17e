"""Tensors whose elements each lie in an interval."""

import math
from collections import Counter
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from .spec import SAMPLE_LENGTH, VARIABLE, Device, Shape, Spec, as_size, definite, digits, integers, uniform

# The largest float64 that converts to int64 without overflow.
_LARGEST_WHOLE = 2.0**63 - 1024
_HUGE = 1e8


class TensorSpec(Spec):
    """A spec whose members are plain tensors."""

    dtype: torch.dtype

    def zero(self, batch_shape: Shape = ()) -> Tensor:
        shape = (*as_size(batch_shape), *definite(self.shape, 1))
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        if not isinstance(value, Tensor):
            return f"Found {type(value).__name__} where a tensor should be."
        if value.is_nested:
            rest = None if batch_shape is None else as_size(batch_shape)[1:]
            return next(filter(None, (self.mismatch(row, rest) for row in value.unbind())), None)
        if value.dtype != self.dtype:
            return f"Dtype {value.dtype} should be {self.dtype}."
        return self._shape_mismatch(value.shape, batch_shape) or self._content_mismatch(value)

    def decode(self, value: Tensor) -> Any:
        return as_array(value)

    def _content_mismatch(self, value: Tensor) -> str | None:
        raise NotImplementedError

    def _shaped(self, data: Any) -> Tensor:
        """`data` as a tensor, if its shape fits."""
        value = as_tensor(data)
        if reason := self._shape_mismatch(value.shape, None):
            raise ValueError(reason)
        return value


class Interval(TensorSpec):
    """Each element lies between its own two bounds. The base of all numeric and categorical specs."""

    # Arguments that hold one value for each element.
    _per_element: tuple[str, ...] = ()

    def __init__(self, low: Any, high: Any, shape: Shape, dtype: torch.dtype, device: Device) -> None:
        if dtype.is_complex or dtype == torch.uint64:
            raise ValueError(f"A spec cannot have dtype {dtype}: torch cannot order its values.")
        super().__init__(shape, dtype, device)
        self._whole = not dtype.is_floating_point
        self._low, self._high = self._bound("low", low), self._bound("high", high)
        if (self._low > self._high).any():
            raise ValueError(f"The low bound {low} exceeds the high bound {high}.")

    def rand(
        self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None
    ) -> Tensor:
        self._refuse_mask(mask)
        shape = self._sample_shape(batch_shape, generator)
        if self._whole:
            return self._rand_whole(shape, generator).to(self.dtype)
        if self._span is not None:
            value = torch.addcmul(
                self._low, uniform(shape, generator, self.device).to(self.dtype), self._span
            )
            return value.clamp_(max=self._high)
        return self._rand_open(shape, generator)

    def project(self, value: Any) -> Tensor:
        if isinstance(value, Tensor) and value.is_nested:
            rows = [self.project(row) for row in value.unbind()]
            return torch.nested.as_nested_tensor(rows, layout=value.layout)
        value = self._shaped(value)
        if value.is_floating_point():
            value = torch.where(value.isnan(), 0, value)
            if self._whole:
                value = value.double().round().clamp(-_LARGEST_WHOLE, _LARGEST_WHOLE)
        low, high = self._low.to(value.device), self._high.to(value.device)
        return value.to(low.dtype).clamp(low, high).to(self.dtype)

    def encode(self, data: Any) -> Tensor:
        value = self._shaped(data)
        # Checked before the cast, which would turn 256 into a valid uint8 and 0.5 into a valid integer.
        if reason := self._content_mismatch(value if self._whole else value.to(self.dtype)):
            raise ValueError(reason)
        return value.to(self.device, self.dtype, copy=True)

    def cardinality(self) -> int | float:
        if VARIABLE in self.shape or not (self._whole or torch.equal(self._low, self._high)):
            return math.inf
        return math.prod(size**times for size, times in Counter(self._sizes()).items())

    def _sizes(self) -> list[int]:
        lows, highs = self._low.reshape(-1).tolist(), self._high.reshape(-1).tolist()
        return [1 if low == high else int(high - low + 1) for low, high in zip(lows, highs, strict=True)]

    def _members(self, number: Tensor) -> Tensor:
        columns = digits(number, self._sizes())
        offset = torch.stack(columns, -1) if columns else number.new_zeros(len(number), 0)
        return (self._low + offset.reshape(len(number), *self.shape)).to(self.dtype)

    def _bound(self, name: str, bound: Any) -> Tensor:
        """A bound of full shape. Whole numbers are held as int64: torch cannot compare all their types."""
        value = as_tensor(bound).detach()
        if value.isnan().any():
            raise ValueError(f"The {name} bound holds NaN.")
        if self._whole:
            value = _whole_bound(name, value, self.dtype)
        value = value.to(self.device, torch.int64 if self._whole else self.dtype, copy=True)
        try:
            return value.expand(definite(self.shape, 1))
        except RuntimeError:
            raise ValueError(
                f"The {name} bound has shape {list(value.shape)}, not {list(self.shape)}."
            ) from None

    @cached_property
    def _span(self) -> Tensor | None:
        low, high = self._open_bounds
        span = high - low
        return span if span.isfinite().all() else None

    @cached_property
    def _meant(self) -> tuple[Tensor, Tensor]:
        """The bounds in float64 on the CPU, with infinity for each huge one."""
        low, high = self._low.cpu().double(), self._high.cpu().double()
        huge = _HUGE if self._whole else min(_HUGE, torch.finfo(self.dtype).max)
        return (
            torch.where(low > (high * 1e4).clamp(max=-huge), low, -math.inf),
            torch.where(high < (low * 1e4).clamp(min=huge), high, math.inf),
        )

    @cached_property
    def _open_bounds(self) -> tuple[Tensor, ...]:
        return tuple(bound.to(self.device, self.dtype) for bound in self._meant)

    def _sample_shape(self, batch_shape: Shape, generator: Generator | None) -> tuple[int, ...]:
        if VARIABLE not in self.shape:
            return as_size(batch_shape) + self.shape
        length = 1 + int(integers(SAMPLE_LENGTH, (), generator, self.device))
        return (*as_size(batch_shape), *definite(self.shape, length))

    def _rand_whole(self, shape: tuple[int, ...], generator: Generator | None) -> Tensor:
        draw = integers(2**63 - 1, shape, generator, self.device)
        size = self._high - self._low + 1
        # The size overflows only if it exceeds every draw.
        return self._low + torch.where(size > 0, draw % size.clamp(min=1), draw)

    def _rand_open(self, shape: tuple[int, ...], generator: Generator | None) -> Tensor:
        """Uniform between two bounds, half-normal beyond one, and normal without any."""
        share = uniform(shape, generator, self.device)
        normal = torch.special.ndtri(share.clamp(1e-7, 1 - 1e-7))
        low, high = self._open_bounds
        with_low = torch.where(high.isfinite(), low * (1 - share) + high * share, low + normal.abs())
        without_low = torch.where(high.isfinite(), high - normal.abs(), normal)
        return torch.where(low.isfinite(), with_low, without_low).to(self.dtype).clamp(self._low, self._high)

    def _content_mismatch(self, value: Tensor) -> str | None:
        value = value if value.is_floating_point() else value.long()
        low, high = self._low.to(value.device), self._high.to(value.device)
        inside = (value >= low) & (value <= high)
        if self._whole and value.is_floating_point():
            inside &= value == value.round()
        if inside.all():
            return None
        at = tuple((~inside).nonzero()[0].tolist())
        bounds = f"[{low.expand_as(value)[at].item()}, {high.expand_as(value)[at].item()}]"
        kind = "a whole number " if self._whole else ""
        return f"Value {value[at].item()}{f' at {list(at)}' if at else ''} is not {kind}in {bounds}."

    def _take(self, index: Tensor, ndim: int) -> Self:
        arguments = self._arguments()
        taken = {name: _gathered(arguments[name], index, ndim) for name in self._per_element}
        return self._with(shape=index.shape + self.shape[ndim:], **taken)


class Bounded(Interval):
    """Numbers from `low` to `high`, both included. A bound may differ by element, and may be infinite.

    The shape defaults to that of the bounds, and the dtype to theirs if they are tensors, else float32.
    """

    _per_element = ("low", "high")

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        tensors = [bound for bound in (low, high) if isinstance(bound, Tensor)]
        if dtype is None:
            dtype = torch.promote_types(tensors[0].dtype, tensors[-1].dtype) if tensors else torch.float32
        if device is None and tensors:
            device = tensors[0].device
        if shape is None:
            shape = np.broadcast_shapes(as_tensor(low).shape, as_tensor(high).shape)
        super().__init__(low, high, shape, dtype, device)

    @cached_property
    def low(self) -> Tensor:
        """The lower bound of each element."""
        return self._low.to(self.dtype)

    @cached_property
    def high(self) -> Tensor:
        """The upper bound of each element."""
        return self._high.to(self.dtype)

    @cached_property
    def finite(self) -> Tensor:
        """Whether each element has a range to scale by. People write a huge bound to say that there is none.

        A bound is huge from 1e8 on, unless the other lies nearly as far out: 1e9 to 2e9 is a range.
        """
        low, high = self._meant
        return (high - low).isfinite().to(self.device)

    def _arguments(self) -> dict[str, Any]:
        return {"low": self._low, "high": self._high, "shape": self.shape, "dtype": self.dtype}

    def _moved(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        if dtype is None or dtype.is_floating_point or self._whole:
            return super()._moved(device, dtype)
        return self._with(low=self._low.trunc(), high=self._high.trunc(), dtype=dtype, device=device)


class Unbounded(Interval):
    """Any number that the dtype can hold, apart from NaN."""

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.float32, device: Device = None) -> None:
        super().__init__(-math.inf, math.inf, shape, dtype, device)

    def _arguments(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype}

    def _rand_whole(self, shape: tuple[int, ...], generator: Generator | None) -> Tensor:
        return self.project(integers(201, shape, generator, self.device) - 100)


def as_tensor(data: Any) -> Tensor:
    """`data` as a tensor. Going through NumPy keeps Python floats at full precision."""
    return data if isinstance(data, Tensor) else torch.from_numpy(np.array(data, order="C"))


def as_array(value: Tensor) -> np.ndarray:
    """A copy in NumPy, which has no bfloat16 and gets float32 instead."""
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()


def _whole_bound(name: str, bound: Tensor, dtype: torch.dtype) -> Tensor:
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if bound.is_floating_point():
        if (bound != bound.round()).any():
            raise ValueError(f"The {name} bound {bound.tolist()} is not whole, but the dtype is {dtype}.")
        finite = bound.double().clamp(-_LARGEST_WHOLE, _LARGEST_WHOLE).long()
        bound = torch.where(bound == math.inf, most, torch.where(bound == -math.inf, least, finite))
    bound = bound.long()
    if ((bound < least) | (bound > most)).any():
        raise ValueError(f"The {name} bound {bound.tolist()} does not fit in {dtype}.")
    return bound


def _gathered(values: Tensor, index: Tensor, ndim: int) -> Tensor:
    rows = values.reshape(math.prod(values.shape[:ndim]), *values.shape[ndim:])
    if len(rows) and (rows == rows[0]).all():
        # Left to broadcast: a batch of image specs need not hold a batch of images.
        return rows[0]
    return rows[index.to(rows.device)]
