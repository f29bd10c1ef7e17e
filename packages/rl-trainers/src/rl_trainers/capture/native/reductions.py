"""Operations that reduce over dimensions, and those built on them: softmax, layer norm and losses.

Each rule takes the builder and its operation's arguments, and returns a term for each result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..terms import Term, View
from .builder import Builder, Unsupported
from .pointwise import absolute, equal, exp, log, log1p, maximum, sqrt, times, where

RULES: dict[str, Callable[..., Any]] = {}


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[function.__name__.rstrip("_")] = function
    return function


def _dims(x: Term, dims: Any) -> list[int]:
    """None and an empty list stand for all."""
    rank = len(x.shape)
    if dims is None or dims == [] or not rank:
        return list(range(rank))
    return [dim % rank for dim in (dims if isinstance(dims, list) else [dims])]


def _length(x: Term, dims: Any) -> int:
    return math.prod(x.shape[dim] for dim in _dims(x, dims))


def _over(name: str, b: Builder, x: Term, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    if name.startswith("arg") and isinstance(x, View):
        b.dtype = x.dtype
    return b.reduce(name, x, _dims(x, dims))


total = partial(_over, "sum")
RULES |= {name: partial(_over, name) for name in ("amax", "amin", "argmax", "argmin")}


@rule
def sum_(b: Builder, x: Term, *arguments: Any, **options: Any) -> View:
    if b.dtype == torch.bool:
        raise Unsupported
    return total(b, x, *arguments, **options)


@rule
def mean(b: Builder, x: Term, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    return total(b, x, dims) / _length(x, dims)


def _truth(name: str, b: Builder, x: View, dims: Any = None, keepdim: bool = False) -> View:
    if dims == []:  # Here that stands for no dimension.
        raise Unsupported
    b.dtype = torch.bool
    return _over(name, b, x, dims)


def _extreme(name: str, b: Builder, x: View, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, View):
        raise Unsupported
    values = _over(f"a{name}", b, x, dim)
    return values if dim is None else (values, _over(f"arg{name}", b, x, dim))


RULES |= {"any": partial(_truth, "amax"), "all": partial(_truth, "amin")}
RULES |= {"max": partial(_extreme, "max"), "min": partial(_extreme, "min")}


@rule
def var_mean(b: Builder, x: View, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dims, bool):
        raise Unsupported
    centre = b.value(mean(b, x, dims))
    gap = x - centre
    return total(b, gap * gap, dims) / max(
        _length(x, dims) - (1 if correction is None else correction), 0
    ), centre


@rule
def std_mean(b: Builder, *arguments: Any, **options: Any) -> Any:
    variance, centre = var_mean(b, *arguments, **options)
    return sqrt(variance), centre


RULES["var"] = lambda *arguments, **options: var_mean(*arguments, **options)[0]
RULES["std"] = lambda *arguments, **options: std_mean(*arguments, **options)[0]


@rule
def linalg_vector_norm(b: Builder, x: View, order: Any = 2, dims: Any = None, *_: Any, **__: Any) -> Term:
    if order != 2:
        raise Unsupported
    return sqrt(total(b, x * x, dims))


RULES["norm"] = linalg_vector_norm  # As `_foreach_norm` has it.


@rule
def logsumexp(b: Builder, x: View, dims: Any, keepdim: bool = False) -> Term:
    largest = _over("amax", b, x, dims)
    shift = b.value(where(equal(absolute(largest), math.inf), 0, largest))
    return log(total(b, exp(x - shift), dims)) + shift


@rule
def _softmax(b: Builder, x: View, dim: int, _: bool) -> Term:
    weights = b.value(exp(x - _over("amax", b, x, dim)))
    return weights / total(b, weights, dim)


@rule
def _safe_softmax(b: Builder, x: View, dim: int, _: Any = None) -> Term:
    return where(equal(_over("amax", b, x, dim), -math.inf), 0, _softmax(b, x, dim, False))


@rule
def _log_softmax(b: Builder, x: View, dim: int, _: bool) -> Term:
    shifted = b.value(x - _over("amax", b, x, dim))
    return shifted - b.value(log(total(b, exp(shifted), dim)))


@rule
def _softmax_backward_data(b: Builder, gradient: View, y: View, dim: int, _: Any) -> Term:
    return y * (gradient - total(b, gradient * y, dim))


@rule
def _log_softmax_backward_data(b: Builder, gradient: View, y: View, dim: int, _: Any) -> Term:
    return gradient - exp(y) * total(b, gradient, dim)


@rule
def native_layer_norm(b: Builder, x: View, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    variance, centre = var_mean(b, x, list(range(-len(shape), 0)), correction=0)
    scale = b.value(1 / sqrt(variance + eps))
    y = times((x - centre) * scale, weight or 1)
    return y if bias is None else y + bias, centre, scale


@rule
def native_layer_norm_backward(
    b: Builder, gradient: View, x: View, shape: list[int], centre: View, scale: View, weight: Any, *_: Any
) -> Any:
    features, rows = list(range(-len(shape), 0)), list(range(len(x.shape) - len(shape)))
    normal, weighted = b.value((x - centre) * scale), b.value(times(gradient, weight or 1))
    shift, tilt = b.value(mean(b, weighted, features)), b.value(mean(b, weighted * normal, features))
    sums = b.reduce("sum", gradient * normal, rows), b.reduce("sum", gradient, rows)
    return (weighted - shift - normal * tilt) * scale, *sums


def _reduced(b: Builder, losses: Term, reduction: int) -> Term:
    return losses if reduction == 0 else mean(b, losses) if reduction == 1 else total(b, losses)


@rule
def mse_loss(b: Builder, x: View, target: View, reduction: int = 1) -> Term:
    gap = x - target
    return _reduced(b, gap * gap, reduction)


@rule
def smooth_l1_loss(b: Builder, x: View, target: View, reduction: int = 1, beta: float = 1.0) -> Term:
    gap = absolute(x - target)
    return _reduced(b, where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@rule
def binary_cross_entropy_with_logits(
    b: Builder, x: View, target: View, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Term:
    if positive is not None:
        raise Unsupported
    losses = (1 - target) * x + maximum(-x, 0) + log1p(exp(-absolute(x)))
    return _reduced(b, times(losses, weight or 1), reduction)
