"""Soft actor-critic (Haarnoja et al., 2018), with exact expectations where actions can be listed."""

from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_objectives.losses import DiscreteSACLoss, LossOutput, SACLoss

from ...config.base import Fraction, Positive, Real
from ...config.changes import Fixed
from ...core.algorithm import Metrics
from ...networks.actions import JointActions
from ...networks.policy import Policy
from ..constraint import ConstraintSettings
from .actor_critic import ActorCriticConfig, make_actor, make_optimizers
from .off_policy import KEYS, OffPolicy
from .sde import SDE, SDESettings


@dataclass(frozen=True, kw_only=True)
class SACConfig(ConstraintSettings, SDESettings, ActorCriticConfig):
    sde_log_std: Real = -3.0
    alpha: Fixed[Positive] = 0.2
    """The weight of the entropy at the start."""
    learn_alpha: bool = True
    """Adjust that weight to hold the entropy at its target."""
    min_alpha: Positive | None = None
    """The lowest value that the adjusted weight may take."""
    max_alpha: Positive | None = None
    """The highest value that it may take."""
    target_entropy: Real | None = None
    """The target for continuous actions; by default -1 for each dimension."""
    target_entropy_ratio: Fraction = 0.3
    """The target for discrete actions, as a share of the entropy of a uniform legal choice."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_alpha or self.max_alpha) and not self.learn_alpha:
            raise ValueError("min_alpha and max_alpha bound a learned alpha, but learn_alpha is false.")
        if self.min_alpha and self.max_alpha and self.min_alpha > self.max_alpha:
            raise ValueError(f"min_alpha ({self.min_alpha}) cannot exceed max_alpha ({self.max_alpha}).")


@dataclass(frozen=True, kw_only=True)
class TunedSACConfig(SACConfig):
    """The defaults of sac itself. What builds on it keeps the paper's."""

    lr: Positive = 1e-3
    tau: Fraction = 0.01
    normalize_observations: bool = True


class SAC(OffPolicy):
    Config: ClassVar[Any] = TunedSACConfig
    config: SACConfig
    lists_actions = True

    def __init__(self, config: SACConfig) -> None:
        super().__init__(config)
        self.actions = self.make_actions()
        actor = make_actor(self, "squashed")
        self.loss = self.make_loss(actor, self.make_critic(), gamma=config.gamma, keys=KEYS)
        self.actor_policy = Policy(self.trunk, actor, self.actions, "sample")
        self.behaviour = self.explore(self.actor_policy)
        self.to(config.device)
        self.critic_optimizer, self.actor_optimizer = make_optimizers(self, actor)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> SACLoss:
        loss = DiscreteSACLoss if isinstance(self.actions, JointActions) else SACLoss
        return loss(actor, critic, **self.entropy_options(), **options)

    def explore(self, policy: Policy) -> nn.Module:
        return SDE(policy, self.config.sde_every) if self.config.sde else policy

    def entropy_options(self) -> dict[str, Any]:
        names = ("alpha", "learn_alpha", "target_entropy", "target_entropy_ratio")
        return {name: getattr(self.config, name) for name in names}

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        self._bound_alpha()  # It may have begun outside the bounds, or they may have moved.
        critic = self.loss.critic_loss(inputs)
        metrics = critic.metrics | {"grad_norm": self.critic_optimizer.step(critic.loss)}
        if self.updates % self.config.policy_delay == 0:
            actor = self.loss.actor_loss(inputs)
            metrics |= actor.metrics | {"actor_grad_norm": self.actor_optimizer.step(actor.loss)}
            self._bound_alpha()
        return critic, metrics

    @torch.no_grad()
    def _bound_alpha(self) -> None:
        for bound, held in ((self.config.min_alpha, torch.maximum), (self.config.max_alpha, torch.minimum)):
            if bound is not None:
                log_alpha = self.loss.log_alpha
                log_alpha.copy_(held(log_alpha, (torch.ones_like(log_alpha) * bound).log()))
