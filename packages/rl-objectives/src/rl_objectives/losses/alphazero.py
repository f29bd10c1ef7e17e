"""Learning from a tree search."""

from typing import Any

import torch
from torch import nn

from ..shapes import per_step, require_same_shape
from .base import ActorCriticLoss, LossOutput, policy
from .steps import Steps


class AlphaZeroLoss(ActorCriticLoss):
    """The cross-entropy to `search_policy`, and the squared error to `value_target` (Silver et al., 2018).

    `actor(observation)` returns a categorical distribution, and `critic(observation)` one value for each
    step. `value_coef` weights the value's term. The paper's third term is the optimizer's weight decay. The
    priority is the absolute value error.
    """

    def __init__(
        self, actor: nn.Module, critic: nn.Module, *, value_coef: float = 1.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.actor, self.critic, self.value_coef = actor, critic, value_coef

    def _actor_term(self, steps: Steps) -> LossOutput:
        distribution, target = policy(self.actor, steps), steps.entry(self.keys.search_policy).detach()
        log_probs = distribution.logits.log_softmax(-1)
        require_same_shape(logits=log_probs, search_policy=target)
        # Select instead of multiplying: an illegal action's log-probability may be infinite.
        loss = -(target * torch.where(target > 0, log_probs, 0.0)).sum(-1)
        loss = per_step("The actor's cross-entropy", loss, steps.shape)
        search_entropy = torch.special.entr(target).sum(-1).reshape(steps.shape)
        return self._output(steps, "actor_loss", loss, search_entropy=search_entropy)

    def _critic_term(self, steps: Steps) -> LossOutput:
        value = per_step("The critic's output", self.critic(steps.critic_observation()), steps.shape)
        error = value - steps.scalar(self.keys.value_target)
        return self._output(steps, "critic_loss", self.value_coef * error.square(), error.abs(), value=value)
