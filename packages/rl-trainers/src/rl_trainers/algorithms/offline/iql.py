"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Annotated, Any, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import DiscreteIQLLoss, IQLLoss

from ...config.base import NonNegative, Ranges, Real
from ...networks.actions import JointActions
from ..online.actor_critic import ActorCritic, ActorCriticConfig
from .family import Offline, OfflineSettings


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineSettings, ActorCriticConfig):
    tunable: ClassVar[Ranges] = {"expectile": (0.5, 0.95), "beta": (0.5, 10.0)}

    expectile: Annotated[Real, Field(gt=0, lt=1)] = 0.7
    """From the value of the data's own policy (0.5) towards that of its best actions (1)."""
    beta: NonNegative = 3.0
    """How sharply the actor prefers actions with an advantage; 0 is behaviour cloning."""


class IQL(Offline, ActorCritic):
    Config = IQLConfig
    config: IQLConfig
    real = "normal"
    lists_actions = True

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> IQLLoss:
        loss = DiscreteIQLLoss if isinstance(self.actions, JointActions) else IQLLoss
        value = self.make_mlp(self.trunk.out_features, 1)
        return loss(actor, critic, value, expectile=self.config.expectile, beta=self.config.beta, **options)
