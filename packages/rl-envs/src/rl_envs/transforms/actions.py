"""Transforms that change what an action is, or which are legal."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Spec

from ..columns import Columns, assign, from_tensordict, leaves, lookup
from ..specs import EnvSpecs
from .entries import Live, Replayable, at_least, example, path, with_spec, wrapped

JOINT_LIMIT = 2**20


class MapAction(Live):
    """Takes actions of `spec`, and gives the simulator `function(action)`."""

    def __init__(self, function: Callable[[Any], Any], spec: Spec) -> None:
        super().__init__()
        self._function, self._spec = function, spec

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        spec = self._spec.to(specs.action.device)
        if reason := specs.action.mismatch(self.invert(example(spec, 2)), (2,)):
            raise ValueError(f"The function does not give an action of {specs.action}. {reason}")
        return replace(specs, action=spec)

    def invert(self, action: Any) -> Any:
        return from_tensordict(self._function(action))


class ContinuousAction(Replayable):
    """Stands in for each continuous part of an action. Stored actions of the simulator are mapped back."""

    _needs = ("action",)

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[tuple[str, ...], Bounded] = {}

    def _outer_spec(self, spec: Bounded) -> Spec:
        """The spec that stands in for `spec`."""
        raise NotImplementedError

    def _to_share(self, action: Tensor, spec: Bounded) -> Tensor:
        """Where between its bounds each element lies, from 0 to 1, for an action of the outer spec."""
        raise NotImplementedError

    def _from_share(self, share: Tensor, spec: Bounded) -> Tensor:
        """The inverse of `_to_share`."""
        raise NotImplementedError

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        parts = {key: leaf for key, leaf in leaves(specs.action) if leaf.dtype.is_floating_point}
        finite = [
            isinstance(leaf, Bounded) and (leaf.high - leaf.low).isfinite().all() for leaf in parts.values()
        ]
        if not parts or not all(finite):
            raise ValueError(
                f"{type(self).__name__} needs continuous actions with finite bounds, not {specs.action}."
            )
        if self._parts and self._parts != parts:
            raise ValueError(f"This {type(self).__name__} already serves an env with other actions.")
        self._parts = parts
        outer = {key: self._outer_spec(leaf) for key, leaf in parts.items()}
        action = specs.action | outer if isinstance(specs.action, Composite) else outer[()]
        return replace(specs, action=action)

    def invert(self, action: Any) -> Any:
        def inwards(value: Tensor, spec: Bounded) -> Tensor:
            return torch.lerp(spec.low, spec.high, self._to_share(value, spec).to(spec.dtype).clamp(0, 1))

        return self._each(inwards, {"action": action})["action"]

    def _replay(self, steps: Columns) -> Columns:
        def outwards(value: Tensor, spec: Bounded) -> Tensor:
            low, high = spec.low.to(value.device), spec.high.to(value.device)
            return self._from_share(
                torch.where(high > low, (value - low) / (high - low), 0.5).clamp(0, 1), spec
            )

        if not self._parts:
            raise ValueError(f"This {type(self).__name__} knows no bounds yet. Give it to an env first.")
        return self._each(outwards, steps)

    def _each(self, function: Callable[[Tensor, Bounded], Tensor], data: Columns) -> Columns:
        for key, spec in self._parts.items():
            data = assign(data, ("action", *key), function(lookup(data["action"], key), spec))
        return data


class RescaleAction(ContinuousAction):
    """Clips continuous actions to `low` and `high`, and maps that range onto the simulator's."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not -torch.inf < low < high < torch.inf:
            raise ValueError(f"The range must be finite with low below high, not {low} to {high}.")
        super().__init__()
        self.low, self.high = low, high

    def _outer_spec(self, spec: Bounded) -> Spec:
        return Bounded(self.low, self.high, spec.shape, spec.dtype, spec.device)

    def _to_share(self, action: Tensor, spec: Bounded) -> Tensor:
        return (action - self.low) / (self.high - self.low)

    def _from_share(self, share: Tensor, spec: Bounded) -> Tensor:
        return self.low + share * (self.high - self.low)


class DiscretizeAction(ContinuousAction):
    """Offers `bins` evenly spaced values for each continuous element, the bounds included.

    With `joint`, one category stands for a combination of all elements, as Q-learning needs.
    """

    def __init__(self, bins: int, joint: bool = False) -> None:
        at_least(2, bins=bins)
        super().__init__()
        self.bins, self.joint = bins, joint

    def _outer_spec(self, spec: Bounded) -> Spec:
        if not self.joint:
            return MultiCategorical(self.bins, spec.shape, device=spec.device)
        if (count := self.bins ** spec.shape.numel()) > JOINT_LIMIT:
            raise ValueError(
                f"{self.bins} bins for shape {list(spec.shape)} make over {JOINT_LIMIT:,} actions."
            )
        return Categorical(count, device=spec.device)

    def _to_share(self, action: Tensor, spec: Bounded) -> Tensor:
        if self.joint:
            action = (action[:, None] // self._places(spec) % self.bins).reshape(-1, *spec.shape)
        return action / (self.bins - 1)

    def _from_share(self, share: Tensor, spec: Bounded) -> Tensor:
        bin = (share * (self.bins - 1)).round().long()
        return (bin.reshape(len(bin), -1) * self._places(spec).to(bin.device)).sum(1) if self.joint else bin

    def _places(self, spec: Bounded) -> Tensor:
        return self.bins ** torch.arange(spec.shape.numel() - 1, -1, -1, device=spec.device)


class MaskActions(Replayable):
    """Allows only the actions for which `function(state)` is true, within any mask that the env gives.

    `function` takes a TensorDict `[env]` and gives a bool tensor. For a dict action, `part` names the entry.
    """

    def __init__(
        self, function: Callable[[TensorDictBase], Tensor], part: str | tuple[str, ...] = ()
    ) -> None:
        super().__init__()
        self._function, self.part = function, path(part)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        match action := lookup(specs.action, self.part):
            case Categorical():
                shape = (*action.shape, action.n)
            case MultiCategorical() if action.ndim:
                shape = (*action.shape[:-1], int(action.counts.sum(-1).max()))
            case OneHot():
                shape = tuple(action.shape)
            case _:
                raise ValueError(
                    f"Only categorical actions take a mask; part {self.part} of {specs.action} is none."
                )
        spec = Binary(shape, torch.bool)
        if reason := spec.mismatch(self._function(wrapped(example(specs.state, 2), 2)), (2,)):
            raise ValueError(f"The function does not give a mask for {action}. {reason}")
        return with_spec(specs, ("action_mask", *self.part), spec, state=True)

    def observe(self, data: Columns) -> Columns:
        key = ("action_mask", *self.part)
        allowed, given = self._function(wrapped(data, len(next(leaves(data))[1]))), lookup(data, key)
        return assign(data, key, allowed if given is None else allowed & given)
