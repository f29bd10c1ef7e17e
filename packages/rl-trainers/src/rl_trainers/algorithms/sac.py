"""Soft actor-critic (Haarnoja et al., 2018), with exact expectations where actions can be listed."""

from typing import Any

from torch import nn

from rl_objectives.losses import DiscreteSACLoss, SACLoss

from ..networks.actions import Actions, JointActions
from .soft import SoftActorCritic, SoftConfig


class SAC(SoftActorCritic):
    Config = SoftConfig

    def make_actions(self) -> Actions:
        spec = self.task.action_spec
        return super().make_actions() if JointActions.obstacle(spec) else JointActions(spec)

    def make_critic(self, outputs: int = 1) -> nn.Module:
        if isinstance(self.actions, JointActions):
            return self.make_ensemble(self.trunk.out_features, self.actions.logits)
        return super().make_critic(outputs)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> SACLoss:
        loss = DiscreteSACLoss if isinstance(self.actions, JointActions) else SACLoss
        return loss(actor, critic, **self.entropy_options(), **options)
