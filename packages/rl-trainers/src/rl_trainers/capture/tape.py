"""What a function did to tensors in one call: its operations in order, and the memory that they touched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .terms import View

TOO_LARGE = "its tensors are so large that torch loses no time on dispatch"


class Uncapturable(RuntimeError):
    """Its text says what the function does that a recording cannot repeat, as in "it calls .item()"."""


@dataclass(slots=True)
class Memory:
    """A block of memory, which is one of torch's storages.

    `temporary` lives within a call, and `input` is an argument. `lasting` was there before, as a weight is,
    and `escaped` was made in the call and outlived it. `constant` was made from Python's numbers in the call,
    and `number` holds a `Varying` one.
    """

    kind: Literal["temporary", "input", "lasting", "escaped", "constant", "number"]
    size: int
    tensor: Tensor | None = None
    """Any tensor in it, unless it is temporary or an input."""

    def __eq__(self, other: Any) -> bool:
        kinds = {self.kind, other.kind}
        if self.size != other.size or (len(kinds) > 1 and kinds != {"temporary", "escaped"}):
            return False
        if self.kind == "lasting":
            return self.storage is other.storage
        return self.kind != "constant" or self.bytes().equal(other.bytes())

    @property
    def storage(self) -> torch.UntypedStorage:
        assert self.tensor is not None
        return self.tensor.untyped_storage()

    def bytes(self) -> Tensor:
        return View(0, 0, (self.size,), (1,), torch.uint8).on(self.storage)


@dataclass(slots=True)
class Operation:
    """A call of an ATen operation, with views in the place of tensors."""

    function: Any
    arguments: list[Any]
    options: dict[str, Any]
    written: list[View]
    """The arguments that it changes."""
    results: list[View | None]
    """The tensors that it returns."""

    def views(self) -> Iterator[View]:
        """Those among its arguments."""
        for argument in (*self.arguments, *self.options.values()):
            for each in argument if type(argument) is list else (argument,):
                if type(each) is View:
                    yield each

    def call_with(self, tensor_of: Callable[[View], Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and options as torch takes them."""

        def real(value: Any) -> Any:
            if type(value) is list:
                return list(map(real, value))
            if type(value) is View:
                return tensor_of(value)
            return value.value if type(value) is Opaque else value

        return real(self.arguments), {name: real(value) for name, value in self.options.items()}


@dataclass(slots=True)
class Opaque:
    """An argument that is not equal to itself from one call to the next: a generator, or NaN."""

    identity: Any
    value: Any = field(compare=False)


@dataclass(slots=True)
class InPython:
    """A function that runs in Python in every call, and may read and write these tensors."""

    function: Callable[[list[Tensor]], Any] = field(compare=False)
    tensors: list[View]


@dataclass(slots=True)
class Call:
    """A call of another recording."""

    program: Any
    inputs: list[View]
    outputs: list[View]


@dataclass(slots=True)
class Report:
    """The metrics of one gradient step. The caller may pause here."""

    names: list[str]
    values: list[View]


@dataclass
class Tape:
    memories: list[Memory] = field(default_factory=list)
    entries: list[Operation | InPython | Call | Report] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    columns: int = 0
    """How many of the first outputs are one step of a tensor `[env, steps, ...]`."""
    steps: int = 1
