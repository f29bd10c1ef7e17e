"""Losses that learn from someone else's actions, without rewards."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..nn import Categorical, Composite, Delta
from ..nn.composite import sum_heads, weighted_parts
from ..shapes import align, per_step, require_same_shape
from .base import Loss, LossOutput, policy
from .deterministic import act
from .soft import MaxEntropyLoss
from .steps import Steps, constant


def squared_error(steps: Steps, action: Tensor, target: Tensor) -> Tensor:
    """The mean over each step's action dimensions."""
    require_same_shape(actor_output=action, action=target)
    dimensions = math.prod(action.shape[len(steps.shape) :])
    return (action - target).square().reshape(*steps.shape, dimensions).mean(-1)


def negative_log_likelihood(steps: Steps, distribution: Any) -> Tensor:
    """Minus the log-probability of the batch's action. A head without one counts its squared error."""
    terms = [
        (1.0, _head_nll(steps, head, part)) for _, head, part in weighted_parts(distribution, steps.action())
    ]
    return per_step("The actor's log_prob", sum_heads(terms), steps.shape)


def _head_nll(steps: Steps, head: Any, action: Tensor) -> Tensor:
    if isinstance(head, Delta):
        return squared_error(steps, head.mode, action)
    if type(head) is Categorical and action.shape == head.logits.shape:  # One-hot, as TorchRL's often are.
        action = action.max(-1).indices
    return -head.log_prob(action)


class BCLoss(Loss):
    """Behaviour cloning, and the loss of a Decision Transformer (Chen et al., 2021).

    It is the negative log-likelihood if the actor returns a distribution, and else the squared error.
    """

    def __init__(self, actor: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.actor = actor

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        return self._output(steps, "actor_loss", negative_log_likelihood(steps, act(self.actor, steps)))


class OnlineDTLoss(MaxEntropyLoss):
    """Online Decision Transformer (Zheng et al., 2022): likelihood, with the entropy held at a target.

    `actor(observation)` returns the distribution under which the batch's actions should be likely.
    """

    def __init__(self, actor: nn.Module, *, alpha: float = 0.1, **options: Any) -> None:
        super().__init__(alpha=alpha, **options)
        self.actor = actor

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        distribution = policy(self.actor, steps)
        entropy = self._entropy(steps, distribution, _sample(distribution))
        return self._actor_output(
            steps, distribution, steps.action(), entropy, -negative_log_likelihood(steps, distribution)
        )


def _sample(distribution: Any) -> Any:
    """A differentiable draw of each head whose entropy needs one."""
    if isinstance(distribution, Composite):
        return {name: _sample(part) for name, part in distribution.parts.items()}
    return None if hasattr(distribution, "max_entropy") else distribution.rsample()


class GAILLoss(Loss):
    """GAIL (Ho and Ermon, 2016): `discriminator(observation, action)` gives an expert's steps a high logit.

    The batch holds one expert's `observation` and `action` under `expert` beside each of the policy's steps.
    `gradient_penalty` pulls the norm of the logit's gradient towards 1 between the two.
    It needs floating-point tensors.
    """

    def __init__(self, discriminator: nn.Module, *, gradient_penalty: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.discriminator, self.gradient_penalty = discriminator, gradient_penalty
        under = (self.keys.expert,) if isinstance(self.keys.expert, str) else self.keys.expert
        self._expert_keys = replace(self.keys, observation=(*under, "observation"), action=(*under, "action"))

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps, shown = Steps(batch, self.keys), Steps(batch, self._expert_keys)
        own, expert = ((each.observation(), each.action()) for each in (steps, shown))
        own_logit, expert_logit = (
            per_step("The discriminator's output", self.discriminator(*inputs), steps.shape)
            for inputs in (own, expert)
        )
        loss = F.softplus(own_logit) + F.softplus(-expert_logit)
        if self.gradient_penalty:
            loss = (
                loss
                + self.gradient_penalty * (self._gradient_norm(steps, own, expert, own_logit) - 1).square()
            )
        accuracy = ((own_logit < 0).to(loss.dtype) + (expert_logit > 0)) / 2
        return self._output(steps, "discriminator_loss", loss, accuracy=accuracy)

    def _gradient_norm(self, steps: Steps, own: Any, expert: Any, like: Tensor) -> Tensor:
        share = torch.rand_like(like)
        between = [constant(a).lerp(constant(b), align(share, a)) for a, b in zip(own, expert, strict=True)]
        gradients = torch.func.grad(lambda inputs: self.discriminator(*inputs).sum())(between)
        return torch.cat([gradient.reshape(*steps.shape, -1) for gradient in gradients], -1).norm(dim=-1)
