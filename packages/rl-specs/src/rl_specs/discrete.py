"""Categories, bits and one-hot codes, and drawing them under an action mask."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .numeric import Interval, TensorSpec, as_tensor
from .spec import VARIABLE, Device, Shape, as_size, integers, uniform


class Categories(Interval):
    """Whole numbers from 0. `start` is what the simulator calls category 0; only encoding applies it."""

    start: Any

    def __init__(self, counts: Any, shape: Shape, dtype: torch.dtype, device: Device) -> None:
        counts = as_tensor(counts)
        if counts.is_floating_point() or (counts.long() < 1).any():
            raise ValueError(f"A number of categories must be a positive integer, not {counts.tolist()}.")
        last = counts.long() - 1
        if (last.to(dtype).long() != last).any() or (
            dtype.is_floating_point and (last > 2 / torch.finfo(dtype).eps).any()
        ):
            raise ValueError(f"{counts.tolist()} categories do not fit in {dtype}.")
        super().__init__(0, last, shape, dtype, device)
        # Categories are whole even in a floating dtype.
        self._whole, self._low, self._high = True, self._low.long(), self._high.long()

    def encode(self, data: Any) -> Tensor:
        value = self._shaped(data)
        value = value if value.is_floating_point() else value.long()
        return super().encode(value - torch.as_tensor(self.start, device=value.device))

    def decode(self, value: Tensor) -> Any:
        array = super().decode(value)
        array = np.asarray(array + torch.as_tensor(self.start).numpy(force=True), array.dtype)
        # Gymnasium's Discrete holds scalars, while its other spaces hold arrays even at shape ().
        return array[()] if isinstance(self, Categorical) and array.dtype.kind in "iu" else array


class Categorical(Categories):
    """One of `n` categories, numbered from 0, in each element. Its mask is `[..., n]`."""

    def __init__(
        self,
        n: int,
        shape: Shape = (),
        dtype: torch.dtype = torch.int64,
        device: Device = None,
        *,
        start: int = 0,
    ) -> None:
        if as_tensor(n).ndim:
            raise ValueError(f"Categorical takes one count, not {n}; MultiCategorical takes several.")
        super().__init__(n, shape, dtype, device)
        self.n, self.start = int(n), int(start)

    def rand(
        self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None
    ) -> Tensor:
        shape = self._sample_shape(batch_shape, generator)
        if mask is None:
            return integers(self.n, shape, generator, self.device).to(self.dtype)
        return sample_legal(_checked(mask, self.n), shape, generator).to(self.device, self.dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n, "shape": self.shape, "dtype": self.dtype, "start": self.start}


class MultiCategorical(Categories):
    """Categories whose number differs by element. Its mask joins theirs: `[..., sum(counts)]`."""

    _per_element = ("counts", "start")

    def __init__(
        self,
        counts: Any,
        shape: Shape | None = None,
        dtype: torch.dtype = torch.int64,
        device: Device = None,
        *,
        start: Any = 0,
    ) -> None:
        if device is None and isinstance(counts, Tensor):
            device = counts.device
        super().__init__(counts, as_tensor(counts).shape if shape is None else shape, dtype, device)
        self.counts = self._high + 1
        # As Python's numbers, so that drawing reads no tensor.
        self._flat_counts: list[int] = self.counts.reshape(-1).tolist()
        self.start = as_tensor(start).to(self.device, torch.int64, copy=True).expand_as(self.counts)

    def rand(
        self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None
    ) -> Tensor:
        if mask is None:
            return super().rand(batch_shape, generator=generator)
        if VARIABLE in self.shape:
            raise ValueError(f"{self} has a variable length, so a mask cannot be split among its elements.")
        counts, batch, mask = self._flat_counts, as_size(batch_shape), as_tensor(mask)
        row = counts[: self.shape[-1]] if self.ndim > 1 else []
        by_row = mask.shape[-1:] != (sum(counts),) or mask.ndim > len(batch) + 1
        if row and by_row and counts == row * (len(counts) // len(row)):
            # A spec expanded over agents takes a mask with a row for each.
            return _sample_parts(mask, row, batch + self.shape[:-1], generator).to(self.device, self.dtype)
        flat = _sample_parts(mask, counts, batch, generator)
        return flat.reshape(flat.shape[:-1] + self.shape).to(self.device, self.dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"counts": self.counts, "shape": self.shape, "dtype": self.dtype, "start": self.start}


class Binary(Categories):
    """A 0 or a 1 in each element. Flags and masks use `dtype=torch.bool`.

    Its own mask says of each element whether it may be 0 and whether it may be 1: `[..., 2 * elements]`.
    """

    start = 0

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.int8, device: Device = None) -> None:
        super().__init__(2, shape, dtype, device)

    def rand(
        self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None
    ) -> Tensor:
        if mask is None:
            return super().rand(batch_shape, generator=generator)
        batch, mask = as_size(batch_shape), as_tensor(mask)
        # A spec expanded over agents takes a mask with a row for each.
        rows = max(mask.ndim - len(batch) - 1, 0)
        if mask.shape[-1:] != (2 * self.shape[rows:].numel(),) or rows > self.ndim:
            rows = 0
        pairs = _checked(mask, 2 * self.shape[rows:].numel()).unflatten(-1, (*self.shape[rows:], 2))
        return sample_legal(pairs, batch + self.shape, generator).to(self.device, self.dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype}


class OneHot(TensorSpec):
    """A one-hot code of `n` categories or, given several counts, their codes side by side.

    `n` becomes the total width, which is the last size of the shape and of the mask.
    """

    def __init__(
        self,
        n: int | Sequence[int],
        shape: Shape | None = None,
        dtype: torch.dtype = torch.bool,
        device: Device = None,
    ) -> None:
        self._multi = as_tensor(n).ndim > 0
        self._codes = MultiCategorical(as_tensor(n).reshape(-1).cpu()).to(
            torch.empty(0, device=device).device
        )
        self.counts = self._codes.counts
        self._widths: list[int] = self.counts.tolist()
        self.n = sum(self._widths)
        super().__init__((self.n,) if shape is None else shape, dtype, device)
        if self.shape[-1:] != (self.n,) or VARIABLE in self.shape:
            raise ValueError(
                f"The shape must be fixed and end in the width {self.n}, not {list(self.shape)}."
            )

    def categorical(self) -> Categorical | MultiCategorical:
        """The spec of the same choices as category numbers."""
        if self._multi:
            return self._codes.expand(*self.shape[:-1], len(self._widths))
        return Categorical(self.n, self.shape[:-1], device=self.device)

    def rand(
        self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None
    ) -> Tensor:
        shape = as_size(batch_shape) + self.shape[:-1]
        return self._hot(self._codes.rand(shape, generator=generator, mask=mask))

    def project(self, value: Any) -> Tensor:
        return self._hot(self._largest(self._shaped(value)))

    def encode(self, data: Any) -> Tensor:
        numbers = self.categorical().encode(data)
        return self._hot(numbers if self._multi else numbers.unsqueeze(-1))

    def decode(self, value: Tensor) -> Any:
        numbers = self._largest(value)
        return np.asarray((numbers if self._multi else numbers.squeeze(-1)).cpu())[()]

    def cardinality(self) -> int:
        return math.prod(self._widths) ** math.prod(self.shape[:-1])

    def _members(self, number: Tensor) -> Tensor:
        return self._hot(self._codes.expand(*self.shape[:-1], len(self._widths))._members(number))

    def _hot(self, numbers: Tensor) -> Tensor:
        columns = numbers + (self.counts.cumsum(0) - self.counts).to(numbers.device)
        return numbers.new_zeros(*numbers.shape[:-1], self.n).scatter_(-1, columns, 1).to(self.dtype)

    def _largest(self, value: Tensor) -> Tensor:
        scores = value.nan_to_num() if value.is_floating_point() else value.long()
        return torch.stack([part.argmax(-1) for part in scores.split(self._widths, -1)], -1)

    def _content_mismatch(self, value: Tensor) -> str | None:
        wrong = (value != self.project(value)).any(-1)
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        where = f" at {list(at)}" if at else ""
        return f"Value {value[at].tolist()}{where} is not one-hot in parts of {self._widths}."

    def _free_ndim(self) -> int:
        return self.ndim - 1

    def _arguments(self) -> dict[str, Any]:
        return {"n": self._widths if self._multi else self.n, "shape": self.shape, "dtype": self.dtype}


def sample_legal(mask: Tensor, shape: Sequence[int], generator: Generator | None) -> Tensor:
    """The number of a uniformly drawn true entry in each row of `mask`, which is broadcast with `shape`."""
    legal, fault = mask.any(-1).all(), "The mask leaves no legal choice in some row."
    if is_in_torch_dispatch_mode():  # A tracer sees a check only if it is an operation.
        torch._assert_async(legal, fault)
    elif not legal:
        raise ValueError(fault)
    try:
        full = np.broadcast_shapes((*shape, 1), mask.shape)
    except ValueError:
        raise ValueError(f"A mask of shape {list(mask.shape)} does not fit {list(shape)} draws.") from None
    return torch.where(mask, uniform(full, generator, mask.device), -1.0).argmax(-1)


def _sample_parts(
    mask: Tensor, counts: list[int], shape: Sequence[int], generator: Generator | None
) -> Tensor:
    parts = _checked(mask, sum(counts)).split(counts, -1)
    return torch.stack([sample_legal(part, shape, generator) for part in parts], -1)


def _checked(mask: Any, width: int) -> Tensor:
    mask = as_tensor(mask)
    if mask.dtype != torch.bool or mask.shape[-1:] != (width,):
        raise ValueError(f"The mask must be bool [..., {width}], not {mask.dtype} {list(mask.shape)}.")
    return mask
