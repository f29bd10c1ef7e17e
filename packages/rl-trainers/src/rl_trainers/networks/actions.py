"""Any action spec as networks see it: one block of real numbers in [-1, 1], and a list of finite choices.

A network's action is a tensor if only one of the two is present, and else `{"real": ..., "choice": ...}`.
The three classes differ in how they write the choices.
"""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.nn import Categorical, Composite, Distribution, GumbelSoftmax, MultiCategorical
from rl_specs import Bounded, OneHot, Spec, Text
from rl_specs import Composite as CompositeSpec

from ..errors import RunError
from .leaves import by_name, category_counts, dotted, leaves, pick

_LARGEST_WHOLE = 2.0**62


class Actions(nn.Module):
    """Choices as indices: a scalar for one choice, else a vector."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    exact: Tensor | None

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        found = leaves(spec, "action")
        if text := [path for path, leaf in found if isinstance(leaf, Text)]:
            raise RunError(f"The env's {dotted('action', text[0])} is text, which takes a language model.")
        self.names = [dotted("action", path) for path, _ in found]
        self._real_leaves = [(path, leaf) for path, leaf in found if not category_counts(leaf)]
        self._choice_leaves = [(path, leaf) for path, leaf in found if category_counts(leaf)]
        self._real_widths = [leaf.shape.numel() for _, leaf in self._real_leaves]
        self._leaf_counts = [category_counts(leaf) for _, leaf in self._choice_leaves]
        self._choice_widths = list(map(len, self._leaf_counts))
        self.reals = sum(self._real_widths)
        self.counts = [count for counts in self._leaf_counts for count in counts]
        self.logits = sum(self.counts)
        self.floats = sum(leaf.shape.numel() for _, leaf in self._real_leaves if leaf.dtype.is_floating_point)
        """The real numbers that are not rounded to whole ones."""
        ranges = [torch.empty(4, 0, dtype=torch.float64), *(_ranges(leaf) for _, leaf in self._real_leaves)]
        exact = torch.cat(ranges, 1)
        low, high, finite, origin = exact.float()
        self.bounded = bool(finite.all())
        centre = torch.where(finite > 0, (high + low) / 2, origin)
        radius = torch.where(finite > 0, (high - low) / 2, 1.0)
        # Where float32 cannot hold a bound, rounding would put an action just outside it.
        rounded = not torch.equal(exact[:2].float().double(), exact[:2])
        self.register_buffer("exact", exact[:2].clone() if rounded else None, persistent=False)
        for name, value in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, value.clone(), persistent=False)

    def distribution(self, real: Distribution | None, logits: Tensor) -> Distribution:
        """The distribution of whole actions, from that of the real block and the logits of the choices."""
        if not self.counts:
            assert real is not None
            return real
        choice = self._choose(logits)
        return choice if real is None else Composite({"real": real, "choice": choice})

    def to_env(self, action: Any) -> Any:
        """The env's form of a network's action, held within the env's bounds."""
        real, choice = self.apart(action)
        entries = {}
        if real is not None:
            real = torch.addcmul(self.centre, real, self.radius).clamp(self.low, self.high)
            if self.exact is not None:
                real = real.double().clamp(self.exact[0], self.exact[1])
            for (path, leaf), part in zip(self._real_leaves, _split(real, self._real_widths), strict=True):
                entries[path] = _shaped(part if leaf.dtype.is_floating_point else part.round(), leaf)
        if choice is not None:
            parts = _split(self._to_indices(choice), self._choice_widths)
            for (path, leaf), counts, part in zip(self._choice_leaves, self._leaf_counts, parts, strict=True):
                hot = isinstance(leaf, OneHot)
                entries[path] = _shaped(_one_hot(part, counts) if hot else part, leaf)
        if () in entries:
            return entries[()]
        path, leaf = (self._real_leaves + self._choice_leaves)[0]
        return TensorDict(entries, entries[path].shape[: entries[path].ndim - len(leaf.shape)])

    def from_env(self, action: Any) -> Any:
        """The inverse of `to_env`."""
        real = choice = None
        if self.reals:
            flat = _joined([_flat(pick(action, path), leaf).float() for path, leaf in self._real_leaves])
            # Where the bounds coincide, the only action there is counts as 0.
            real = (flat - self.centre) / self.radius.clamp(min=1e-30)
        if self.counts:
            indices = [
                _indices(pick(action, path), leaf, counts)
                for (path, leaf), counts in zip(self._choice_leaves, self._leaf_counts, strict=True)
            ]
            choice = self._from_indices(_joined(indices))
        return choice if real is None else real if choice is None else {"real": real, "choice": choice}

    def legal(self, mask: Any) -> Any:
        """The env's action mask as the distribution takes it. Choices that it leaves out are all legal."""
        if mask is None:
            return None
        pairs = zip(self._choice_leaves, self._leaf_counts, strict=True)
        given = [(pick(mask, path), sum(counts)) for (path, _), counts in pairs]
        present, width = next((part, width) for part, width in given if part is not None)
        batch = _mask_batch(present, width)
        parts = [
            present.new_ones(*batch, width) if part is None else part.reshape(*batch, -1)
            for part, width in given
        ]
        return {"choice": _joined(parts)} if self.reals else _joined(parts)

    def apart(self, action: Any) -> tuple[Tensor | None, Tensor | None]:
        """The real block and the choices of a network's action."""
        if self.reals and self.counts:
            return action["real"], action["choice"]
        return (action, None) if self.reals else (None, action)

    def _choose(self, logits: Tensor) -> Distribution:
        return Categorical(logits) if len(self.counts) == 1 else MultiCategorical(logits, self.counts)

    def _to_indices(self, choice: Tensor) -> Tensor:
        return choice.unsqueeze(-1) if len(self.counts) == 1 else choice

    def _from_indices(self, indices: Tensor) -> Tensor:
        return indices.squeeze(-1) if len(self.counts) == 1 else indices


class RelaxedActions(Actions):
    """Choices as one-hot codes side by side, which gradients from a critic flow through."""

    def _choose(self, logits: Tensor) -> Distribution:
        return GumbelSoftmax(logits, counts=self.counts)

    def _to_indices(self, choice: Tensor) -> Tensor:
        return _largest(choice, self.counts)

    def _from_indices(self, indices: Tensor) -> Tensor:
        return _one_hot(indices, self.counts).float()


class JointActions(Actions):
    """Each combination of the choices as one index, for networks with an output for every action."""

    LIMIT = 4096
    combinations: Tensor
    strides: Tensor
    columns: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        counts = torch.tensor(self.counts)
        self.logits = math.prod(self.counts)
        strides = self.logits // counts.cumprod(0)
        combinations = torch.arange(self.logits).unsqueeze(-1) // strides % counts
        self.register_buffer("strides", strides, persistent=False)
        self.register_buffer("combinations", combinations, persistent=False)
        self.register_buffer("columns", combinations + counts.cumsum(0) - counts, persistent=False)

    @classmethod
    def obstacle(cls, spec: Spec) -> str | None:
        """What keeps `spec` from being listed action by action, if anything."""
        actions = Actions(spec)
        if actions.reals:
            return "has continuous actions"
        if len(actions.counts) > 1 and math.prod(actions.counts) > cls.LIMIT:
            return f"has more than {cls.LIMIT:,} combinations of choices"
        return None

    def legal(self, mask: Any) -> Any:
        flat = super().legal(mask)
        return flat if flat is None or len(self.counts) == 1 else flat[..., self.columns].all(-1)

    def _choose(self, logits: Tensor) -> Distribution:
        return Categorical(logits)

    def _to_indices(self, choice: Tensor) -> Tensor:
        return self.combinations[choice]

    def _from_indices(self, indices: Tensor) -> Tensor:
        return (indices * self.strides).sum(-1)


def side_by_side(action: Any) -> Tensor:
    """An action of `RelaxedActions` as one vector."""
    return action if isinstance(action, Tensor) else torch.cat((action["real"], action["choice"]), -1)


def require_fitting(mask: Spec, action: Spec) -> None:
    """Raises unless each part of an `action_mask` has a flag for each choice of that part of `action`."""
    widths = {path: width for path, leaf in leaves(action, "action") if (width := sum(category_counts(leaf)))}
    for path, leaf in leaves(mask, "action_mask"):
        found = f"The env's {dotted('action_mask', path)} is {leaf.dtype} {list(leaf.shape)}"
        if path not in widths:
            choices = ", ".join(dotted("action", each) for each in widths) or "there is none"
            raise RunError(f"{found}, but a mask goes with a discrete action of the same name: {choices}.")
        if leaf.dtype != torch.bool or leaf.shape.numel() != widths[path]:
            needs = f"{widths[path]} of type bool, one for each value of each choice"
            raise RunError(f"{found}, but {dotted('action', path)} needs {needs}.")


def arranged(spec: Any, network_version: int) -> Spec:
    """An env's action spec as networks of that version take it."""
    if network_version > 1:
        return by_name(spec)
    if isinstance(spec, CompositeSpec):
        return spec | {name: arranged(part, network_version) for name, part in spec.items()}
    if isinstance(spec, Bounded) and not spec.finite.all():
        return _AsIn01(spec.low, spec.high, spec.shape, spec.dtype, spec.device)
    return spec


class _AsIn01(Bounded):
    """Release 0.1 scaled by a huge bound as by any other, and measured an unbounded action from 0."""

    @property
    def finite(self) -> Tensor:
        return (self.high.float() - self.low.float()).isfinite()


def _ranges(leaf: Any) -> Tensor:
    """For each element: its bounds, whether they are finite, and else where a network's 0 lies."""
    if not isinstance(leaf, Bounded):
        endless = Bounded(-math.inf, math.inf, leaf.shape, leaf.dtype)
        return _ranges(endless) * torch.tensor([[1], [1], [0], [0]])
    low, high, finite = (each.cpu().flatten().double() for each in (leaf.low, leaf.high, leaf.finite))
    if not leaf.dtype.is_floating_point:
        low, high = low.clamp(min=-_LARGEST_WHOLE), high.clamp(max=_LARGEST_WHOLE)
    origin = torch.zeros_like(low)
    return torch.stack((low, high, finite, origin if isinstance(leaf, _AsIn01) else origin.clamp(low, high)))


def _flat(value: Tensor, leaf: Spec) -> Tensor:
    return value.reshape(*value.shape[: value.ndim - len(leaf.shape)], leaf.shape.numel())


def _shaped(flat: Tensor, leaf: Any) -> Tensor:
    return flat.reshape(flat.shape[:-1] + leaf.shape).to(leaf.dtype)


def _indices(value: Tensor, leaf: Spec, counts: list[int]) -> Tensor:
    flat = _flat(value, leaf).long()
    return _largest(flat, counts) if isinstance(leaf, OneHot) else flat


def _mask_batch(mask: Tensor, width: int) -> torch.Size:
    """The dimensions before those that hold one action's `width` flags."""
    rank = next(rank for rank in range(1, mask.ndim + 1) if mask.shape[-rank:].numel() >= width)
    return mask.shape[:-rank]


def _split(flat: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return (flat,) if len(widths) == 1 else flat.split(widths, -1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _one_hot(indices: Tensor, counts: list[int]) -> Tensor:
    pairs = zip(indices.split(1, -1), counts, strict=True)
    return _joined([index == torch.arange(count, device=index.device) for index, count in pairs])


def _largest(codes: Tensor, counts: list[int]) -> Tensor:
    return torch.stack([code.argmax(-1) for code in _split(codes, counts)], -1)
