"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Annotated, Any, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.losses import DiscreteIQLLoss, IQLLoss, LossOutput

from ...config.base import NonNegative, Ranges, Real
from ...core.algorithm import Metrics, Source
from ...networks.actions import JointActions
from ...networks.policy import Policy
from ..online.actor_critic import ActorCriticConfig, make_actor, make_optimizers
from ..online.off_policy import KEYS, OffPolicy
from .replay import OfflineSettings, dataset_source, rescaled


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineSettings, ActorCriticConfig):
    tunable: ClassVar[Ranges] = {"expectile": (0.5, 0.95), "beta": (0.5, 10.0)}

    expectile: Annotated[Real, Field(gt=0, lt=1)] = 0.7
    """From the value of the data's own policy (0.5) towards that of its best actions (1)."""
    beta: NonNegative = 3.0
    """How sharply the actor prefers actions with an advantage; 0 is behaviour cloning."""


class IQL(OffPolicy):
    Config = IQLConfig
    config: IQLConfig
    lists_actions = True

    def __init__(self, config: IQLConfig) -> None:
        super().__init__(config)
        self.actions = self.make_actions()
        actor = make_actor(self, "normal")
        self.loss = self.make_loss(actor, self.make_critic(), gamma=config.gamma, keys=KEYS)
        self.actor_policy = Policy(self.trunk, actor, self.actions, "sample")
        self.behaviour = self.explore(self.actor_policy)
        self.to(config.device)
        self.critic_optimizer, self.actor_optimizer = make_optimizers(self, actor)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> IQLLoss:
        loss = DiscreteIQLLoss if isinstance(self.actions, JointActions) else IQLLoss
        value = self.make_mlp(self.trunk.critic_features, 1)
        return loss(actor, critic, value, expectile=self.config.expectile, beta=self.config.beta, **options)

    def source(self) -> Source:
        return dataset_source(self)

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        return rescaled(self.config, *super().reward(batch))

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        critic = self.loss.critic_loss(inputs)
        metrics = critic.metrics | {"grad_norm": self.critic_optimizer.step(critic.loss)}
        if self.updates % self.config.policy_delay == 0:
            actor = self.loss.actor_loss(inputs)
            metrics |= actor.metrics | {"actor_grad_norm": self.actor_optimizer.step(actor.loss)}
        return critic, metrics
