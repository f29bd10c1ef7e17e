"""Deterministic policy gradients: DDPG and TD3."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn import Composite, Delta, GumbelSoftmax, Target, masked
from .base import LossOutput
from .critics import ActionCriticLoss, Critic
from .steps import Steps


def act(actor: nn.Module, steps: Steps, *, following: bool = False) -> Any:
    """The actor's distribution over the legal actions. A plain tensor stands for a `Delta`."""
    output = actor(steps.observation(following=following))
    distribution = Delta(output) if isinstance(output, Tensor) else output
    return masked(distribution, steps.action_mask(following=following))


class DDPGLoss(ActionCriticLoss):
    """DDPG (Lillicrap et al., 2016). The actor returns an action, or a distribution with `rsample`.

    With several critics, the target takes the lowest value and the actor follows the first.
    """

    def __init__(self, actor: nn.Module, critic: Critic, **options: Any) -> None:
        super().__init__(actor, critic, **options)
        self.target_actor = Target(actor)

    def _target_action(self, distribution: Any) -> Any:
        return distribution.rsample()

    def _next_action(self, steps: Steps) -> Any:
        return self._target_action(act(self.target_actor, steps, following=True))

    def _next_value(self, steps: Steps) -> Tensor:
        return self._target_values(steps, self._next_action(steps)).amin(0)

    def _actor_term(self, steps: Steps) -> LossOutput:
        return self._output(steps, "actor_loss", -self._q_values(steps, act(self.actor, steps).rsample())[0])


class TD3Loss(DDPGLoss):
    """TD3 (Fujimoto et al., 2018): DDPG with two critics, and noise on the target's continuous actions.

    The noise has the deviation `target_noise` and is clipped to ±`noise_clip`. The actions are then held
    within ±`max_action`. To delay the actor, call `actor_loss` less often.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critic,
        *,
        target_noise: float = 0.2,
        noise_clip: float = 0.5,
        max_action: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, **options)
        self.target_noise, self.noise_clip, self.max_action = target_noise, noise_clip, max_action

    def _target_action(self, distribution: Any) -> Any:
        if isinstance(distribution, Composite):
            return {name: self._target_action(part) for name, part in distribution.parts.items()}
        action = distribution.rsample()
        if isinstance(distribution, GumbelSoftmax):
            return action
        noise = (torch.randn_like(action) * self.target_noise).clamp(-self.noise_clip, self.noise_clip)
        return (action + noise).clamp(-self.max_action, self.max_action)
