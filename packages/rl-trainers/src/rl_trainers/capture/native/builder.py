"""The executor's instructions over views, and the builder that rules write them with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _executor
from ..tape import Memory
from ..terms import Formula, Shape, Term, View, contiguous_strides, squeezed

TYPES = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.int32: 3, torch.int16: 4, torch.int8: 5}
TYPES |= {torch.uint8: 6, torch.bool: 6}
_FUNCTIONS = {(name, *types) for name, types in _executor.functions()}
_COMPARISONS = ("eq", "ne", "lt", "le")
_LOGIC = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_KEEPING_FLAGS = ("and", "or", "xor", "where", "maximum", "minimum")


class Unsupported(Exception):
    """The executor has no instruction for this case of an operation."""


@dataclass(slots=True)
class Instruction:
    kind: str
    reads: list[View]
    writes: list[View]
    details: Any = None
    needed: bool = False
    """Whether it has an effect besides what it writes."""


@dataclass
class Builder:
    """Formulas are computed in `dtype`, whatever the types of their terms and of the view they go to."""

    memories: list[Memory]
    dtype: torch.dtype = torch.float32
    instructions: list[Instruction] = field(default_factory=list)
    numbers: dict[Any, View] = field(default_factory=dict)

    def new(self, shape: Shape, dtype: torch.dtype | None = None) -> View:
        dtype = dtype or self.dtype
        self.memories.append(Memory("temporary", math.prod(shape) * dtype.itemsize))
        return View(len(self.memories) - 1, 0, shape, contiguous_strides(shape), dtype)

    def constant(self, tensor: Tensor) -> View:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        self.memories.append(Memory("constant", tensor.nbytes, tensor))
        return View(len(self.memories) - 1, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def number(self, value: Any, dtype: torch.dtype) -> View:
        if (key := (repr(value), dtype)) not in self.numbers:
            if not isinstance(value, bool | int | float) or (isinstance(value, int) and abs(value) >= 2**63):
                raise Unsupported
            exact = torch.float64 if isinstance(value, float) else torch.int64
            self.numbers[key] = self.constant(torch.tensor(value, dtype=exact).to(dtype))
        return self.numbers[key]

    def value(self, term: Any, dtype: torch.dtype | None = None) -> View:
        """The term as a contiguous view, computed now unless it is one."""
        dtype = dtype or self.dtype
        if type(term) is View and term.dtype == dtype and term.is_contiguous:
            return term
        return self.assign(self.new(getattr(term, "shape", ()), dtype), term)

    def assign(self, out: View, term: Any) -> View:
        """Writes a term or a number. It is broadcast, or differs only by dimensions of size 1."""
        target = out
        if isinstance(term, Term) and term.shape != out.shape and squeezed(term.shape) == squeezed(out.shape):
            target = out.reshape(term.shape)
        if len(target.shape) > _executor.MAX_RANK:
            raise Unsupported
        if not isinstance(term, Term):
            term = self.number(term, out.dtype)
        operands, steps = _Compiler(self, out.dtype).compile(term)
        operands = [operand.expand(target.shape) for operand in operands]
        if any(operand.memory == out.memory and operand != target for operand in operands):
            self.assign(target, self.assign(self.new(target.shape, out.dtype), term))
        elif steps or operands != [target]:
            self.instructions.append(Instruction("map", operands, [target], steps))
        return out

    def reduce(self, name: str, term: Term, dims: Sequence[int]) -> View:
        """Keeps the reduced dimensions, with size 1."""
        shape, dtype = term.shape, self.dtype
        if dtype not in (torch.float32, torch.float64, torch.int64, torch.bool) or not math.prod(shape):
            raise Unsupported
        dims = sorted(dim for dim in dims if shape[dim] != 1)
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        out = self.new(kept, torch.int64 if name.startswith("arg") else dtype)
        if not dims:
            return self.assign(out, 0 if name.startswith("arg") else term)
        length, inner = math.prod(shape[dim] for dim in dims), math.prod(shape[dims[-1] + 1 :])
        if math.prod(shape[dims[0] :]) == length * inner:
            source = self.value(term)
        else:
            order = [dim for dim in range(len(shape)) if dim not in dims] + dims
            source, inner = self.value((term if type(term) is View else self.value(term)).permute(order)), 1
        self.instructions.append(
            Instruction("reduce", [source], [out], (name, out.count // inner, length, inner))
        )
        return out

    def index(self, direction: str, values: View, index: View, table: View, step: int, limit: int) -> None:
        """Moves each of `values` from or to the element of `table` that lies `index * step` further."""
        if values.dtype not in TYPES or len(index.shape) > _executor.MAX_RANK or not limit:
            raise Unsupported
        if values.memory == table.memory or (direction == "add" and TYPES[values.dtype] > TYPES[torch.int64]):
            raise Unsupported
        if index.memory == table.memory and direction != "gather":
            raise Unsupported
        reads, writes = ([index, table], [values]) if direction == "gather" else ([index, values], [table])
        self.instructions.append(
            Instruction("index", reads, writes, (direction, values, index, table, step, limit))
        )

    def in_torch(self, reads: list[View], writes: list[View], make: Callable[..., Any], needed: bool) -> None:
        """`make` gets a function from a view to its tensor, and returns what each run calls."""
        self.instructions.append(Instruction("callback", reads, writes, make, needed))


class _Compiler:
    """Turns a formula into steps over registers. Until the end, operands count up from 1 and steps down."""

    def __init__(self, builder: Builder, result: torch.dtype) -> None:
        self._builder, self._result = builder, result
        dtype = builder.dtype
        self._dtype = dtype if dtype.is_floating_point or dtype == torch.bool else torch.int64
        self._operands: dict[View, int] = {}
        self._steps: list[tuple[str, int, list[int]]] = []
        self._done: dict[tuple[int, torch.dtype], int] = {}

    def compile(self, term: Term) -> tuple[list[View], list[tuple[str, int, list[int]]]]:
        self._register(term, self._result)
        count = len(self._operands)
        if count + len(self._steps) >= _executor.MAX_REGISTERS:
            raise Unsupported
        steps = [(name, out, [r if r > 0 else count - r for r in used]) for name, out, used in self._steps]
        return list(self._operands), steps

    def _register(self, term: Any, wanted: torch.dtype) -> int:
        if not isinstance(term, Term):
            term = self._builder.number(term, wanted)
        if (key := (id(term), wanted)) not in self._done:
            register, dtype = self._own_register(term)
            if dtype not in TYPES:
                raise Unsupported
            if wanted == torch.bool and dtype != wanted:
                wide = dtype if dtype.is_floating_point or dtype == torch.uint8 else torch.int64
                register = self._step("cast", wide, [(register, dtype)]) if wide != dtype else register
                register = self._step("ne", wanted, [(register, wide), (self._register(0, wide), wide)])
            elif TYPES[dtype] != TYPES.get(wanted):
                register = self._step("cast", wanted, [(register, dtype)])
            self._done[key] = register
        return self._done[key]

    def _own_register(self, term: Any) -> tuple[int, torch.dtype]:
        if type(term) is View:
            return self._operands.setdefault(term, len(self._operands) + 1), term.dtype
        assert type(term) is Formula
        name, dtype = _LOGIC.get(term.name, term.name), torch.bool if term.name in _LOGIC else self._dtype
        types = [torch.bool, dtype, dtype] if name == "where" else [dtype] * len(term.arguments)
        if self._builder.dtype not in (self._dtype, torch.bool) and not all(map(self._fits, term.arguments)):
            raise Unsupported
        arguments = [
            (self._register(each, kind), kind) for each, kind in zip(term.arguments, types, strict=True)
        ]
        if name in _COMPARISONS:
            dtype = torch.bool
        elif dtype == torch.bool and name not in _KEEPING_FLAGS:
            dtype = torch.uint8
        return self._step(name, dtype, arguments), dtype

    def _fits(self, term: Any) -> bool:
        """Narrow integers are computed as int64, whereas torch wraps each argument round first."""
        narrow = self._builder.dtype
        if isinstance(term, Term):
            return type(term) is not View or term.dtype in (narrow, torch.bool)
        return torch.iinfo(narrow).min <= term <= torch.iinfo(narrow).max

    def _step(self, name: str, dtype: torch.dtype, arguments: list[tuple[int, torch.dtype]]) -> int:
        if (name, TYPES.get(dtype), *(TYPES.get(kind) for _, kind in arguments)) not in _FUNCTIONS:
            raise Unsupported
        self._steps.append((name, TYPES[dtype], [register for register, _ in arguments]))
        return -len(self._steps)
