"""Conservative Q-learning (Kumar et al., 2020): values of actions that the data lacks are pushed down."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..nn import Categorical, masked
from ..shapes import align
from .base import LossOutput, policy
from .critics import Critic
from .q_learning import DQNLoss
from .soft import SACLoss
from .steps import Steps, map_tensors


class _Penalty(nn.Module):
    """`weight` times the gap. With `target_gap`, a Lagrange multiplier moves the weight to hold it there."""

    def __init__(self, weight: float, target_gap: float | None) -> None:
        super().__init__()
        if weight < 0:
            raise ValueError(f"penalty_weight is {weight}, but cannot be negative.")
        self.weight, self.target_gap = weight, target_gap
        if target_gap is not None:
            self.log_multiplier = nn.Parameter(torch.zeros(()))

    def forward(self, gap: Tensor) -> Tensor:
        if self.target_gap is None:
            return self.weight * gap
        multiplier = self.log_multiplier.detach().exp().clamp(max=1e6)
        return self.weight * multiplier * gap - self.log_multiplier * (gap.detach() - self.target_gap)


class DiscreteCQLLoss(DQNLoss):
    """Conservative Q-learning (Kumar et al., 2020) for discrete actions: DQN with a penalty.

    The penalty is `penalty_weight` times a gap: the log-sum-exp of the legal actions' values, less the value
    of the action taken. With `target_gap`, a learned multiplier holds the gap there. Give the parameters of
    `penalty` to the optimizer then.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        penalty_weight: float = 1.0,
        target_gap: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(network, **options)
        self.penalty = _Penalty(penalty_weight, target_gap)

    def _report(
        self, steps: Steps, output: Tensor, taken: Tensor, loss: Tensor, priority: Tensor
    ) -> LossOutput:
        gap = masked(Categorical(output), steps.action_mask()).logits.logsumexp(-1) - taken
        penalty = self._output(steps, "penalty", self.penalty(gap), gap=gap)
        return super()._report(steps, output, taken, loss, priority) + penalty


class CQLLoss(SACLoss):
    """Conservative Q-learning (Kumar et al., 2020) for continuous actions in [-1, 1]: SAC with a penalty.

    The penalty is `penalty_weight` times a gap: the log-sum-exp of the values of all actions, less the value
    of the action taken. With `target_gap`, a learned multiplier holds the gap there. Give the parameters of
    `penalty` to the critic's optimizer then.

    The log-sum-exp is importance-sampled from `samples` actions each of a uniform distribution, the policy
    and the policy at the next step. So the critic gets a further batch dimension. As in the authors' code,
    the target has no entropy bonus. With `max_backup` it takes the best of `samples` next actions.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: Critic,
        *,
        penalty_weight: float = 1.0,
        target_gap: float | None = None,
        samples: int = 10,
        max_backup: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, **options)
        if samples < 1:
            raise ValueError(f"samples is {samples}, but must be at least 1.")
        self.penalty = _Penalty(penalty_weight, target_gap)
        self.samples, self.max_backup = samples, max_backup

    def _values_of(self, critic: nn.Module, observation: Any, actions: Tensor, steps: Steps) -> Tensor:
        """`[ensemble, sample, *batch]`, for `[sample, *batch, dimensions]` actions."""
        count = len(actions)
        if isinstance(observation, TensorDictBase):
            repeated = observation.expand(count, *observation.shape)
        else:
            repeated = map_tensors(lambda part: part.expand(count, *part.shape), observation)
        return self._ensemble(critic(repeated, actions), (count, *steps.shape))

    def _next_value(self, steps: Steps) -> Tensor:
        actions = policy(self.actor, steps, following=True).rsample((self.samples if self.max_backup else 1,))
        observation = steps.critic_observation(following=True)
        return self._values_of(self.target_critic, observation, actions, steps).amax(1).amin(0)

    @torch.no_grad()
    def _proposals(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The sampled actions and their log-densities."""
        policies = policy(self.actor, steps), policy(self.actor, steps, following=True)
        own, following = (each.rsample((self.samples,)) for each in policies)
        own_density, following_density = policies[0].log_prob(own), policies[1].log_prob(following)
        # A terminal observation may be anything, so the present policy stands in there.
        ended = (steps.discount(1.0, own.dtype) == 0).unsqueeze(0)
        actions = own, torch.where(align(ended, own), own, following), torch.rand_like(own) * 2 - 1
        uniform = torch.full_like(own_density, -math.log(2) * own.shape[-1])
        return torch.cat(actions), torch.cat(
            (own_density, own_density.where(ended, following_density), uniform)
        )

    def _critic_output(self, steps: Steps, values: Tensor, target: Tensor) -> LossOutput:
        actions, log_density = self._proposals(steps)
        sampled = self._values_of(self.critic, steps.critic_observation(), actions, steps)
        gap = ((sampled - log_density).logsumexp(1) - values).mean(0)
        penalty = self._output(steps, "penalty", self.penalty(gap), gap=gap)
        return super()._critic_output(steps, values, target) + penalty
