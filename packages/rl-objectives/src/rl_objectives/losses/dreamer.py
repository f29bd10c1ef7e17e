"""DreamerV3 (Hafner et al., 2023): a world model from replay, and an actor and a critic from its dreams."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..functional import balanced_kl, td_lambda
from ..nn import Target, WorldModel
from ..shapes import per_step
from .base import Loss, LossOutput, policy, require_gamma
from .steps import Steps


@dataclass(frozen=True)
class WorldModelOutput(LossOutput):
    latent: Tensor = field(kw_only=True)
    """The detached latent at which each step's action was taken: a start for imagination."""


class WorldModelLoss(Loss):
    """Fits `model` to `[batch, time]` slices that start at their first column.

    A row counts up to the end of its first episode. A step's loss, which is also its priority, is that of
    predicting its outcome. The first step's also has the terms of the row's first observation.

    Beside the usual fields, the output has `latent`, from which imagination can start.

    Args:
        reconstruction_coef: The weight of the decoder's error.
        dynamics_coef: The weight of the KL divergence that trains the prior.
        representation_coef: The weight of the KL divergence that trains the posterior.
        free_nats: Below this, neither divergence has a gradient.
    """

    def __init__(
        self,
        model: WorldModel,
        *,
        reconstruction_coef: float = 1.0,
        dynamics_coef: float = 1.0,
        representation_coef: float = 0.1,
        free_nats: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.model, self.reconstruction_coef, self.free_nats = model, reconstruction_coef, free_nats
        self.dynamics_coef, self.representation_coef = dynamics_coef, representation_coef

    def forward(self, batch: TensorDictBase) -> WorldModelOutput:
        model, steps = self.model, self._first_episodes(batch)
        seen = torch.cat((steps.observation()[:, :1], steps.observation(following=True)), 1)
        latent, posterior, prior = model.rssm(model.encoder(seen), steps.action())
        dynamics, representation = balanced_kl(posterior, prior, free_nats=self.free_nats)
        error = per_step("The decoder's error", model.decoder(latent, seen), dynamics.shape)
        of_latent = self.reconstruction_coef * error + self.dynamics_coef * dynamics
        of_latent = of_latent + self.representation_coef * representation

        after = latent[:, 1:]
        reward = -model.reward(after).log_prob(steps.scalar(self.keys.reward))
        logit = per_step("The termination logit", model.termination(after), steps.shape)
        ended = steps.scalar(self.keys.terminated).to(logit.dtype)
        termination = F.binary_cross_entropy_with_logits(logit, ended, reduction="none")
        first = F.pad(of_latent[:, :1], (0, steps.shape[1] - 1))
        loss = first + of_latent[:, 1:] + reward + termination

        parts = {"reconstruction_loss": error[:, 1:], "kl": dynamics[:, 1:], "reward_loss": reward}
        output = self._output(steps, "model_loss", loss, loss, **parts, termination_loss=termination)
        return WorldModelOutput(output.loss, output.metrics, output.priority, latent=latent[:, :-1].detach())

    def _first_episodes(self, batch: TensorDictBase) -> Steps:
        given, keys = Steps(batch, self.keys), self.keys
        _require_sequences(given)
        done = given.scalar(keys.terminated).logical_or(given.scalar(keys.truncated)).long()
        valid = given.valid(done.cumsum(1) == done)
        return Steps(batch.copy().set("_valid", valid), replace(keys, mask="_valid"))


class DreamerLoss(Loss):
    """Trains an actor by REINFORCE and a critic on lambda-returns, over `WorldModel.imagine`'s trajectories.

    `critic(latent)` is a distribution with `mean` and `log_prob`, such as a `TwoHot`. It is also drawn to the
    mean of its lagging copy, with weight `slow_coef`. `terminated` may be a probability, and a step counts as
    much as the discount and the chance of reaching it leave. Advantages are divided by the running distance
    between the 5th and 95th percentile of the returns, if that exceeds 1. Each call in training mode moves
    those percentiles by `scale_rate`.

    `actor(latent)` returns a distribution, whose entropy is rewarded with the weight `entropy_coef`. `gamma`
    and `lmbda` are those of the lambda-return. Call `update_targets` after each gradient step.
    """

    percentiles: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        gamma: float = 0.997,
        lmbda: float = 0.95,
        entropy_coef: float = 3e-4,
        slow_coef: float = 1.0,
        scale_rate: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.actor, self.critic, self.target_critic = actor, critic, Target(critic)
        self.gamma, self.lmbda, self.scale_rate = require_gamma(gamma), lmbda, scale_rate
        self.entropy_coef, self.slow_coef = entropy_coef, slow_coef
        self.register_buffer("percentiles", torch.zeros(2))

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        _require_sequences(steps)
        latent = steps.critic_observation()
        prediction = self.critic(latent)
        with torch.no_grad():
            value, slow_value = prediction.mean, self.target_critic(latent).mean
            next_value = self.critic(steps.critic_observation(following=True)).mean
            discount = self.gamma * (1 - steps.scalar(self.keys.terminated).to(value.dtype))
            reward, never = steps.scalar(self.keys.reward), torch.zeros_like(value, dtype=torch.bool)
            returns = td_lambda(
                reward, next_value, discount == 0, never, discount, self.lmbda, mask=steps.mask
            )
            reached = F.pad(discount[:, :-1], (1, 0), value=1.0).cumprod(1)
            scale = self._scale(returns, steps.mask)
            advantage = (returns - value) / scale

        distribution = policy(self.actor, steps)
        log_prob = per_step("The action's log_prob", distribution.log_prob(steps.action()), steps.shape)
        entropy = per_step("The entropy", distribution.entropy(), steps.shape)
        actor_loss = -reached * (log_prob * advantage + self.entropy_coef * entropy)
        critic_loss = -reached * (
            prediction.log_prob(returns) + self.slow_coef * prediction.log_prob(slow_value)
        )
        critic = self._output(steps, "critic_loss", critic_loss, (returns - value).abs(), value=value)
        return critic + self._output(steps, "actor_loss", actor_loss, entropy=entropy, return_scale=scale)

    def _scale(self, returns: Tensor, mask: Tensor | None) -> Tensor:
        if self.training:
            valid = returns if mask is None else torch.where(mask, returns, torch.nan)
            now = valid.nanquantile(returns.new_tensor([0.05, 0.95])).to(self.percentiles.dtype)
            self.percentiles.lerp_(torch.where(now.isnan(), self.percentiles, now), self.scale_rate)
        return (self.percentiles[1] - self.percentiles[0]).clamp(min=1.0).to(returns.dtype)


def _require_sequences(steps: Steps) -> None:
    if len(steps.shape) != 2:
        raise ValueError(f"Found a batch of shape {list(steps.shape)}, but this loss needs [batch, time].")
