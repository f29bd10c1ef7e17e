"""Actor-critic losses for a fixed dataset: they keep the policy near its actions, or only judge a policy."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..functional import expectile_loss
from ..nn.composite import masked, sum_heads, weighted_parts
from ..shapes import per_step
from .base import LossOutput
from .critics import ActionCriticLoss, Critic
from .deterministic import TD3Loss, act
from .imitation import negative_log_likelihood, squared_error
from .steps import Steps


class TD3BCLoss(TD3Loss):
    """TD3+BC (Fujimoto and Gu, 2021): the actor also stays near the batch's actions.

    The value is divided by its mean magnitude in the batch, and then weighted by `value_weight`.
    """

    def __init__(
        self, actor: nn.Module, critic: Critic, *, value_weight: float = 2.5, **options: Any
    ) -> None:
        super().__init__(actor, critic, **options)
        self.value_weight = value_weight

    def _actor_term(self, steps: Steps) -> LossOutput:
        distribution = act(self.actor, steps)
        action = distribution.rsample()
        value = self._q_values(steps, action)[0]
        drawn, given = weighted_parts(distribution, action), weighted_parts(distribution, steps.action())
        error = sum_heads(
            [(1.0, squared_error(steps, a[2], b[2])) for a, b in zip(drawn, given, strict=True)]
        )
        scale = self.value_weight / steps.mean(value.detach().abs()).clamp(min=1e-8)
        return self._output(steps, "actor_loss", error - scale * value, bc_error=error)


class IQLLoss(ActionCriticLoss):
    """Implicit Q-learning (Kostrikov et al., 2022), which values no action outside the batch.

    `value(observation)` learns an upper `expectile` of the action values, as part of the critic's term. The
    actor clones each action with the weight `exp(beta * advantage)`, up to `max_weight`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critic,
        value: nn.Module,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        max_weight: float = 100.0,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, **options)
        if not 0 < expectile < 1:
            raise ValueError(f"expectile is {expectile}, but must lie between 0 and 1.")
        self.value, self.expectile, self.beta, self.max_weight = value, expectile, beta, max_weight

    def _state_value(self, steps: Steps, *, following: bool = False) -> Tensor:
        output = self.value(steps.critic_observation(following=following))
        return per_step("The value network's output", output, steps.shape)

    @torch.no_grad()
    def _lowest_target(self, steps: Steps) -> Tensor:
        return self._taken_values(steps, self.target_critic).amin(0)

    def _next_value(self, steps: Steps) -> Tensor:
        return self._state_value(steps, following=True)

    def _critic_term(self, steps: Steps) -> LossOutput:
        loss = expectile_loss(self._state_value(steps), self._lowest_target(steps), expectile=self.expectile)
        return super()._critic_term(steps) + self._output(steps, "value_loss", loss)

    def _actor_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            advantage = self._lowest_target(steps) - self._state_value(steps)
        weight = (self.beta * advantage).exp().clamp(max=self.max_weight)
        loss = weight * negative_log_likelihood(steps, act(self.actor, steps))
        return self._output(steps, "actor_loss", loss, advantage=advantage)


class DiscreteIQLLoss(IQLLoss):
    """IQL whose critic maps an observation to `[ensemble, *batch, actions]`."""

    _per_step = "actions"


class FQELoss(ActionCriticLoss):
    """Fitted Q evaluation (Le et al., 2019): the critic learns the values of `actor`, which is not trained.

    The actor returns an action or a distribution. The target is the mean of the ensemble.
    """

    def forward(self, batch: TensorDictBase) -> LossOutput:
        return self.critic_loss(batch)

    def _next_action(self, steps: Steps) -> Any:
        output = self.actor(steps.observation(following=True))
        if not hasattr(output, "sample"):
            return output
        return masked(output, steps.action_mask(following=True)).sample()

    def _next_value(self, steps: Steps) -> Tensor:
        return self._target_values(steps, self._next_action(steps)).mean(0)

    def _actor_term(self, steps: Steps) -> LossOutput:
        raise TypeError("FQELoss trains no actor.")
