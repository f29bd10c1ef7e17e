"""Specs side by side: one dense spec if they are alike, and a lazy stack if they are not."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Generator, Tensor

from .composite import Composite
from .discrete import Categorical, MultiCategorical
from .spec import Device, Shape, Spec, as_size, digits, positions


class Stacked(Spec):
    """Unlike Composites side by side, such as those of unlike agents. `stack` builds one.

    `parts` are those Composites, in the flat order of `shape`.
    Members are lazily stacked TensorDicts: `value[..., i]` holds the entries of `spec[i]`.
    """

    def __init__(self, parts: Sequence[Composite], shape: Shape | None = None, device: Device = None) -> None:
        self._parts = [part if device is None else part.to(device) for part in parts]
        if not parts or any(not isinstance(part, Composite) or part.ndim for part in parts):
            raise ValueError("Stacked takes one or more Composites of shape ().")
        super().__init__(len(parts) if shape is None else shape, None, self._parts[0].device)
        if self.shape.numel() != len(parts) or not self.ndim:
            raise ValueError(f"{len(parts)} specs do not fill the shape {list(self.shape)}.")

    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        masks = [None] * len(self._parts) if mask is None else self._split(mask)
        pairs = zip(self._parts, masks, strict=True)
        return self._joined([part.rand(batch_shape, generator=generator, mask=own) for part, own in pairs])

    def zero(self, batch_shape: Shape = ()) -> Any:
        return self._joined([part.zero(batch_shape) for part in self._parts])

    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        if not isinstance(value, TensorDictBase):
            return f"Found {type(value).__name__} where a stack of TensorDicts should be."
        if reason := self._shape_mismatch(value.shape, batch_shape):
            return reason
        for at, part, own in zip(np.ndindex(self.shape), self._parts, self._split(value), strict=True):
            if reason := part.mismatch(own):
                return f"At {list(at)}: {reason}"
        return None

    def project(self, value: Any) -> Any:
        return self._joined(self._each(Composite.project, value))

    def encode(self, data: Any) -> Any:
        return self._joined(self._each(Composite.encode, data))

    def decode(self, value: Any) -> Any:
        return tuple(self._each(Composite.decode, value))

    def cardinality(self) -> int | float:
        return Composite(self._parts).cardinality()

    def _members(self, number: Tensor) -> Any:
        numbers = digits(number, [int(part.cardinality()) for part in self._parts])
        return self._joined([part._members(own) for part, own in zip(self._parts, numbers, strict=True)])

    def _each(self, convert: Callable[[Composite, Any], Any], value: Any) -> list[Any]:
        return [convert(part, own) for part, own in zip(self._parts, self._split(value), strict=True)]

    def _split(self, value: Any) -> list[Any]:
        """One value for each part, from a stack or a flat sequence."""
        if not isinstance(value, TensorDictBase):
            if not isinstance(value, Sequence) or len(value) != len(self._parts):
                raise ValueError(
                    f"Expected a stack of TensorDicts, or a sequence of {len(self._parts)} values."
                )
            return list(value)
        if reason := self._shape_mismatch(value.shape, None):
            raise ValueError(reason)
        values = [value]
        for _ in self.shape:
            values = [row for whole in values for row in whole.unbind(value.ndim - self.ndim)]
        return values

    def _joined(self, values: list[Any]) -> Any:
        dim = values[0].ndim
        for size in reversed(self.shape):
            values = [lazy_stack(values[start : start + size], dim) for start in range(0, len(values), size)]
        return values[0]

    def _arguments(self) -> dict[str, Any]:
        return {"parts": self._parts, "shape": self.shape}

    def _moved(self, device: torch.device, dtype: torch.dtype | None) -> "Stacked":
        return Stacked([part._moved(device, dtype) for part in self._parts], self.shape)

    def _take(self, index: Tensor, ndim: int) -> Any:
        taken = positions(self.shape).reshape(-1, *self.shape[ndim:])[index]
        parts = [self._parts[position] for position in taken.reshape(-1).tolist()]
        return Stacked(parts, taken.shape) if taken.ndim else parts[0]


def stack(specs: Sequence[Spec], dim: int = 0) -> Any:
    """The spec of values of `specs` that are stacked along `dim`.

    Unlike Composites give a `Stacked`. Other specs may differ only in their bounds.
    """
    if not specs or len({spec.device for spec in specs}) > 1:
        raise ValueError("stack takes one or more specs on one device.")
    stacked = _dense(specs)
    if stacked is None:
        if len({spec.shape for spec in specs}) > 1 or not all(
            isinstance(s, Composite | Stacked) for s in specs
        ):
            raise ValueError(f"No one tensor holds {list(specs)}. Put each in a Composite of the same shape.")
        parts = [spec[at] if at else spec for spec in specs for at in np.ndindex(spec.shape)]
        stacked = Stacked(parts, (len(specs), *specs[0].shape))  # type: ignore[arg-type]
    if not -stacked.ndim <= dim < stacked.ndim:
        raise IndexError(f"Dimension {dim} is out of range for a stack of shape {list(stacked.shape)}.")
    order = list(range(1, stacked.ndim))
    order.insert(dim % stacked.ndim, 0)
    return stacked.permute(order) if dim else stacked


def _dense(specs: Sequence[Any]) -> Any:
    """One spec of the same kind for them all, or None."""
    first = specs[0]
    shape = as_size((len(specs), *first.shape))
    if any(spec.shape != first.shape for spec in specs):
        return None
    if all(isinstance(spec, Composite) and set(spec) == set(first) for spec in specs):
        entries = {key: _dense([spec[key] for spec in specs]) for key in first}
        if any(entry is None for entry in entries.values()):
            return None
        return first._holding(entries, shape=shape, names=(None, *first.names))
    if all(spec == first for spec in specs):
        return first._take(torch.zeros(len(specs), dtype=torch.int64), 0)
    specs = [_with_counts(spec) for spec in specs]
    first, varying = specs[0], getattr(specs[0], "_per_element", ())
    if not varying or any(type(spec) is not type(first) or spec.dtype != first.dtype for spec in specs):
        return None
    stacked = {name: torch.stack([spec._arguments()[name] for spec in specs]) for name in varying}
    return first._with(shape=shape, **stacked)


def _with_counts(spec: Spec) -> Spec:
    if isinstance(spec, Categorical):
        return MultiCategorical(spec.n, spec.shape, spec.dtype, spec.device, start=spec.start)
    return spec
