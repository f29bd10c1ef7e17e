"""Running normalisation of observations and rewards."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_specs import Bounded, Spec

from ..columns import Columns, Key, assign, from_tensordict, leaves, lookup, map_leaves
from ..specs import EnvSpecs, name
from ..transform import REWARDS, Inner
from .entries import (
    Replayable,
    map_specs,
    missing,
    path,
    state_spec_at,
    with_spec,
    with_unbounded_rewards,
)

# The weight of a unit variance that stands in until there is data.
PRIOR = 1e-4
EPSILON = 1e-8


class Moments(nn.Module):
    """A count, a sum and a sum of squares in float64. Workers merge theirs by adding them."""

    count: Tensor
    sum: Tensor
    squares: Tensor

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__()
        for field, size in (("count", ()), ("sum", shape), ("squares", shape)):
            self.register_buffer(field, torch.zeros(tuple(size), dtype=torch.float64, device=device))

    def add(self, rows: Tensor) -> None:
        """Counts in a batch of values."""
        rows = rows.detach().to(self.sum)
        self.count.add_(len(rows))
        self.sum.add_(rows.sum(0))
        self.squares.add_((rows * rows).sum(0))

    def mean_and_std(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation, which is never 0."""
        mean = self.sum / self.count.clamp(min=1)
        scatter = torch.addcmul(self.squares, mean, self.sum, value=-1).clamp_(min=0)
        std = scatter.add_(PRIOR).div_(self.count + PRIOR).add_(EPSILON).sqrt_()
        return mean.to(device), std.to(device)


class Running(Replayable):
    """Holds the moments of some entries. They are learned only by an env in training."""

    def __init__(self, clip: float) -> None:
        if not clip > 0:
            raise ValueError(f"clip must be positive, but is {clip}.")
        super().__init__()
        self.clip = clip
        self._tracked: dict[tuple[str, ...], Moments] = {}

    def statistics(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())

    def _track(self, key: tuple[str, ...], shape: torch.Size, device: torch.device) -> Moments:
        """The moments of an entry. Those that exist are kept, since several envs may share one transform."""
        if key not in self._tracked:
            self._tracked[key] = Moments(shape, device)
            self.add_module("/".join(key).replace(".", "_"), self._tracked[key])
        if (known := self._tracked[key].sum.shape) != shape:
            raise ValueError(f"{name(key)} has shape {list(shape)}, but its statistics have {list(known)}.")
        return self._tracked[key]

    def _replay(self, steps: Columns) -> Columns:
        if not self._tracked:
            raise ValueError(f"This {type(self).__name__} has no statistics yet. Give it to an env first.")
        return super()._replay(steps)


class Normalize(Running):
    """Standardises each floating-point element under `key` by its running moments, within ±`clip`."""

    def __init__(self, key: Key = "observation", clip: float = 10.0) -> None:
        super().__init__(clip)
        self.key, self._needs = key, (key,)

    def fit(self, batch: TensorDictBase) -> "Normalize":
        """Counts in stored steps, such as those of an offline dataset."""
        data = from_tensordict(batch.reshape(-1))
        if (values := lookup(data, self.key)) is None:
            raise missing(self.key, data)
        for key, leaf in leaves(values, path(self.key)):
            if leaf.is_floating_point():
                self._track(key, leaf.shape[1:], leaf.device).add(leaf)
        return self

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        spec = state_spec_at(specs, self.key)
        floating = [(key, leaf) for key, leaf in leaves(spec, path(self.key)) if leaf.dtype.is_floating_point]
        if not floating:
            raise ValueError(f"{self.key!r} holds no floating-point values to normalise: {spec}.")
        for key, leaf in floating:
            self._track(key, leaf.shape, leaf.device)
        return with_spec(specs, self.key, map_specs(self._leaf_spec, spec), state=True)

    def _leaf_spec(self, spec: Spec) -> Spec:
        floating = spec.dtype.is_floating_point
        return Bounded(-self.clip, self.clip, spec.shape, spec.dtype, spec.device) if floating else spec

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        return self._learn(inner, inner.reset(rows))

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        return self._learn(inner, inner.step(inputs, rows))

    def _learn(self, inner: Inner, data: Columns) -> Columns:
        if inner.env.training:
            for key, moments in self._tracked.items():
                moments.add(lookup(data, key))
        return self.observe(data)

    def observe(self, data: Columns) -> Columns:
        for key, moments in self._tracked.items():
            if (value := lookup(data, key)) is not None:
                mean, std = moments.mean_and_std(value.device)
                data = assign(data, key, ((value - mean) / std).clamp(-self.clip, self.clip).to(value.dtype))
        return data


class NormalizeReward(Running):
    """Divides rewards by the running deviation of the return, discounted by `gamma`, within ±`clip`.

    An env in evaluation gives raw rewards. Agents' rewards are divided by the same number as the team's.
    """

    _needs = ("reward",)

    def __init__(self, gamma: float = 0.99, clip: float = 10.0) -> None:
        super().__init__(clip)
        self.gamma = gamma

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        self._track(("return",), specs.reward.shape, specs.reward.device)
        return with_unbounded_rewards(specs)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        inner.remember("return", rows, inner.specs.reward.zero((len(rows),)))
        return inner.reset(rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        discounted = data["reward"].add(inner.recall("return", rows), alpha=self.gamma)
        inner.remember("return", rows, discounted)
        if not inner.env.training:
            return data
        self._tracked["return",].add(discounted)
        return self.observe(data)

    def observe(self, data: Columns) -> Columns:
        if "reward" not in data:
            return data
        _, std = self._tracked["return",].mean_and_std(data["reward"].device)
        rewards = {key: data[key] for key in REWARDS if key in data}
        return {**data, **map_leaves(lambda raw: (raw / std).clamp(-self.clip, self.clip).float(), rewards)}
