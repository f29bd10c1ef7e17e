"""The base of all specs: membership, equality, and shape operations."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Generator, Tensor

Shape = Sequence[int] | int
Device = torch.device | str | None

VARIABLE = -1
ENUMERATION_LIMIT = 2**20
# Stands in for a variable length wherever a definite one is needed.
SAMPLE_LENGTH = 7


class Spec(ABC):
    """A set of values. Specs are immutable: no operation changes one.

    A value has the spec's `shape`, after any number of batch dimensions. A size of -1 allows any length.
    """

    shape: torch.Size
    dtype: Any
    device: torch.device

    def __init__(self, shape: Shape, dtype: torch.dtype | None, device: Device) -> None:
        self.shape = as_size(shape)
        if any(size < VARIABLE for size in self.shape):
            raise ValueError(
                f"Shape {list(self.shape)} has a negative size; only -1, any length, is allowed."
            )
        self.dtype = dtype
        # A tensor spells the device in full, so that "cuda" and "cuda:0" compare equal.
        self.device = torch.empty(0, device=device).device

    @property
    def ndim(self) -> int:
        """The number of dimensions in `shape`."""
        return len(self.shape)

    @abstractmethod
    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        """Random members. `mask` says which discrete choices are legal."""

    @abstractmethod
    def zero(self, batch_shape: Shape = ()) -> Any:
        """Zeros of the right shape and dtype, whether or not zero is a member."""

    @abstractmethod
    def project(self, value: Any) -> Any:
        """The nearest member. NaN counts as 0."""

    @abstractmethod
    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        """Why `value` is not a member, or None. Without `batch_shape`, any batch dimensions will do."""

    @abstractmethod
    def encode(self, data: Any) -> Any:
        """The member for a Python or NumPy value in Gymnasium's form. Raises if there is none."""

    @abstractmethod
    def decode(self, value: Any) -> Any:
        """The inverse of `encode`: a member in Gymnasium's form."""

    @abstractmethod
    def cardinality(self) -> int | float:
        """The number of members, or `math.inf`."""

    def is_in(self, value: Any) -> bool:
        """Whether `value` is a member, or a batch of members: shape, dtype and range all fit."""
        return self.mismatch(value) is None

    def assert_is_in(self, value: Any, batch_shape: Shape | None = None) -> None:
        """Raises a ValueError that explains why `value` is not a member."""
        if (reason := self.mismatch(value, batch_shape)) is not None:
            raise ValueError(reason)

    def enumerate(self) -> Any:
        """All members, along a new first dimension."""
        count = self.cardinality()
        if count > ENUMERATION_LIMIT:
            raise ValueError(f"{self} has more than {ENUMERATION_LIMIT:,} members: too many to enumerate.")
        return self._members(torch.arange(count, device=self.device))

    def to(self, device: Device | torch.dtype = None, dtype: torch.dtype | None = None) -> Self:
        """The spec of values moved to a device, cast to a dtype, or both."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        device = self.device if device is None else torch.device(device)
        return self if dtype is None and device == self.device else self._moved(device, dtype)

    def clone(self) -> Self:
        """An equal spec that shares no memory."""
        return copy.deepcopy(self)

    def __getitem__(self, index: Any) -> Any:
        return self._rearranged(lambda x: x[index])

    def expand(self, *shape: Shape) -> Self:
        """As `Tensor.expand`: `shape` is the whole new shape."""
        return self._rearranged(lambda x: x.expand(_joined(shape)))

    def reshape(self, *shape: Shape) -> Self:
        """As `Tensor.reshape`."""
        return self._rearranged(lambda x: x.reshape(_joined(shape)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """As `Tensor.flatten`."""
        return self._rearranged(lambda x: x.flatten(start_dim, end_dim))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """As `Tensor.unflatten`."""
        return self._rearranged(lambda x: x.unflatten(dim, sizes))

    def squeeze(self, dim: int | None = None) -> Self:
        """As `Tensor.squeeze`."""
        return self._rearranged(lambda x: x.squeeze() if dim is None else x.squeeze(dim))

    def unsqueeze(self, dim: int) -> Self:
        """As `Tensor.unsqueeze`."""
        return self._rearranged(lambda x: x.unsqueeze(dim))

    def permute(self, *dims: Shape) -> Self:
        """As `Tensor.permute`."""
        return self._rearranged(lambda x: x.permute(_joined(dims)))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """As `Tensor.transpose`."""
        return self._rearranged(lambda x: x.transpose(dim0, dim1))

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        """As `Tensor.unbind`."""
        size = self.shape[dim]
        if size == VARIABLE:
            raise ValueError(f"Dimension {dim} of {self} has no fixed length to unbind.")
        before = (slice(None),) * (dim % self.ndim)
        return tuple(self[(*before, position)] for position in range(size))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec) or type(other) is not type(self) or other.device != self.device:
            return False
        theirs = other._arguments()
        return all(_same(value, theirs[name]) for name, value in self._arguments().items())

    def __repr__(self) -> str:
        shown = [f"{name}={_brief(value)}" for name, value in self._arguments().items() if value is not None]
        if self.device.type != "cpu":
            shown.append(f"device={self.device}")
        return f"{type(self).__name__}({', '.join(shown)})"

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, less the device. Equality, printing, JSON and copies rest on them."""

    def _members(self, number: Tensor) -> Any:
        """The members with these numbers, each below `cardinality()`."""
        raise NotImplementedError(f"{type(self).__name__} cannot be enumerated.")

    def _with(self, **changes: Any) -> Self:
        return type(self)(**{**self._arguments(), "device": self.device, **changes})

    def _moved(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        cast = {} if dtype is None or "dtype" not in self._arguments() else {"dtype": dtype}
        return self._with(device=device, **cast)

    def _free_ndim(self) -> int:
        """How many leading dimensions can be rearranged. The rest only make sense whole."""
        return self.shape.index(VARIABLE) if VARIABLE in self.shape else self.ndim

    def _take(self, index: Tensor, ndim: int) -> Self:
        """Replaces the first `ndim` dimensions by those of `index`, which holds flat positions in them."""
        return self._with(shape=index.shape + self.shape[ndim:])

    def _rearranged(self, operation: Callable[[Any], Any]) -> Self:
        """Runs a shape operation on the elements' positions, so it means just what it means for a tensor."""
        free, shape = self._free_ndim(), definite(self.shape)
        index = operation(positions(shape))
        if free == self.ndim:
            return self._take(index, free)
        whole = positions(shape[free:])
        if index.shape[-whole.ndim :] == whole.shape:
            first = index[(..., *[0] * whole.ndim)] // whole.numel()
            if torch.equal(index, positions(shape).reshape(-1, *whole.shape)[first]):
                return self._take(first, free)
        raise ValueError(f"The last dimensions {list(self.shape[free:])} of {self} must stay whole and last.")

    def _shape_mismatch(self, shape: Sequence[int], batch_shape: Shape | None) -> str | None:
        batch = shape[: max(len(shape) - self.ndim, 0)] if batch_shape is None else as_size(batch_shape)
        wanted = [*batch, *self.shape]
        if len(shape) == len(wanted) and all(w in (VARIABLE, s) for s, w in zip(shape, wanted, strict=True)):
            return None
        if batch_shape is None:
            return f"Shape {list(shape)} does not end in {list(self.shape)}."
        return f"Shape {list(shape)} should be {wanted}."

    def _refuse_mask(self, mask: Any) -> None:
        if mask is not None:
            raise ValueError(f"{self} takes no mask; categories, Binary, OneHot and Choice do.")


def as_size(shape: Shape) -> torch.Size:
    """A shape from a sequence of sizes, or from one size."""
    return torch.Size(shape if isinstance(shape, Sequence) else (shape,))


def definite(shape: Sequence[int], length: int = SAMPLE_LENGTH) -> tuple[int, ...]:
    """`shape` with `length` for each variable dimension."""
    return tuple(length if size == VARIABLE else size for size in shape)


def positions(shape: Sequence[int]) -> Tensor:
    """A tensor that holds each element's flat position."""
    return torch.arange(math.prod(shape), device="cpu").reshape(tuple(shape))


def digits(number: Tensor, bases: Sequence[int]) -> list[Tensor]:
    """The digits of `number` in a mixed radix, the most significant first."""
    result = []
    for base in reversed(bases):
        result.append(number % base)
        number = number // base
    return result[::-1]


def uniform(shape: Sequence[int], generator: Generator | None, device: torch.device) -> Tensor:
    """Uniform numbers. They are drawn where the generator lives, so one seed serves every device."""
    source = device if generator is None else generator.device
    return torch.rand(tuple(shape), generator=generator, device=source).to(device)


def integers(high: int, shape: Sequence[int], generator: Generator | None, device: torch.device) -> Tensor:
    """Uniform integers below `high`, drawn like `uniform`."""
    source = device if generator is None else generator.device
    return torch.randint(high, tuple(shape), generator=generator, device=source).to(device)


def compact(values: Tensor) -> Any:
    """One number if all elements are equal, else nested lists."""
    flat = values.reshape(-1)
    if flat.numel() == 0:
        return 1
    return flat[0].item() if bool((flat == flat[0]).all()) else values.tolist()


def _joined(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    return type(left) is type(right) and bool(left == right)


def _brief(value: Any) -> str:
    if isinstance(value, torch.Size):
        return str(tuple(value))
    if not isinstance(value, Tensor):
        return repr(value)
    text = str(compact(value))
    return text if len(text) <= 200 else f"{text[:200]}..."
