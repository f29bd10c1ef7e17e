"""The statistics of many search trees that grow in step, in flat tensors."""

import math

import torch
from torch import Tensor

from .scores import Edges, Score

SINK = 0
"""The node that a walk stays in once it has left its tree. Passing through it changes no return."""


def sample(weights: Tensor) -> Tensor:
    """One index for each row, in proportion to `weights`. A weight of 0 is never drawn."""
    race = weights / torch.empty_like(weights).exponential_()
    return race.masked_fill_(weights == 0, -1).argmax(-1)


class Trees:
    """Nodes are numbered in the order they are added: the sink, the roots, then one a tree at a time.

    A score depends on one node alone, so each node chooses its next action whenever its statistics change.
    That is one call for all depths, and a walk only follows pointers.
    """

    def __init__(
        self,
        prior: Tensor,
        legal: Tensor,
        value: Tensor,
        *,
        simulations: int,
        score: Score,
        value_range: tuple[float, float] | None,
    ) -> None:
        self._score, self._value_range = score, value_range
        self._count, self._width = prior.shape
        self.capacity = 1 + self._count * (simulations + 1)
        self.size = 1
        edges, nodes = (self.capacity, self._width), (self.capacity,)
        self._legal, self._prior, self._mean = legal.new_empty(edges), *prior.new_empty(2, *edges)
        self._visits, self._weight, self._variance = prior.new_zeros(3, *edges)
        self._child = prior.new_full(edges, SINK, dtype=torch.int64)
        # The move that led to each node, as its mover sees it.
        self._reward, self._discount = prior.new_zeros(nodes), prior.new_ones(nodes)
        self._low, self._high = prior.new_empty(2, *nodes)
        # Each node's next choice: the action, 1 / its chance, and where it leads.
        self.action, self._next = self._child.new_full((2, *nodes), SINK)
        self._rarity = prior.new_ones(nodes)
        self.roots = self._add(prior, legal, value)
        self._choose(self.roots)

    def walk(self) -> tuple[Tensor, Tensor]:
        """The nodes `[depth, tree]` that the choices lead through, padded by the sink, and each last one."""
        path = [self.roots]
        while (following := self._next.index_select(0, path[-1])).any():
            path.append(following)
        nodes = torch.stack(path)
        return nodes, nodes.amax(0)

    def grow(
        self,
        path: Tensor,
        last: Tensor,
        *,
        reward: Tensor,
        discount: Tensor,
        ended: Tensor,
        prior: Tensor,
        legal: Tensor,
        value: Tensor,
    ) -> None:
        """Adds the node that the action of `last` led to, and backs its value up along `path`.

        `discount` is negative where the turn passed to the opponent. A node that `ended` stays unlinked.
        """
        new = slice(self.size, self.size + self._count)
        leaves = self._add(prior, legal, value)
        self._reward[new], self._discount[new] = reward, discount
        self._child[last, self.action[last]] = leaves.masked_fill(ended, SINK)
        returns = [reward.addcmul(discount, value)]
        rewards, discounts = self._reward.take(path), self._discount.take(path)
        for depth in range(len(path) - 1, 0, -1):
            returns.append(rewards[depth].addcmul(discounts[depth], returns[-1]))
        inside = path.flatten().nonzero()[:, 0]
        nodes = path.take(inside)
        self._record(nodes, torch.stack(returns[::-1]).take(inside))
        self._choose(torch.cat((nodes, leaves)))

    def edges(self, nodes: Tensor) -> Edges:
        """The statistics of `nodes`, with returns scaled by `value_range` or by those that each has seen."""
        columns = self._legal, self._prior, self._visits, self._weight, self._mean, self._variance
        legal, prior, visits, weight, mean, variance = (column.index_select(0, nodes) for column in columns)
        low: Tensor | float
        span: Tensor | float
        if self._value_range is None:
            low = self._low.take(nodes).unsqueeze(1)
            span = (self._high.take(nodes).unsqueeze(1) - low).clamp_(min=1e-8)
        else:
            low, span = self._value_range[0], self._value_range[1] - self._value_range[0]
        return Edges(legal, prior, visits, weight, mean.sub_(low).div_(span), variance.div_(span * span))

    def root_values(self) -> Tensor:
        """The mean return of each tree's simulations, unscaled."""
        visits = self._visits[self.roots]
        return (visits * self._mean[self.roots]).sum(-1) / visits.sum(-1)

    def _add(self, prior: Tensor, legal: Tensor, value: Tensor) -> Tensor:
        new = slice(self.size, self.size + self._count)
        self.size = new.stop
        self._prior[new], self._legal[new], self._mean[new] = prior, legal, value.unsqueeze(1)
        self._low[new] = self._high[new] = value
        return torch.arange(new.start, new.stop, device=value.device)

    def _record(self, nodes: Tensor, returns: Tensor) -> None:
        """Adds a return to the chosen action of each of `nodes`, which are all different."""
        edge = self.action.take(nodes).add_(nodes, alpha=self._width)
        rarity, mean = self._rarity.take(nodes), self._mean.take(edge)
        weight = self._weight.take(edge) + rarity
        share = rarity / weight
        variance = (1 - share) * self._variance.take(edge).addcmul_(share, (returns - mean).square())
        updates = [
            (self._visits, self._visits.take(edge) + 1),
            (self._weight, weight),
            (self._mean, mean.lerp(returns, share)),
            (self._variance, variance),
        ]
        for column, values in updates:
            column.view(-1).index_copy_(0, edge, values)
        if self._value_range is None:
            self._low.index_copy_(0, nodes, self._low.take(nodes).minimum(returns))
            self._high.index_copy_(0, nodes, self._high.take(nodes).maximum(returns))

    def _choose(self, nodes: Tensor) -> None:
        edges = self.edges(nodes)
        scores = self._score(edges)
        if self._score.draws:
            action = sample(scores.where(edges.legal, 0.0))
            self._rarity.index_copy_(0, nodes, 1 / scores.gather(1, action.unsqueeze(1)).squeeze(1))
        else:
            action = scores.where(edges.legal, -math.inf).max(-1).indices
        self.action.index_copy_(0, nodes, action)
        self._next.index_copy_(0, nodes, self._child.take(action.add(nodes, alpha=self._width)))
