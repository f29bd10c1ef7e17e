"""Matrix products and Adam, which take most of a gradient step. Their rules are like those of `movement`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..terms import Formula, View
from .builder import Builder, Instruction, Unsupported
from .pointwise import sqrt, times

WIDEST = 512
"""A product that is larger in all three sizes goes to torch's BLAS."""
MOST_FOR_ONE_THREAD = 2**22
"""With several threads, so does one of more multiplications than this."""


def product(b: Builder, out: View, start: View | None, left: View, right: View, **factors: Any) -> None:
    given = [left, right, *filter(None, [start])]
    if any(view.dtype != torch.float32 or view.memory == out.memory for view in given):
        raise Unsupported
    sizes = (*out.shape[-2:], left.shape[-1])
    threaded = torch.get_num_threads() > 1 and out.count * sizes[2] > MOST_FOR_ONE_THREAD
    if min(sizes) > WIDEST or threaded or any(factor != 1 for factor in factors.values()):
        raise Unsupported
    given[2:] = [view.expand(out.shape) for view in given[2:]]
    out, *given = (view.expand((1, *view.shape)[-3:]) for view in (out, *given))
    b.instructions.append(Instruction("product", given, [out], False))


def relu(b: Builder, out: View, x: View) -> None:
    """Straight after a product, it is that product with a floor. The first is dropped if nothing reads it."""
    last = b.instructions[-1] if b.instructions else None
    if last is not None and last.kind == "product" and x.is_contiguous and out.is_contiguous:
        (made,) = last.writes
        same = (made.memory, made.offset, made.count, made.dtype) == (x.memory, x.offset, x.count, x.dtype)
        if same and made.is_contiguous and all(view.memory != out.memory for view in last.reads):
            b.instructions.append(Instruction("product", last.reads, [out.reshape(made.shape)], True))
            return
    b.assign(out, Formula("relu", x))


def adam(
    decoupled: bool,
    b: Builder,
    _: View,
    weights: list[View],
    gradients: list[View],
    means: list[View],
    squares: list[View],
    __: list[View],
    counts: list[View],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: View | None = None,
    found_inf: View | None = None,
) -> None:
    plain = all(
        v.dtype == torch.float32 and v.is_contiguous for v in (*weights, *gradients, *means, *squares)
    )
    if not plain or amsgrad or maximize or found_inf is not None or (weight_decay and not decoupled):
        raise Unsupported
    factors, count = b.new((3,)), None
    shrink = b.assign(factors.narrow(0, 0, 1), 1 if grad_scale is None else 1 / grad_scale).reshape(())
    for *tensors, own_count in zip(weights, gradients, means, squares, counts, strict=True):
        if own_count != count:
            b.dtype, count = torch.float64, own_count
            b.assign(factors.narrow(0, 1, 1), lr / (1 - Formula("pow", beta1, count)))
            b.assign(factors.narrow(0, 2, 1), 1 / sqrt(1 - Formula("pow", beta2, count)))
            b.dtype = torch.float32
        weight, gradient, mean, square = tensors
        b.assign(weight, times(weight, 1 - lr * weight_decay if weight_decay else 1))
        details = weight.count, 1 - beta1, 1 - beta2, eps
        b.instructions.append(Instruction("adam", [*tensors, factors], [weight, mean, square], details))
        if grad_scale is not None:  # Torch leaves the gradient as it used it.
            b.assign(gradient, gradient * shrink)


def _plain_product(b: Builder, out: View, left: View, right: View) -> None:
    product(b, out, None, left, right)


def _with_vector(b: Builder, out: View, left: View, right: View) -> None:
    product(b, out.reshape((*out.shape, 1)), None, left, right.reshape((*right.shape, 1)))


RULES: dict[str, Callable[..., Any]] = {"mm": _plain_product, "bmm": _plain_product, "relu": relu}
RULES |= {"mv": _with_vector, "addmm": product, "baddbmm": product}
RULES |= {"_fused_adam": partial(adam, False), "_fused_adamw": partial(adam, True)}
