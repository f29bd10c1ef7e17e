"""Transforms that show the past: an entry's last few values together, or the last action."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rl_specs import Composite, Spec

from ..columns import Columns, Key, assign, lookup, map_leaves
from ..specs import EnvSpecs
from ..transform import Inner
from .entries import Live, at_least, axis, between, example, limits, map_specs, state_spec_at, with_spec


class Window(Live):
    """Keeps the last `frames` values of an entry. An episode begins with its first value repeated."""

    def __init__(self, frames: int, key: Key, out: Key | None) -> None:
        at_least(1, frames=frames)
        super().__init__()
        self.frames, self.key, self.out = frames, key, key if out is None else out

    def _merge(self, *frames: Tensor) -> Tensor:
        """What is shown of the frames, which come oldest first."""
        raise NotImplementedError

    def _leaf_spec(self, spec: Spec) -> Spec:
        """The spec of `_merge`'s result."""
        return between(self._merge(*[limits(spec)] * self.frames))

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return with_spec(
            specs, self.out, map_specs(self._leaf_spec, state_spec_at(specs, self.key)), state=True
        )

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        return self._show(inner, state, [lookup(state, self.key)] * self.frames, rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        earlier = [inner.recall(str(position), rows) for position in range(self.frames - 1)]
        return self._show(inner, data, [*earlier, lookup(data, self.key)], rows)

    def _show(self, inner: Inner, data: Columns, frames: list[Any], rows: Tensor) -> Columns:
        for position, frame in enumerate(frames[1:]):
            inner.remember(str(position), rows, frame)
        return assign(data, self.out, map_leaves(self._merge, *frames))


class FrameStack(Window):
    """The last `frames` values, oldest first, in a new first dimension or joined along the spec's `dim`.

    It reads `key`, and writes to `out`, by default in its place.
    """

    def __init__(
        self, frames: int, dim: int | None = None, key: Key = "observation", out: Key | None = None
    ) -> None:
        super().__init__(frames, key, out)
        self.dim = dim

    def _merge(self, *frames: Tensor) -> Tensor:
        return torch.stack(frames, 1) if self.dim is None else torch.cat(frames, axis(self.dim))

    def _leaf_spec(self, spec: Spec) -> Spec:
        if self.dim is None:
            return spec.expand(self.frames, *spec.shape)
        if not -spec.ndim <= self.dim < spec.ndim:
            raise ValueError(f"{self.key!r} has shape {list(spec.shape)}, so it has no dimension {self.dim}.")
        return super()._leaf_spec(spec)


class MaxPool(Window):
    """The maximum of the last `frames` values, which shows sprites that flicker.

    It reads `key`, and writes to `out`, by default in its place.
    """

    def __init__(self, frames: int = 2, key: Key = "observation", out: Key | None = None) -> None:
        super().__init__(frames, key, out)

    def _merge(self, *frames: Tensor) -> Tensor:
        return reduce(torch.maximum, frames)


class LastAction(Live):
    """Adds the action that led to a state to its observation, as the entry `name`.

    An episode begins with the action nearest to zero. An observation that is no dict is put under `value`.
    """

    def __init__(self, name: str = "last_action") -> None:
        super().__init__()
        self.name = name

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        seen = state_spec_at(specs, "observation")
        entries = seen if isinstance(seen, Composite) else Composite(value=seen)
        return with_spec(specs, "observation", entries | {self.name: specs.action}, state=True)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        return self._shown(inner.reset(rows), example(inner.specs.action, len(rows)))

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        return self._shown(inner.step(inputs, rows), inputs["action"])

    def _shown(self, data: Columns, action: Any) -> Columns:
        seen = data["observation"]
        return data | {
            "observation": (seen if isinstance(seen, dict) else {"value": seen}) | {self.name: action}
        }
