"""Python state that a recording may depend on: numbers that change, and code that must stay in Python."""

import numbers
import operator
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor


class _Active(threading.local):
    recorder: Any = None
    """The innermost one that is recording on this thread."""
    capture: Any = None
    """What the outermost one records for."""
    branching: Any = None
    """The capture whose function is running in Python, since it branches on its data."""


active = _Active()


class Varying:
    """A number that is read anew at each use, as is all that arithmetic derives from it.

    In a recording it reaches torch as a tensor that each run fills. Whatever Python decides by it is checked
    before each run, and another outcome gets another recording.
    """

    __slots__ = ("read",)

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read

    def __float__(self) -> float:
        if active.recorder is not None:
            active.recorder.refuse("it turns a number that changes during the run into a plain float")
        return float(self.read())

    def __hash__(self) -> int:
        return _decided(hash, self)

    def __format__(self, form: str) -> str:
        return format(self.read(), form)

    def __repr__(self) -> str:
        return repr(self.read())

    def __deepcopy__(self, _: Any) -> "Varying":
        return self

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """Another process gets the present value."""
        value = self.read()
        return type(value), (value,)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(type(self.read())(self), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: tuple = (), options: Any = None) -> Any:
        if active.recorder is not None:
            return active.recorder.with_numbers(function, arguments, options or {})
        return function(
            *map(value_of, arguments), **{name: value_of(x) for name, x in (options or {}).items()}
        )


def value_of(number: Any) -> Any:
    """The present value of a `Varying`, and anything else as it is."""
    return number.read() if type(number) is Varying else number


def varying(read: Callable[[], Any]) -> Any:
    """What `read` gives: at once, or in a recording, anew for each run."""
    return read() if active.recorder is None else Varying(lambda: value_of(read()))


def counted(counter: list[int]) -> Any:
    """`varying`, for the count of gradient steps. It moves on between the steps of one call, unseen."""

    def checked() -> int:
        recorder = active.recorder
        while recorder is not None:
            if recorder.reports:
                active.recorder.refuse("it reads `updates` after the first of several gradient steps")
            recorder = recorder.outer
        return counter[0]

    return counter[0] if active.recorder is None else Varying(checked)


def in_python(function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> None:
    """Calls `function(tensors)`. A recording does so in each run, instead of looking inside."""
    if active.recorder is None:
        function(tensors)
    else:
        active.recorder.add_python(function, tensors)


def unrecorded() -> AbstractContextManager:
    """For what is set up once, at first use. A recording takes it as having been there before."""
    return nullcontext() if active.recorder is None else active.recorder.pause()


def pin(owner: Any, name: str) -> None:
    """For a counter with few values: each gets a recording of its own, which also moves the counter on."""
    if active.recorder is not None:
        active.recorder.pin(owner, name)


def _reader(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    if len(operands) == 2 and type(operands[1]) is not Varying:
        read, other = operands[0].read, operands[1]
        return lambda: function(read(), other)
    return lambda: function(*map(value_of, operands))


def _derived(function: Callable[..., Any], *operands: Any) -> Any:
    if (
        function is operator.mod
        and type(operands[1]) is type(value_of(operands[0])) is int
        and operands[1] == 1
    ):
        return 0  # An interval of 1 is the usual one, and then needs no check before each run.
    return Varying(_reader(function, *operands))


def _decided(function: Callable[..., Any], *operands: Any) -> Any:
    read = _reader(function, *operands)
    outcome = read()
    if active.recorder is not None:
        active.recorder.guards.append((read, outcome))
    return outcome


def _define(name: str, use: Callable[..., Any], function: Callable[..., Any], turned: bool = False) -> None:
    def method(self: Varying, *others: Any) -> Any:
        if others and isinstance(others[0], np.ndarray):
            return function(others[0], np.asarray(self)) if turned else function(np.asarray(self), others[0])
        if not all(isinstance(other, int | float | Varying | np.number) for other in others):
            return NotImplemented
        return use(function, *others, self) if turned else use(function, self, *others)

    setattr(Varying, f"__{name}__", method)


numbers.Real.register(Varying)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, _derived, getattr(operator, _name))
    _define(f"r{_name}", _derived, getattr(operator, _name), turned=True)
for _name in ("neg", "pos", "abs"):
    _define(_name, _derived, getattr(operator, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    _define(_name, _decided, getattr(operator, _name))
for _function in (bool, int, round):
    _define(_function.__name__, _decided, _function)
