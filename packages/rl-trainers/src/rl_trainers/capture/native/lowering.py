"""Turns each of a tape's operations into instructions, or else into a call of torch on the same memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..tape import Operation
from ..terms import View
from . import movement, networks, pointwise, reductions
from .builder import TYPES, Builder, Unsupported

aten = torch.ops.aten
_WRITING = movement.RULES | networks.RULES
_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")
# How torch fills what these allocate. A method takes a third of an operation's time to call.
_DRAWS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    aten.rand: lambda *_: (Tensor.uniform_,),
    aten.randn: lambda *_: (Tensor.normal_,),
    aten.rand_like: lambda *_: (Tensor.uniform_,),
    aten.randn_like: lambda *_: (Tensor.normal_,),
    aten.randint: lambda *bounds_and_size: (Tensor.random_, *bounds_and_size[:-1]),
    aten.uniform_: lambda _, *bounds: (Tensor.uniform_, *bounds),
    aten.normal_: lambda _, *moments: (Tensor.normal_, *moments),
    aten.exponential_: lambda _, *rate: (Tensor.exponential_, *rate),
}
_WITH_OUT: dict[Any, Any] = {
    aten.randperm: torch.randperm,
    aten.mm: torch.mm,
    aten.bmm: torch.bmm,
    aten.addmm: torch.addmm,
    aten.baddbmm: torch.baddbmm,
}


@dataclass
class Lowering(Builder):
    homes: dict[int, int] = field(default_factory=dict)
    """Memory of the builder's own that turned out to be an operation's result, and so lies there."""

    def operate(self, operation: Operation) -> None:
        name, many = _name(operation.function)
        outs = operation.results or operation.written
        empty = outs and not any(out is not None and out.count for out in outs)
        if name in _UNFILLED or (empty and torch.Tag.nondeterministic_seeded not in operation.function.tags):
            return
        count = len(self.instructions)
        options = {key: value for key, value in operation.options.items() if key != "out"}
        try:
            if not outs or not (name == "cat" or all(view.count for view in operation.views())):
                raise Unsupported
            if not many:
                self._apply(name, outs, operation.arguments, options, fresh=not operation.written)
            for place, out in enumerate(outs if many else ()):
                arguments = [each[place] if type(each) is list else each for each in operation.arguments]
                self._apply(name, [out], arguments, options, fresh=not operation.written)
        except Unsupported:
            del self.instructions[count:]
            self._in_torch(operation)

    def _apply(self, name: str, outs: list[Any], arguments: list[Any], options: dict, *, fresh: bool) -> None:
        first_own, out = len(self.memories), next(filter(None, outs))
        self.dtype = out.dtype
        if name in _WRITING:
            _WRITING[name](self, out, *arguments, **options)
        elif name in pointwise.RULES:
            if name in pointwise.COMPARISONS:
                self.dtype = _common_type(arguments)
            self.assign(out, pointwise.RULES[name](*arguments, **options))
        elif name in reductions.RULES and fresh:
            terms = reductions.RULES[name](self, *arguments, **options)
            for out, term in zip(outs, terms if type(terms) is tuple else (terms,), strict=True):
                own = type(term) is View and term.memory >= first_own and term.memory not in self.homes
                if (
                    out is not None
                    and own
                    and term.dtype == out.dtype
                    and out.is_contiguous
                    and not out.offset
                ):
                    self.homes[term.memory] = out.memory
                elif out is not None:
                    self.assign(out, term)
        else:
            raise Unsupported

    def _in_torch(self, operation: Operation) -> None:
        function, reads = operation.function, list(operation.views())
        results = [view for view in operation.results if view is not None]
        random = torch.Tag.nondeterministic_seeded in function.tags
        if not reads and not random and len(results) == 1 and results[0].dtype in TYPES:  # Such as arange.
            self.assign(results[0], self.constant(function(*operation.arguments, **operation.options)))
            return
        # One that returns nothing and writes nothing is a check.
        needed = random or not (results or operation.written)
        self.in_torch(reads, results + operation.written, partial(_callback, operation), needed)


def _callback(operation: Operation, tensor_of: Callable[[View], Tensor]) -> Callable[[], Any]:
    function, packet = operation.function, operation.function.overloadpacket
    arguments, options = operation.call_with(tensor_of)
    targets = [
        None if view is None or view in operation.written else tensor_of(view) for view in operation.results
    ]
    others = {name: value for name, value in options.items() if name not in _TENSOR_OPTIONS}
    if packet in _DRAWS and "out" not in options and operation.results[0] is not None:
        method, *parameters = _DRAWS[packet](*arguments)
        return partial(method, tensor_of(operation.results[0]), *parameters, **others)
    if packet in _WITH_OUT and not operation.written:
        return partial(_WITH_OUT[packet], *arguments, **others, out=targets[0])
    call = partial(function._op, *arguments, **options)
    if not any(target is not None for target in targets):
        return call

    def call_and_copy() -> None:
        result = call()
        for target, value in zip(
            targets, result if isinstance(result, tuple | list) else (result,), strict=True
        ):
            if target is not None:
                target.copy_(value)

    return call_and_copy


@cache
def _name(function: Any) -> tuple[str, bool]:
    """The name of an operation's rule, and whether the operation takes lists of what the rule takes."""
    name = function.overloadpacket.__name__.removesuffix("_")
    many = name.startswith("_foreach_")
    # With a tensor of factors, these take one of its elements for each tensor.
    if many and function._overloadname == "Tensor" and name.startswith("_foreach_addc"):
        return name, False
    return ("" if name == "norm" else name.removeprefix("_foreach_")), many


def _common_type(arguments: list[Any]) -> torch.dtype:
    samples = [torch.empty([1] * bool(x.shape), dtype=x.dtype) if type(x) is View else x for x in arguments]
    if not all(isinstance(sample, Tensor | int | float) for sample in samples):
        raise Unsupported
    return torch.result_type(samples[0], samples[-1])
