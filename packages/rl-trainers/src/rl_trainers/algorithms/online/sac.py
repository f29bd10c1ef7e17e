"""Soft actor-critic (Haarnoja et al., 2018), with exact expectations where actions can be listed."""

from typing import Any

from torch import nn

from rl_objectives.losses import DiscreteSACLoss, SACLoss

from ...networks.actions import JointActions
from .soft import SoftActorCritic, SoftConfig


class SAC(SoftActorCritic):
    Config = SoftConfig
    lists_actions = True

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> SACLoss:
        loss = DiscreteSACLoss if isinstance(self.actions, JointActions) else SACLoss
        return loss(actor, critic, **self.entropy_options(), **options)
