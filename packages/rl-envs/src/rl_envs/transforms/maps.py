"""Transforms that are a function of one entry: shapes, dtypes and values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_specs import Spec, Unbounded

from ..columns import Columns, Key, assign, lookup, map_leaves
from ..specs import EnvSpecs
from ..transform import REWARDS, Inner
from .entries import (
    Replayable,
    axis,
    between,
    example,
    in_state,
    limits,
    map_specs,
    path,
    spec_at,
    spec_of,
    with_spec,
)


class Map(Replayable):
    """Applies `function` to the tensor `[env, ...]` at `key`, or to each tensor under it.

    The result goes to `out`, by default `key`. Without `spec`, its spec is inferred from a trial call.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        key: Key = "observation",
        out: Key | None = None,
        spec: Spec | None = None,
    ) -> None:
        super().__init__()
        self._function, self.key, self.out, self._spec = function, key, key if out is None else out, spec
        self._needs = (key,)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        found = spec_at(specs, self.key)
        try:
            spec = map_specs(self._leaf_spec, found) if self._spec is None else self._spec
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{type(self).__name__} does not fit {self.key!r}, which is {found}: {error}"
            ) from error
        return with_spec(specs, self.out, spec, state=in_state(specs, self.key))

    def _leaf_spec(self, spec: Spec) -> Spec:
        """The spec of the function's result on members of `spec`."""
        with torch.no_grad():
            return spec_of(self._function(example(spec, 2)), self)

    def observe(self, data: Columns) -> Columns:
        value = lookup(data, self.key)
        if value is None or (self.out == "reward" and "reward" not in data):
            return data
        return assign(data, self.out, map_leaves(self._function, value))


class Monotone(Map):
    """A map that keeps or reverses the order of values, so that it takes bounds to bounds."""

    def _leaf_spec(self, spec: Spec) -> Spec:
        return between(self._function(limits(spec)))


class Cast(Monotone):
    """Converts to `dtype`."""

    def __init__(self, dtype: torch.dtype, key: Key = "observation", out: Key | None = None) -> None:
        super().__init__(self._cast, key, out)
        self.dtype = dtype

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.dtype)

    def _leaf_spec(self, spec: Spec) -> Spec:
        if self.dtype.is_floating_point:
            return super()._leaf_spec(spec)
        return Map._leaf_spec(self, spec) if self.dtype == torch.bool else spec.to(self.dtype)


class Flatten(Map):
    """Merges the dimensions from `start_dim` to `end_dim` of the spec into one."""

    def __init__(
        self, start_dim: int = 0, end_dim: int = -1, key: Key = "observation", out: Key | None = None
    ) -> None:
        super().__init__(self._flatten, key, out)
        self.dims = start_dim, end_dim

    def _flatten(self, value: Tensor) -> Tensor:
        return value[:, None] if value.ndim == 1 else value.flatten(*map(axis, self.dims))

    def _leaf_spec(self, spec: Spec) -> Spec:
        return spec.flatten(*self.dims)


class Permute(Map):
    """Puts the spec's dimensions in the order `dims`. `Permute((2, 0, 1))` puts an image's channels first."""

    def __init__(self, dims: Sequence[int], key: Key = "observation", out: Key | None = None) -> None:
        super().__init__(self._permute, key, out)
        self.dims = tuple(dims)

    def _permute(self, value: Tensor) -> Tensor:
        return value.permute(0, *map(axis, self.dims))

    def _leaf_spec(self, spec: Spec) -> Spec:
        return spec.permute(self.dims)


class Shaping(Monotone):
    """A map of values. On rewards it is an aid to training, so an env in evaluation skips it."""

    def __init__(self, function: Callable[[Tensor], Tensor], key: Key, out: Key | None) -> None:
        super().__init__(function, key, out)
        self._training_only = self.out == key and path(key)[0] in REWARDS

    def _leaf_spec(self, spec: Spec) -> Spec:
        shaped = super()._leaf_spec(spec)
        return Unbounded(shaped.shape, shaped.dtype, shaped.device) if self._training_only else shaped

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        return data if self._training_only and not inner.env.training else self.observe(data)


class Scale(Shaping):
    """`value * scale + shift`. Either may be given for each element."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, scale: Any = 1.0, shift: Any = 0.0, key: Key = "observation", out: Key | None = None
    ) -> None:
        super().__init__(self._scale, key, out)
        self.register_buffer("scale", torch.as_tensor(scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.as_tensor(shift, dtype=torch.float32), persistent=False)

    def _scale(self, value: Tensor) -> Tensor:
        return value * self.scale.to(value.device) + self.shift.to(value.device)


class Clip(Shaping):
    """Limits values to the range from `low` to `high`. None leaves a side open."""

    def __init__(
        self,
        low: float | None = None,
        high: float | None = None,
        key: Key = "observation",
        out: Key | None = None,
    ) -> None:
        if (low is None and high is None) or (low is not None and high is not None and low > high):
            raise ValueError(f"Clip needs a bound, and low must not exceed high; found {low} and {high}.")
        super().__init__(self._clip, key, out)
        self.low, self.high = low, high

    def _clip(self, value: Tensor) -> Tensor:
        return value.clamp(self.low, self.high)


class Sign(Shaping):
    """-1, 0 or 1, by default in place of the reward."""

    def __init__(self, key: Key = "reward", out: Key | None = None) -> None:
        super().__init__(torch.sign, key, out)


class WeightedSum(Map):
    """Turns a vector of rewards into one reward, with one of `weights` for each objective."""

    weights: Tensor

    def __init__(self, weights: Any, key: Key = "reward", out: Key | None = None) -> None:
        super().__init__(self._sum, key, out)
        self.register_buffer("weights", torch.as_tensor(weights, dtype=torch.float32), persistent=False)

    def _sum(self, value: Tensor) -> Tensor:
        if value.ndim < 2 or value.shape[-1:] != self.weights.shape:
            found, weights = list(value.shape[1:]), list(self.weights.shape)
            raise ValueError(f"{self.key!r} has shape {found}, but the weights have shape {weights}.")
        return value.float() @ self.weights.to(value.device)
