"""Generalised state-dependent exploration (Raffin et al., 2021), as a setting of a stochastic actor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.nn import GSDE, MLP, Distribution, Normal, TanhNormal

from ...config.base import Real, Size
from ...config.changes import Changeable, Fixed
from ...errors import RunError
from ...networks.actions import Actions

_LARGEST_MEAN = 2.0
"""Before squashing. Beyond it tanh is so flat that the noise would no longer move the action."""


@dataclass(frozen=True, kw_only=True)
class SDESettings:
    sde: bool = False
    """Explore continuous actions smoothly, with noise that is a random function of the state (gSDE)."""
    sde_every: Changeable[Size] = 8
    """With sde: steps for which an env keeps one such function."""
    sde_log_std: Fixed[Real] = -2.0
    """With sde: the initial log deviation of that function's weights."""


class SDEActor(nn.Module):
    """A normal, or a `squashed` one, whose noise is linear in the last hidden layer of its network."""

    def __init__(
        self, actions: Actions, make_network: Callable[[int], MLP], log_std: float, *, squashed: bool
    ) -> None:
        super().__init__()
        if not actions.reals:
            raise RunError("sde is for continuous actions, and this env has none. Leave it out.")
        self._distribution, self._squashed = actions.distribution, squashed
        self._widths = [actions.reals, actions.logits]
        self.network = make_network(sum(self._widths))
        last: Any = self.network.layers[-1]
        self.gsde = GSDE(last.in_features, actions.reals, log_scale=log_std)
        self._directions: Tensor | None = None

    def forward(self, features: Tensor) -> Distribution:
        *hidden, last = self.network.layers
        for layer in hidden:
            features = layer(features)
        loc, logits = last(features).split(self._widths, -1)
        # As in the paper, on-policy methods do not train the features through the noise.
        features = features if self._squashed else features.detach()
        scale = self.gsde(features)
        noise = None
        if self._directions is not None:
            noise = (features.unsqueeze(-1) * self._directions * self.gsde.log_scale.exp()).sum(-2) / scale
        if self._squashed:
            real: Normal = TanhNormal(loc.clamp(-_LARGEST_MEAN, _LARGEST_MEAN), scale, noise)
        else:
            real = Normal(loc, scale, noise)
        return self._distribution(real, logits)


class SDE(nn.Module):
    """Runs a policy that has an `SDEActor`, with one noise matrix for each env.

    The matrices are carried from step to step as the entry `noise`, so they are saved with the envs.
    """

    def __init__(self, policy: nn.Module, every: int) -> None:
        super().__init__()
        self.policy, self.every = policy, every

    def forward(self, state: TensorDict) -> TensorDict:
        actor: Any = self.policy.actor
        is_init, scales = state.get("is_init"), actor.gsde.log_scale
        fresh = torch.randn(len(is_init), *scales.shape, device=scales.device)
        if "noise" not in state:
            state["noise"] = {"directions": fresh, "left": torch.zeros_like(is_init, dtype=torch.int64)}
        directions, left = state["noise", "directions"], state["noise", "left"]
        due = is_init | (left == 0)
        directions = torch.where(due.view(-1, 1, 1), fresh, directions)
        state["next", "noise"] = {"directions": directions, "left": torch.where(due, self.every, left) - 1}
        actor._directions = directions
        try:
            return self.policy(state)
        finally:
            actor._directions = None
