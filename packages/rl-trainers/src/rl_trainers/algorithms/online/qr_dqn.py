"""Quantile regression Q-learning (Dabney et al., 2018)."""

from functools import partial
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import QRDQNLoss

from ...config.base import Width
from .dqn import DQN, QLearningConfig


@dataclass(frozen=True, kw_only=True)
class QRDQNConfig(QLearningConfig):
    quantiles: Width = 32
    """Quantiles of the return that the network gives for each action."""


class QRDQN(DQN):
    Config = QRDQNConfig

    def __init__(self, config: QRDQNConfig) -> None:
        super().__init__(config, atoms=config.quantiles)

    def make_loss(self, network: nn.Module, **options: Any) -> QRDQNLoss:
        return QRDQNLoss(network, **options)

    def action_values(self) -> Any:
        return partial(torch.mean, dim=-1)
