"""Maximum-entropy losses: SAC and the algorithms that change how its critics are combined."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import quantile_loss
from ..nn import Categorical, MultiCategorical, Target
from ..nn.composite import sum_heads, weighted_parts
from ..shapes import align, per_step
from .base import Loss, LossOutput, policy
from .critics import ActionCriticLoss, Critic
from .steps import Steps

_DISCRETE = (Categorical, MultiCategorical)


class MaxEntropyLoss(Loss):
    """The policy's entropy is rewarded, with a temperature that starts at `alpha`.

    With `learn_alpha`, the parameter `log_alpha` learns to hold the entropy at a target, so give it to the
    actor's optimizer. The continuous heads' target is `target_entropy` in all, by default -1 for each
    dimension. A discrete head's is `target_entropy_ratio` times the log of its number of legal actions, so it
    can be met under any mask.
    """

    def __init__(
        self,
        *networks: Any,
        alpha: float = 1.0,
        learn_alpha: bool = True,
        target_entropy: float | None = None,
        target_entropy_ratio: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(*networks, **options)
        if alpha < 0 or (alpha == 0 and learn_alpha):
            raise ValueError(f"alpha is {alpha}, but must be positive, or 0 with learn_alpha=False.")
        if not 0 <= target_entropy_ratio <= 1:
            raise ValueError(f"target_entropy_ratio is {target_entropy_ratio}, but must be between 0 and 1.")
        self.learn_alpha = learn_alpha
        self.target_entropy, self.target_entropy_ratio = target_entropy, target_entropy_ratio
        log_alpha = torch.tensor(math.log(alpha) if alpha else -math.inf)
        self.log_alpha = nn.Parameter(log_alpha, requires_grad=learn_alpha)

    @property
    def alpha(self) -> Tensor:
        """The temperature, detached."""
        return self.log_alpha.detach().exp()

    def _entropy(self, steps: Steps, distribution: Any, action: Any) -> Tensor:
        """Exact for discrete heads, and else estimated from `action`, a differentiable draw."""
        terms = [
            (weight, head.entropy()) if isinstance(head, _DISCRETE) else (-weight, head.log_prob(part))
            for weight, head, part in weighted_parts(distribution, action)
        ]
        return per_step("The actor's log_prob", sum_heads(terms), steps.shape)

    def _entropy_goal(self, steps: Steps, distribution: Any, action: Any) -> Tensor | float:
        discrete: Tensor | float = 0.0
        dimensions = 0.0
        for weight, head, part in weighted_parts(distribution, action):
            if isinstance(head, _DISCRETE):
                discrete = discrete + weight * self.target_entropy_ratio * head.max_entropy()
            else:
                dimensions += weight * math.prod(part.shape[len(steps.shape) :])
        return discrete + (
            self.target_entropy if dimensions and self.target_entropy is not None else -dimensions
        )

    def _actor_output(
        self, steps: Steps, distribution: Any, action: Any, entropy: Tensor, value: Tensor
    ) -> LossOutput:
        alpha = self.alpha
        loss, entropy = -torch.addcmul(value, alpha, entropy), entropy.detach()
        if self.learn_alpha:
            surplus = entropy - self._entropy_goal(steps, distribution, action)
            loss = torch.addcmul(loss, self.log_alpha, surplus)
        return self._output(steps, "actor_loss", loss, entropy=entropy, alpha=alpha)


class SACLoss(MaxEntropyLoss, ActionCriticLoss):
    """Soft actor-critic (Haarnoja et al., 2018), for continuous, Gumbel-softmax and composite policies.

    `actor(observation)` returns a distribution with `rsample`. With `value`, this is SAC's first form:
    `value(observation)` learns the soft value as part of the critic's term, and its target network gives the
    critics' target.
    """

    def __init__(
        self, actor: nn.Module, critic: Critic, *, value: nn.Module | None = None, **options: Any
    ) -> None:
        if value is not None:
            if self._per_step or not self._has_target:
                raise ValueError(f"{type(self).__name__} takes no value network.")
            self._has_target = False
        super().__init__(actor, critic, **options)
        self.value = value
        if self.value is not None:
            self.target_value = Target(self.value)

    def _sample(self, steps: Steps, *, following: bool = False) -> tuple[Any, Any, Tensor]:
        """The policy, an action from it, and its entropy."""
        distribution = policy(self.actor, steps, following=following)
        action = distribution.rsample()
        return distribution, action, self._entropy(steps, distribution, action)

    def _target_estimate(self, values: Tensor) -> Tensor:
        """What the ensemble's values of the next action amount to."""
        return values.amin(0)

    def _actor_estimate(self, values: Tensor) -> Tensor:
        """What the actor maximises, beside its entropy."""
        return values.min(0).values

    def _critic_term(self, steps: Steps) -> LossOutput:
        output = super()._critic_term(steps)
        if self.value is None:
            return output
        with torch.no_grad():
            _, action, entropy = self._sample(steps)
            target = torch.addcmul(self._target_estimate(self._q_values(steps, action)), self.alpha, entropy)
        value = per_step("The value network's output", self.value(steps.critic_observation()), steps.shape)
        return output + self._output(steps, "value_loss", (value - target).square())

    def _next_value(self, steps: Steps) -> Tensor:
        if self.value is not None:
            output = self.target_value(steps.critic_observation(following=True))
            return per_step("The value network's output", output, steps.shape)
        _, action, entropy = self._sample(steps, following=True)
        value = self._target_estimate(self._target_values(steps, action))
        return torch.addcmul(value, self.alpha, align(entropy, value))

    def _actor_term(self, steps: Steps) -> LossOutput:
        distribution, action, entropy = self._sample(steps)
        value = self._actor_estimate(self._q_values(steps, action))
        return self._actor_output(steps, distribution, action, entropy, value)


class DiscreteSACLoss(SACLoss):
    """SAC with exact expectations over a categorical policy (Christodoulou, 2019).

    The critic maps an observation to `[ensemble, *batch, actions]`.
    """

    _per_step = "actions"

    def _expectation(
        self, steps: Steps, values: Tensor, *, following: bool = False
    ) -> tuple[Categorical, Tensor]:
        """The policy, and its expectation of the lowest of the critics' `values`."""
        distribution = Categorical(policy(self.actor, steps, following=following).logits)
        lowest = values.amin(0)
        probs = per_step("The actor's logits", distribution.probs, lowest.shape)
        return distribution, (probs * lowest).sum(-1)

    def _next_value(self, steps: Steps) -> Tensor:
        distribution, value = self._expectation(steps, self._target_values(steps), following=True)
        return torch.addcmul(value, self.alpha, distribution.entropy())

    def _actor_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            values = self._ensemble(self.critic(steps.critic_observation()), steps.shape)
        distribution, value = self._expectation(steps, values)
        return self._actor_output(steps, distribution, None, distribution.entropy(), value)


class REDQLoss(SACLoss):
    """REDQ (Chen et al., 2021): the target is the lowest of a random `subset` of a large ensemble."""

    def __init__(self, actor: nn.Module, critic: Critic, *, subset: int = 2, **options: Any) -> None:
        super().__init__(actor, critic, **options)
        self.subset = subset

    def _target_estimate(self, values: Tensor) -> Tensor:
        if not 1 <= self.subset <= len(values):
            raise ValueError(f"subset is {self.subset}, but the ensemble has {len(values)} critics.")
        return values[torch.randperm(len(values), device=values.device)[: self.subset]].amin(0)

    def _actor_estimate(self, values: Tensor) -> Tensor:
        return values.mean(0)


class TQCLoss(SACLoss):
    """Truncated quantile critics (Kuznetsov et al., 2020), giving `[ensemble, *batch, quantiles]`.

    The target pools all critics' quantiles, and leaves out the highest: `dropped` for each critic.
    """

    _per_step = "quantiles"

    def __init__(self, actor: nn.Module, critic: Critic, *, dropped: int = 2, **options: Any) -> None:
        super().__init__(actor, critic, **options)
        self.dropped = dropped

    def _target_estimate(self, values: Tensor) -> Tensor:
        if not 0 <= self.dropped < values.shape[-1]:
            raise ValueError(f"dropped is {self.dropped}, but each critic has {values.shape[-1]} quantiles.")
        pooled = values.movedim(0, -2).flatten(-2).sort(-1).values
        return pooled[..., : len(values) * (values.shape[-1] - self.dropped)]

    def _actor_estimate(self, values: Tensor) -> Tensor:
        return values.mean((0, -1))

    def _critic_output(self, steps: Steps, values: Tensor, target: Tensor) -> LossOutput:
        loss = quantile_loss(values, target.expand(len(values), *target.shape)).mean(0)
        return self._output(steps, "critic_loss", loss, loss, q=self._actor_estimate(values.detach()))
