"""Policy-gradient losses. They share the entropy bonus and the value term, and differ in the surrogate."""

from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..functional import (
    clipped_surrogate,
    clipped_value_loss,
    gae,
    kl_surrogate,
    sampled_kl,
    standardize,
    vtrace,
)
from ..shapes import per_step
from .base import ActorCriticLoss, LossOutput, policy, require_gamma
from .keyed import plain
from .steps import Keys, Steps


def _state_value(critic: nn.Module, steps: Steps, *, following: bool = False) -> Tensor:
    return per_step("The critic's output", critic(steps.critic_observation(following=following)), steps.shape)


def _outcomes(
    steps: Steps, critic: nn.Module, value: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The first five arguments of `gae` and `vtrace`."""
    keys, next_value = steps.keys, _state_value(critic, steps, following=True)
    flags = steps.scalar(keys.terminated), steps.scalar(keys.truncated)
    return steps.scalar(keys.reward), value, next_value, *flags


def _for_metrics(steps: Steps, key: Any) -> Tensor | None:
    """An entry that the loss itself does not need, and so must not fail on."""
    with suppress(ValueError):
        return steps.optional_scalar(key)
    return None


@torch.no_grad()
def _effective_sample_size(steps: Steps, log_ratio: Tensor) -> Tensor:
    """Kish's, of the importance ratios, as a share of the valid steps. It is 1 while all ratios are equal."""
    ratio = log_ratio.clamp(-20, 20).exp()
    return steps.mean(ratio).square() / steps.mean(ratio.square()).clamp(min=1e-30)


@torch.no_grad()
def _explained_variance(steps: Steps, value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, and 0 for one that is no better than a constant, or if the targets are one."""
    left, whole = (steps.mean((each - steps.mean(each)).square()) for each in (target - value, target))
    return torch.where(whole > 1e-12, 1 - left / whole, 0.0)


@torch.no_grad()
def with_advantage(
    rollout: TensorDictBase,
    critic: nn.Module,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    keys: Keys | None = None,
) -> TensorDictBase:
    """A shallow copy of a `[..., time]` `rollout`, with the entries `advantage`, `value_target` and `value`.

    `critic(observation)` gives the values, without gradients. `gamma` and `lmbda` are those of `gae`, and
    `keys` should be the ones that the loss gets.
    """
    keys, critic = keys or Keys(), plain(critic)
    steps = Steps(rollout, keys)
    value = _state_value(critic, steps)
    advantage, target = gae(*_outcomes(steps, critic, value), require_gamma(gamma), lmbda, mask=steps.mask)
    return rollout.copy().set(keys.advantage, advantage).set(keys.value_target, target).set(keys.value, value)


class _PolicyGradientLoss(ActorCriticLoss):
    """`actor(observation)` returns a distribution, and `critic(observation)` one value for each step.

    The priority is the absolute value error, or without a critic the absolute advantage. The metric
    `explained_variance` judges the batch's `value`, or else the critic's present one. A batch with `log_prob`
    also gives `effective_sample_size`, as a share of its steps.

    Args:
        entropy_coef: The weight of a bonus for the policy's entropy.
        value_coef: The weight of the critic's squared error.
        normalize_advantage: Whether to standardise the advantages of each batch.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        *,
        entropy_coef: float = 0.0,
        value_coef: float = 0.5,
        normalize_advantage: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.actor, self.critic = actor, critic
        self.entropy_coef, self.value_coef = entropy_coef, value_coef
        self.normalize_advantage = normalize_advantage

    def forward(self, batch: TensorDictBase) -> LossOutput:
        return self.actor_loss(batch) if self.critic is None else super().forward(batch)

    def _require_critic(self) -> nn.Module:
        if self.critic is None:
            raise ValueError(f"This {type(self).__name__} was built without a critic.")
        return self.critic

    def _score(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The log-probability of the batch's actions, and the policy's entropy."""
        distribution = policy(self.actor, steps)
        log_prob = per_step("The actor's log_prob", distribution.log_prob(steps.action()), steps.shape)
        try:
            # Without a bonus the entropy is only a metric, and needs no graph.
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.entropy_coef != 0):
                return log_prob, per_step("The actor's entropy", distribution.entropy(), steps.shape)
        except NotImplementedError:  # torch's transformed distributions have no closed form.
            if self.entropy_coef == 0:
                return log_prob, -log_prob
            return log_prob, -distribution.log_prob(distribution.rsample())

    def _advantage(self, steps: Steps) -> Tensor:
        return steps.scalar(self.keys.advantage)

    def _surrogate(
        self, steps: Steps, log_prob: Tensor, advantage: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return log_prob * -advantage, {}

    def _value_error(self, steps: Steps, value: Tensor, target: Tensor) -> Tensor:
        return (value - target).square()

    def _actor_output(self, steps: Steps, log_prob: Tensor, entropy: Tensor, advantage: Tensor) -> LossOutput:
        if self.normalize_advantage:
            advantage = standardize(advantage, steps.mask)
        loss, metrics = self._surrogate(steps, log_prob, advantage)
        if self.entropy_coef:
            loss = loss.sub(entropy, alpha=self.entropy_coef)
        if (behaviour := _for_metrics(steps, self.keys.log_prob)) is not None:
            metrics["effective_sample_size"] = _effective_sample_size(steps, log_prob.detach() - behaviour)
        priority = advantage.abs() if self.critic is None else None
        return self._output(steps, "actor_loss", loss, priority, entropy=entropy, **metrics)

    def _critic_output(self, steps: Steps, value: Tensor, target: Tensor) -> LossOutput:
        loss = self.value_coef * self._value_error(steps, value, target)
        value, collected = value.detach(), _for_metrics(steps, self.keys.value)
        explained = _explained_variance(steps, value if collected is None else collected, target)
        return self._output(steps, "critic_loss", loss, (value - target).abs(), explained_variance=explained)

    def _actor_term(self, steps: Steps) -> LossOutput:
        return self._actor_output(steps, *self._score(steps), self._advantage(steps))

    def _critic_term(self, steps: Steps) -> LossOutput:
        value = _state_value(self._require_critic(), steps)
        return self._critic_output(steps, value, steps.scalar(self.keys.value_target))


class A2CLoss(_PolicyGradientLoss):
    """Advantage actor-critic (Mnih et al., 2016). Reads `advantage` and `value_target`."""


class ReinforceLoss(_PolicyGradientLoss):
    """REINFORCE (Williams, 1992). Reads the return from `value_target`; a critic serves as its baseline."""

    def _advantage(self, steps: Steps) -> Tensor:
        returns = steps.scalar(self.keys.value_target)
        if self.critic is None:
            return returns
        with torch.no_grad():
            return returns - _state_value(self.critic, steps)


class PPOLoss(_PolicyGradientLoss):
    """Proximal policy optimisation (Schulman et al., 2017). Reads `log_prob`, `advantage` and `value_target`.

    A probability ratio stops counting once it has moved `clip` from 1. With `kl_target`, a KL penalty takes
    the place of clipping. Its weight starts at `kl_coef`: call `adapt_kl` once for each rollout. `value_clip`
    limits in the same way how far a value may move from `value`, the critic's output at collection.
    """

    kl_coef: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        *,
        clip: float = 0.2,
        value_clip: float | None = None,
        kl_target: float | None = None,
        kl_coef: float = 1.0,
        normalize_advantage: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, normalize_advantage=normalize_advantage, **options)
        for name, limit in {"clip": clip, "value_clip": value_clip, "kl_target": kl_target}.items():
            if limit is not None and limit <= 0:
                raise ValueError(f"{name} is {limit}, but must be positive.")
        self.clip, self.value_clip, self.kl_target = clip, value_clip, kl_target
        self.register_buffer("kl_coef", torch.tensor(float(kl_coef)))

    def adapt_kl(self, kl: Tensor | float) -> None:
        """Doubles the penalty if the `kl` metric is over 1.5 times the target; halves it if as far under."""
        if self.kl_target is None:
            raise ValueError("This PPOLoss clips, and has no penalty to adapt. Build it with kl_target.")
        excess = torch.as_tensor(kl, device=self.kl_coef.device) / self.kl_target
        factor = torch.where(excess > 1.5, 2.0, torch.where(excess < 1 / 1.5, 0.5, 1.0))
        # Bounded, so that it can come back after a long stretch on one side of the target.
        self.kl_coef.mul_(factor).clamp_(1e-4, 1e4)

    def _surrogate(
        self, steps: Steps, log_prob: Tensor, advantage: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log_ratio = log_prob - steps.scalar(self.keys.log_prob)
        moved = log_ratio.detach()
        kl = sampled_kl(moved)
        if self.kl_target is not None:
            coef = self.kl_coef.clone()
            return kl_surrogate(log_ratio, advantage, coef=coef), {"kl": kl, "kl_coef": coef}
        clipped = moved.expm1().abs_().gt_(self.clip)
        return clipped_surrogate(log_ratio, advantage, clip=self.clip), {"kl": kl, "clip_fraction": clipped}

    def _value_error(self, steps: Steps, value: Tensor, target: Tensor) -> Tensor:
        if self.value_clip is None:
            return super()._value_error(steps, value, target)
        return clipped_value_loss(value, steps.scalar(self.keys.value), target, clip=self.value_clip)


class ImpalaLoss(_PolicyGradientLoss):
    """Actor-critic with V-trace (Espeholt et al., 2018) on `[..., time]` rollouts of an older policy.

    It reads `log_prob` and the entries under `next`. `gamma`, `lmbda`, `max_rho` and `max_c` are those of
    `vtrace`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 1.0,
        max_rho: float = 1.0,
        max_c: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, **options)
        self.gamma, self.lmbda, self.max_rho, self.max_c = require_gamma(gamma), lmbda, max_rho, max_c

    def _terms(self, steps: Steps) -> tuple[LossOutput, LossOutput]:
        """Both terms at once, since V-trace needs both networks for either."""
        critic = self._require_critic()
        (log_prob, entropy), value = self._score(steps), _state_value(critic, steps)
        with torch.no_grad():
            reward, _, next_value, terminated, truncated = _outcomes(steps, critic, value)
            log_ratio = log_prob - steps.scalar(self.keys.log_prob)
            advantage, target = vtrace(
                reward, value, next_value, terminated, truncated, log_ratio, self.gamma, self.lmbda,
                max_rho=self.max_rho, max_c=self.max_c, mask=steps.mask,
            )  # fmt: skip
        return self._actor_output(steps, log_prob, entropy, advantage), self._critic_output(
            steps, value, target
        )

    def forward(self, batch: TensorDictBase) -> LossOutput:
        # Overridden terms are asked for one by one, which runs both networks twice.
        for name in ("actor_loss", "critic_loss"):
            if getattr(getattr(self, name), "__func__", None) is not getattr(ActorCriticLoss, name):
                return super().forward(batch)
        actor_term, critic_term = self._terms(Steps(batch, self.keys))
        return critic_term + actor_term

    def _actor_term(self, steps: Steps) -> LossOutput:
        return self._terms(steps)[0]

    def _critic_term(self, steps: Steps) -> LossOutput:
        return self._terms(steps)[1]
