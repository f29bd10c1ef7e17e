"""Tensors as a recording knows them, by their place in memory, and elementwise formulas over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

Shape = tuple[int, ...]


class Term:
    """Arithmetic on a term computes nothing: it gives a `Formula`."""

    __slots__ = ()
    shape: Shape

    def __add__(self, other: Any) -> "Formula":
        return Formula("add", self, other)

    def __sub__(self, other: Any) -> "Formula":
        return Formula("sub", self, other)

    def __rsub__(self, other: Any) -> "Formula":
        return Formula("sub", other, self)

    def __mul__(self, other: Any) -> "Formula":
        return Formula("mul", self, other)

    def __truediv__(self, other: Any) -> "Formula":
        return Formula("div", self, other)

    def __rtruediv__(self, other: Any) -> "Formula":
        return Formula("div", other, self)

    def __neg__(self) -> "Formula":
        return Formula("neg", self)

    def __lt__(self, other: Any) -> "Formula":
        return Formula("lt", self, other)

    def __le__(self, other: Any) -> "Formula":
        return Formula("le", self, other)

    def __gt__(self, other: Any) -> "Formula":
        return Formula("lt", other, self)

    def __ge__(self, other: Any) -> "Formula":
        return Formula("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Formula(Term):
    """One of the executor's functions, of terms and numbers that broadcast."""

    __slots__ = ("arguments", "name", "shape")

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments
        self.shape = broadcast([each.shape for each in arguments if isinstance(each, Term)])


@dataclass(slots=True, unsafe_hash=True)
class View(Term):
    """A tensor in the block of memory with that number. The offset and the strides count elements."""

    memory: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == even for size, stride, even in steps)

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.memory, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def reshape(self, shape: Shape) -> "View":
        """Of a contiguous view, or of any if only dimensions of size 1 come and go."""
        if squeezed(shape) != squeezed(self.shape):
            assert self.is_contiguous
            return self.strided(shape, contiguous_strides(shape))
        strides = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size != 1)
        return self.strided(shape, [0 if size == 1 else next(strides) for size in shape])

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - len(own)) + own)

    def permute(self, order: Sequence[int]) -> "View":
        return self.strided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def on(self, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
        """The tensor itself, if the block lies in `storage` from byte `start` on."""
        offset = start // self.dtype.itemsize + self.offset
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, self.shape, self.strides)


def contiguous_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    sizes = zip_longest(*map(reversed, distinct), fillvalue=1)
    return tuple(0 if 0 in each else max(each) for each in sizes)[::-1]
