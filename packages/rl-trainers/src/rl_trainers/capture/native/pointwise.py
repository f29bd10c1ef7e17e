"""Elementwise operations as formulas. Each rule has its operation's name and arguments.

A rule also serves the operation's forms that work in place, write to `out`, or take lists of tensors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..terms import Formula, Term, View
from .builder import Unsupported

RULES: dict[str, Callable[..., Any]] = {}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")
"""These compute in their arguments' common type, and all others in that of their result."""

exp, expm1, log, log1p, tanh, sigmoid, sqrt, erf, floor, absolute = (
    partial(Formula, name)
    for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "erf", "floor", "abs")
)
where, maximum, minimum, multiply_add, equal, unequal = (
    partial(Formula, name) for name in ("where", "maximum", "minimum", "multiply_add", "eq", "ne")
)


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[function.__name__.rstrip("_")] = function
    return function


def times(term: Any, factor: Any) -> Any:
    return term if not isinstance(factor, Term) and factor == 1 else term * factor


for _name in (
    "mul",
    "neg",
    "abs",
    "floor",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "erf",
    "sin",
    "cos",
):
    RULES[_name] = partial(Formula, _name)
for _name in (
    "sigmoid",
    "relu",
    "tanh_backward",
    "lerp",
    "where",
    "maximum",
    "minimum",
    "eq",
    "ne",
    "lt",
    "le",
):
    RULES[_name] = partial(Formula, _name)
for _name in ("remainder", "floor_divide", "copysign", "logical_and", "logical_or", "logical_xor"):
    RULES[_name] = partial(Formula, _name)
for _name in ("zero", "zeros", "zeros_like", "new_zeros"):
    RULES[_name] = lambda *_, **__: 0
for _name in ("ones", "ones_like", "new_ones"):
    RULES[_name] = lambda *_, **__: 1
for _name in ("clone", "_to_copy", "scalar_tensor"):
    RULES[_name] = lambda x, **_: x
for _name in ("copy", "fill", "full", "full_like"):
    RULES[_name] = lambda _, x, *__, **___: x

RULES |= {
    "new_full": lambda _, __, value, **___: value,
    "bitwise_and": partial(Formula, "and"),
    "bitwise_or": partial(Formula, "or"),
    "bitwise_xor": partial(Formula, "xor"),
    "bitwise_not": lambda x: Formula("xor", x, -1),
    "logical_not": lambda x: Formula("logical_xor", x, True),
    "gt": lambda a, b: Formula("lt", b, a),
    "ge": lambda a, b: Formula("le", b, a),
    "isnan": lambda x: unequal(x, x),
    "add": lambda a, b, alpha=1: Formula("add", a, times(b, alpha)),
    "sub": lambda a, b, alpha=1: Formula("sub", a, times(b, alpha)),
    "rsub": lambda a, b, alpha=1: Formula("sub", b, times(a, alpha)),
    "addcmul": lambda x, a, b, value=1: x + times(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + times(a, value) / b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "ceil": lambda x: -floor(-x),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "clamp_min": maximum,
    "clamp_max": minimum,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "silu": lambda x: x * sigmoid(x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "mish": lambda x: x * tanh(log1p(exp(x))),
}
RULES["sgn"] = RULES["sign"]


@rule
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "trunc":
        raise Unsupported
    return Formula("floor_divide" if rounding_mode else "div", a, b)


@rule
def round_(x: View, decimals: int = 0) -> Term:
    if decimals:
        raise Unsupported
    return Formula("round", x)


@rule
def pow_(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Term) or exponent not in (1, 2, 3, 0.5, -1):
        return Formula("pow", x, exponent)
    return {1: x, 2: x * x, 3: x * x * x, 0.5: sqrt(x), -1: 1 / x}[exponent]


@rule
def clamp(x: Any, low: Any = None, high: Any = None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@rule
def isinf(x: View) -> Any:
    return equal(absolute(x), math.inf) if x.dtype.is_floating_point else False


@rule
def nan_to_num(x: View, nan: Any = None, high: Any = None, low: Any = None) -> Term:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    finite = where(equal(x, -math.inf), -largest if low is None else low, x)
    finite = where(equal(x, math.inf), largest if high is None else high, finite)
    return where(unequal(x, x), nan or 0, finite)


@rule
def threshold_backward(gradient: View, x: View, threshold: float) -> Term:
    return Formula("relu_backward", gradient, x) if threshold == 0 else where(x <= threshold, 0, gradient)


@rule
def softplus(x: View, beta: float = 1, threshold: float = 20) -> Term:
    scaled = times(x, beta)
    return where(scaled > threshold, x, times(log1p(exp(scaled)), 1 / beta))


@rule
def softplus_backward(gradient: View, x: View, beta: float, threshold: float) -> Term:
    scaled = times(x, beta)
    return where(scaled > threshold, gradient, gradient * sigmoid(scaled))


@rule
def elu(x: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return where(x > 0, times(x, scale), times(expm1(times(x, input_scale)), alpha * scale))


@rule
def elu_backward(
    gradient: View, alpha: float, scale: float, input_scale: float, is_result: bool, x: View
) -> Term:
    below = x + alpha * scale if is_result else times(exp(times(x, input_scale)), alpha * scale)
    return gradient * where(x <= 0, times(below, input_scale), scale)


def _normal_share(x: View, approximate: str) -> Term:
    if approximate != "none":
        raise Unsupported
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


@rule
def gelu(x: View, approximate: str = "none") -> Term:
    return x * _normal_share(x, approximate)


@rule
def gelu_backward(gradient: View, x: View, approximate: str = "none") -> Term:
    return gradient * (_normal_share(x, approximate) + x * exp(x * x * -0.5) * (1 / math.sqrt(math.tau)))


@rule
def silu_backward(gradient: View, x: View) -> Term:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


@rule
def mish_backward(gradient: View, x: View) -> Term:
    gate = tanh(log1p(exp(x)))
    return gradient * (gate + x * sigmoid(x) * (1 - gate * gate))


def _loss_gradient(slope: Term, gradient: View, reduction: int) -> Term:
    """torch's reductions are 0 for none, 1 for the mean and 2 for the sum."""
    return times(slope, 1 / math.prod(slope.shape) if reduction == 1 else 1) * gradient


@rule
def mse_loss_backward(gradient: View, x: View, target: View, reduction: int) -> Term:
    return _loss_gradient(2 * (x - target), gradient, reduction)


@rule
def smooth_l1_loss_backward(gradient: View, x: View, target: View, reduction: int, beta: float) -> Term:
    if not beta:
        raise Unsupported
    return _loss_gradient(clamp(times(x - target, 1 / beta), -1, 1), gradient, reduction)
