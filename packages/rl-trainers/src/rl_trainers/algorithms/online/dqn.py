"""Deep Q-learning (Mnih et al., 2015), double by default (van Hasselt et al., 2016)."""

from typing import Any, Literal

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import DQNLoss

from .q_learning import QLearning, QLearningConfig


@dataclass(frozen=True, kw_only=True)
class DQNConfig(QLearningConfig):
    error: Literal["huber", "squared"] = "squared"
    """The loss on the TD error: squared, or huber, which is robust but no longer learns the mean."""


class DQN(QLearning):
    Config = DQNConfig
    config: DQNConfig

    def make_loss(self, network: nn.Module, **options: Any) -> DQNLoss:
        return DQNLoss(network, error=self.config.error, **options)
