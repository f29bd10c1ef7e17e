"""From a trunk's features to action distributions and values."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rl_objectives.nn import Categorical, Delta, Distribution, Normal, TanhNormal

from .actions import Actions

MakeNetwork = Callable[[int], nn.Module]
"""Builds a network from the features to the given number of outputs."""


class Actor(nn.Module):
    """The distribution of any action. `real` says how its real numbers are drawn:

    - "normal": around the output, with one learned deviation for all states;
    - "squashed": a tanh-normal, whose deviation is an output too;
    - "exact": the tanh of the output.
    """

    def __init__(
        self,
        actions: Actions,
        make_network: MakeNetwork,
        real: Literal["normal", "squashed", "exact"],
        *,
        log_std: float = 0.0,
    ) -> None:
        super().__init__()
        self._distribution, self._real = actions.distribution, real if actions.reals else None
        self._widths = [actions.reals * (2 if real == "squashed" else 1), actions.logits]
        self.network = make_network(sum(self._widths))
        if self._real == "normal":
            self.log_std = nn.Parameter(torch.full((actions.reals,), log_std))

    def forward(self, features: Tensor) -> Distribution:
        output = logits = self.network(features)
        if all(self._widths):
            output, logits = output.split(self._widths, -1)
        return self._distribution(self._real_distribution(output), logits)

    def _real_distribution(self, output: Tensor) -> Distribution | None:
        if self._real == "normal":
            return Normal(output, self.log_std.exp())
        if self._real == "squashed":
            loc, log_std = output.chunk(2, -1)
            return TanhNormal(loc, log_std.clamp(-20, 2).exp())
        return Delta(output.tanh()) if self._real == "exact" else None


class ActionCritic(nn.Module):
    """Feeds `network` the features and any network's action."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, action: Any) -> Tensor:
        parts = (action,) if isinstance(action, Tensor) else (action["real"], action["choice"])
        return self.network(features, *parts)


class Greedy(nn.Module):
    """A Q network as an actor, whose mode is the best action."""

    def __init__(self, network: nn.Module, action_values: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self._action_values = network, action_values

    def forward(self, features: Tensor) -> Distribution:
        return Categorical(self._action_values(self.network(features)))
