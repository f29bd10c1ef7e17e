"""Operations that move elements: joining, padding, rolling and indexing.

Each rule takes the builder, the view of the result and its operation's arguments, and writes the result.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import torch

from ..terms import Formula, Shape, View, broadcast
from .builder import Builder, Unsupported
from .pointwise import times

RULES: dict[str, Callable[..., Any]] = {}


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[function.__name__] = function
    return function


def _with_size(view: View, dim: int, size: int) -> View:
    """With a new dimension at `dim`, along which it stays in place."""
    dim %= len(view.shape) + 1
    shape, strides = view.shape, view.strides
    return view.strided((*shape[:dim], size, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))


@rule
def cat(b: Builder, out: View, parts: list[View], dim: int = 0) -> None:
    start = 0
    for part in [part for part in parts if part.count]:
        b.assign(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@rule
def stack(b: Builder, out: View, parts: list[View], dim: int = 0) -> None:
    cat(b, out, [_with_size(part, dim, 1) for part in parts], dim)


@rule
def slice_backward(
    b: Builder, out: View, gradient: View, _: Any, dim: int, start: int, end: int, step: int
) -> None:
    first = range(out.shape[dim])[start:end:step].start
    b.assign(b.assign(out, 0).narrow(dim, first, gradient.shape[dim], step), gradient)


@rule
def select_backward(b: Builder, out: View, gradient: View, _: Any, dim: int, index: int) -> None:
    b.assign(b.assign(out, 0).narrow(dim, index % out.shape[dim], 1), gradient)


@rule
def constant_pad_nd(b: Builder, out: View, x: View, padding: list[int], value: Any = 0) -> None:
    if min(padding, default=0) < 0:
        raise Unsupported
    inside = b.assign(out, value)
    for dim, before in enumerate(padding[::2], 1):
        inside = inside.narrow(-dim, before, x.shape[-dim])
    b.assign(inside, x)


@rule
def roll(b: Builder, out: View, x: View, shifts: list[int], dims: Any = ()) -> None:
    if len(dims) != 1:
        raise Unsupported
    dim, size = dims[0], x.shape[dims[0]]
    cut = -shifts[0] % size
    cat(b, out, [x.narrow(dim, cut, size - cut), x.narrow(dim, 0, cut)], dim)


@rule
def flip(b: Builder, out: View, x: View, dims: list[int]) -> None:
    if len(dims) != 1 or not x.shape:
        raise Unsupported
    index_select(b, out, x, dims[0], b.constant(torch.arange(x.shape[dims[0]]).flip(0)))


def _along(b: Builder, direction: str, values: View, table: View, dim: int, index: View) -> None:
    """`index` has the shape of `values`, and replaces their position along `dim`."""
    if not table.shape or len(table.shape) != len(index.shape) or index.dtype != torch.int64:
        raise Unsupported
    fixed = table.narrow(dim, 0, 1, step=0).strides
    values, entries = values.strided(index.shape, values.strides), table.strided(index.shape, fixed)
    b.index(direction, values, index, entries, table.strides[dim], table.shape[dim])


def _across(index: View, dim: int, shape: Shape) -> View:
    """An index of one dimension, repeated along all others."""
    if len(index.shape) != 1 or not shape:
        raise Unsupported
    return index.strided(shape, [index.strides[0] * (each == dim % len(shape)) for each in range(len(shape))])


@rule
def gather(b: Builder, out: View, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    _along(b, "gather", out, x, dim, index)


@rule
def index_select(b: Builder, out: View, x: View, dim: int, index: View) -> None:
    _along(b, "gather", out, x, dim, _across(index, dim, out.shape))


def _scatter(
    direction: str, b: Builder, out: View, x: View, dim: int, index: View, values: Any, **more: Any
) -> None:
    if more:
        raise Unsupported
    values = values if isinstance(values, View) else b.number(values, out.dtype).expand(index.shape)
    if len(values.shape) != len(index.shape):
        raise Unsupported
    _along(b, direction, values, b.assign(out, x), dim, index)


def _scatter_rows(
    direction: str, b: Builder, out: View, x: View, dim: int, index: View, values: View, **more: Any
) -> None:
    _scatter(direction, b, out, x, dim, _across(index, dim, values.shape), values, **more)


RULES |= {"scatter": partial(_scatter, "scatter"), "scatter_add": partial(_scatter, "add")}
RULES |= {"index_copy": partial(_scatter_rows, "scatter"), "index_add": partial(_scatter_rows, "add")}


def _picked(b: Builder, table: View, indices: list[View | None]) -> tuple[View, View, int, int]:
    """For `table[indices]`: each element's offset, where it counts from, and the step and limit."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype != torch.int64 for index in given.values()):
        raise Unsupported
    b.dtype = torch.int64
    positions = [
        times(Formula("position", i, table.shape[dim]), table.strides[dim]) for dim, i in given.items()
    ]
    offsets = b.value(reduce(add, positions))
    block = broadcast([index.shape for index in given.values()])
    others = [dim for dim in range(len(table.shape)) if dim not in given]
    # As in NumPy, indexed dimensions stay in their place if they are neighbours, and else go first.
    at = min(given) if max(given) - min(given) < len(given) else 0
    rest = table.permute(others)
    shape = (*rest.shape[:at], *block, *rest.shape[at:])
    entries = table.strided(shape, (*rest.strides[:at], *[0] * len(block), *rest.strides[at:]))
    spread = offsets.strided(shape, (*[0] * at, *offsets.strides, *[0] * (len(others) - at)))
    return spread, entries, 1, 1 + sum((table.shape[dim] - 1) * table.strides[dim] for dim in given)


@rule
def index(b: Builder, out: View, x: View, indices: list[View | None]) -> None:
    b.index("gather", out, *_picked(b, x, indices))


@rule
def index_put(
    b: Builder, out: View, x: View, indices: Any, values: View, accumulate: bool = False, *_: Any
) -> None:
    offsets, *table = _picked(b, b.assign(out, x), indices)
    if values.dtype != out.dtype or len(values.shape) > len(offsets.shape):
        raise Unsupported
    b.index("add" if accumulate else "scatter", values.expand(offsets.shape), offsets, *table)  # type: ignore[arg-type]


RULES["_index_put_impl"] = index_put
