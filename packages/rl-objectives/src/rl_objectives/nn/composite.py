"""Distributions over dict and hybrid actions, and action masks for any distribution."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .discrete import Categorical, OneHot
from .distribution import Distribution, Shape


def masked(distribution: Any, mask: Any) -> Any:
    """`distribution` over only the legal actions; unchanged if `mask` is None.

    Takes our distributions and torch's categorical ones. A composite takes masks for some of its parts.
    """
    if mask is None:
        return distribution
    if isinstance(distribution, torch.distributions.Categorical):
        distribution = Categorical(distribution.logits)
    elif isinstance(distribution, torch.distributions.OneHotCategorical):
        distribution = OneHot(distribution.logits)
    if not hasattr(distribution, "masked"):
        raise ValueError(f"Found an action mask, but {type(distribution).__name__} cannot be masked.")
    return distribution.masked(mask)


class Composite(Distribution):
    """Independent named parts, which may be nested. Actions are dicts; a TensorDict is scored too.

    `entropy_weights` scales the entropy of the parts it names, here and in the losses.
    """

    def __init__(self, parts: Mapping[str, Any], entropy_weights: Mapping[str, Any] | None = None) -> None:
        self.parts = dict(parts)
        self.entropy_weights = dict(entropy_weights or {})
        if not self.parts:
            raise ValueError("A Composite needs at least one part.")
        self._require_parts("entropy_weights", self.entropy_weights)
        for name, part in parts.items():
            if isinstance(part, Mapping):
                nested = isinstance(self.entropy_weights.get(name), Mapping)
                self.parts[name] = Composite(part, self.entropy_weights.pop(name) if nested else None)

    def _require_parts(self, what: str, entries: Any) -> None:
        for name in entries.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
            if name not in self.parts:
                raise ValueError(f"{what} names {name!r}, but the parts are {list(self.parts)}.")

    @property
    def mode(self) -> dict[str, Any]:
        return {name: part.mode for name, part in self.parts.items()}

    def sample(self, shape: Shape = ()) -> dict[str, Any]:
        return {name: part.sample(shape) for name, part in self.parts.items()}

    def rsample(self, shape: Shape = ()) -> dict[str, Any]:
        return {name: part.rsample(shape) for name, part in self.parts.items()}

    def log_prob(self, action: Any) -> Tensor:
        return sum_heads([(1.0, part.log_prob(action[name])) for name, part in self.parts.items()])

    def entropy(self) -> Tensor:
        weights = self.entropy_weights
        return sum_heads([(weights.get(name, 1.0), part.entropy()) for name, part in self.parts.items()])

    def masked(self, mask: Any) -> "Composite":
        if isinstance(mask, Tensor):
            raise ValueError(f"The action mask is one tensor, but needs to name parts of {list(self.parts)}.")
        self._require_parts("The action mask", mask)
        parts = {name: masked(part, mask.get(name, None)) for name, part in self.parts.items()}
        return Composite(parts, self.entropy_weights)


def sum_heads(terms: list[tuple[float, Tensor]]) -> Tensor:
    """The weighted sum of one per-step term from each head."""
    weight, total = terms[0]
    if weight != 1:
        total = weight * total
    for weight, term in terms[1:]:
        if term.shape != total.shape:
            raise ValueError(
                f"The action's parts have batch shapes {list(total.shape)} and {list(term.shape)}."
            )
        total = total.add(term, alpha=weight)
    return total


def weighted_parts(distribution: Any, action: Any) -> Iterator[tuple[float, Any, Any]]:
    """The entropy weight, distribution and action of each head, however deeply nested."""
    if not isinstance(distribution, Composite):
        yield 1.0, distribution, action
        return
    for name, part in distribution.parts.items():
        for weight, head, head_action in weighted_parts(part, action[name]):
            yield weight * distribution.entropy_weights.get(name, 1.0), head, head_action
