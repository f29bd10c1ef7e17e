"""How a node of the search tree chooses which action to try next."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class Edges(NamedTuple):
    """What some nodes know of their actions, each `[node, action]`. Returns are scaled to [0, 1]."""

    legal: Tensor
    """True for the actions that may be taken."""
    prior: Tensor
    """The network's probability of each action, with any noise at the root. Uniform without a network."""
    visits: Tensor
    """How many simulations have taken each action."""
    weight: Tensor
    """The sum, over the visits, of 1 / the chance of that choice: `visits`, unless the score `draws`."""
    mean: Tensor
    """Of the mover's returns, by those weights. Before the first visit it is the node's own value."""
    variance: Tensor
    """The variance of each action's returns."""

    @property
    def total_visits(self) -> Tensor:
        """`[node, 1]`, and at least 1, so that the prior decides a node's first choice."""
        return self.visits.sum(-1, keepdim=True).clamp_(min=1)


class Score(ABC):
    """A function of `Edges`. The search takes the legal action with the highest score."""

    draws: ClassVar[bool] = False
    """If true, the scores are probabilities, and the search draws from them instead."""

    @abstractmethod
    def __call__(self, edges: Edges) -> Tensor:
        """The score of each action, `[node, action]`."""


@dataclass(frozen=True)
class _Bonus(Score):
    c: float

    def __post_init__(self) -> None:
        if not 0 <= self.c < math.inf:
            raise ValueError(f"c is {self.c}, but must be a finite number from 0.")


@dataclass(frozen=True)
class PUCT(_Bonus):
    """AlphaZero's rule (Silver et al., 2018), and the only one that reads the prior.

    An action's score is its mean return plus `c` times a bonus, which grows with its prior and falls with its
    visits.
    """

    c: float = 1.25

    def __call__(self, edges: Edges) -> Tensor:
        bonus = edges.prior * edges.total_visits.sqrt()
        return edges.mean.addcdiv(bonus, edges.visits + 1, value=self.c)


@dataclass(frozen=True)
class UCB1(_Bonus):
    """Each action once, then the highest upper confidence bound (Auer, Cesa-Bianchi and Fischer, 2002).

    `c` weights the bound's width against the mean return.
    """

    c: float = math.sqrt(2)

    def __call__(self, edges: Edges) -> Tensor:
        bonus = (edges.total_visits.log() / edges.visits).sqrt()
        return torch.where(edges.visits > 0, edges.mean + self.c * bonus, math.inf)


@dataclass(frozen=True)
class UCB1Tuned(_Bonus):
    """UCB1 with a bound on each action's variance, from the same paper. `c` widens that bound."""

    c: float = 2.0

    def __call__(self, edges: Edges) -> Tensor:
        ratio = edges.total_visits.log() / edges.visits
        variance = (edges.variance + (self.c * ratio).sqrt()).clamp(max=0.25)
        return torch.where(edges.visits > 0, edges.mean + (ratio * variance).sqrt(), math.inf)


@dataclass(frozen=True)
class EXP3(Score):
    """Exponential weights (Auer, Cesa-Bianchi, Freund and Schapire, 2002), with a uniform share `gamma`."""

    draws: ClassVar[bool] = True
    gamma: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.gamma <= 1:
            raise ValueError(f"gamma is {self.gamma}, but must be above 0 and at most 1.")

    def __call__(self, edges: Edges) -> Tensor:
        rate = self.gamma / edges.legal.sum(-1, keepdim=True, dtype=edges.mean.dtype)
        # The paper's weights overflow, so these are their logarithms.
        logits = torch.where(edges.legal, rate * edges.weight * edges.mean, -math.inf)
        return torch.where(edges.legal, (1 - self.gamma) * logits.softmax(-1) + rate, 0.0)
