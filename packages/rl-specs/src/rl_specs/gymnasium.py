"""Conversion between specs and Gymnasium's spaces. `Spec.encode` and `Spec.decode` convert the values."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Generator

from .composite import Composite
from .discrete import Binary, Categorical, MultiCategorical, OneHot
from .numeric import Bounded, Interval, Unbounded
from .objects import NonTensor, pack
from .spec import VARIABLE, Device, Shape, Spec, as_size, integers
from .stacking import Stacked


class SpaceObjects(NonTensor):
    """Python objects from a Gymnasium space that no tensor holds, such as Text, Graph or OneOf."""

    def __init__(self, space: Any, shape: Shape = (), device: Device = None) -> None:
        # Sampling moves a space's own generator, so the caller's space is left alone.
        self.space = copy.deepcopy(space)
        self.space.seed(0)
        super().__init__(shape, self.space.sample(), device)

    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        self._refuse_mask(mask)
        shape = as_size(batch_shape) + self.shape
        self.space.seed(int(integers(2**31, (), generator, self.device)))
        return pack([self.space.sample() for _ in range(shape.numel())], shape)

    def _holds(self, item: Any) -> bool:
        return bool(self.space.contains(item))

    def _arguments(self) -> dict[str, Any]:
        return {"space": self.space, "shape": self.shape}


def from_gymnasium(space: Any, device: Device = None) -> Any:
    """The spec of a Gymnasium space. `to_gymnasium` gives the space back."""
    spaces = gymnasium_spaces()
    match space:
        case spaces.Box():
            return _from_box(space, device)
        case spaces.Discrete():
            return Categorical(int(space.n), (), _torch_dtype(space), device, start=int(space.start))
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, space.shape, _torch_dtype(space), device, start=space.start)
        case spaces.MultiBinary():
            return Binary(space.shape, device=device)
        case spaces.Dict():
            return Composite(
                {key: from_gymnasium(part, device) for key, part in space.items()}, device=device
            )
        case spaces.Tuple():
            return Composite([from_gymnasium(part, device) for part in space], device=device)
        case spaces.Sequence(stack=True) if isinstance(item := from_gymnasium(space.feature_space), Interval):
            return item._with(shape=(VARIABLE, *item.shape), device=device)
        case spaces.Space():
            return SpaceObjects(space, device=device)
    raise ValueError(f"Expected a Gymnasium space, not {type(space).__name__}.")


def to_gymnasium(spec: Spec) -> Any:
    """The Gymnasium space of a spec's decoded values. A OneHot becomes its category numbers."""
    spaces = gymnasium_spaces()
    match spec:
        case Composite():
            parts = [(key, to_gymnasium(part)) for key, part in spec.items()]
            # Given pairs, Dict keeps their order.
            return spaces.Tuple(part for _, part in parts) if spec.is_tuple else spaces.Dict(parts)
        case Stacked():
            return spaces.Tuple(to_gymnasium(part) for part in spec._parts)
        case SpaceObjects() if not spec.ndim:
            return copy.deepcopy(spec.space)
        case OneHot():
            return to_gymnasium(spec.categorical())
        case Interval() if spec.shape[:1] == (VARIABLE,):
            return spaces.Sequence(to_gymnasium(spec._take(torch.tensor(0), 1)), stack=True)
        case Interval() if VARIABLE not in spec.shape and spec.dtype != torch.bfloat16:
            return _from_interval(spec)
    raise ValueError(f"Gymnasium has no space for {spec}.")


def gymnasium_spaces() -> Any:
    """The module `gymnasium.spaces`, which is imported on first use."""
    try:
        from gymnasium import spaces
    except ImportError as error:
        raise ImportError("Converting spaces needs Gymnasium: pip install gymnasium") from error
    return spaces


def _torch_dtype(space: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


def _from_box(box: Any, device: Device) -> Spec:
    dtype = _torch_dtype(box)
    if dtype == torch.bool and not box.low.any() and box.high.all():
        return Binary(box.shape, dtype, device)
    if not (box.bounded_below.any() or box.bounded_above.any()):
        return Unbounded(box.shape, dtype, device)
    return Bounded(box.low, box.high, box.shape, dtype, device)


def _from_interval(spec: Interval) -> Any:
    spaces, shape = gymnasium_spaces(), tuple(spec.shape)
    dtype = torch.empty(0, dtype=spec.dtype).numpy().dtype
    low, high = spec._low.numpy(force=True), spec._high.numpy(force=True)
    if isinstance(spec, Categorical | MultiCategorical):
        start = np.broadcast_to(torch.as_tensor(spec.start).numpy(force=True), shape)
        if dtype.kind not in "iu":
            return spaces.Box(np.array(start, dtype), np.array(start + high, dtype), shape, dtype)
        if shape or isinstance(spec, MultiCategorical):
            return spaces.MultiDiscrete(high + 1, dtype, start=start)
        # Discrete takes a dtype only from Gymnasium 1.2.
        return spaces.Discrete(spec.n, start=spec.start, **({} if dtype == np.int64 else {"dtype": dtype}))
    if isinstance(spec, Binary) and dtype == np.int8 and shape:
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if isinstance(spec, Unbounded) and dtype.kind in "if":
        return spaces.Box(-math.inf, math.inf, shape, dtype)
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), shape, dtype)
