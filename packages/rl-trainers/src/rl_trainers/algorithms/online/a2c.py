"""Synchronous advantage actor-critic (Mnih et al., 2016)."""

from typing import Any

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import A2CLoss

from ...config.base import Positive, Size
from .on_policy import OnPolicy, OnPolicyConfig


@dataclass(frozen=True, kw_only=True)
class A2CConfig(OnPolicyConfig):
    rollout_steps: Size = 16
    lr: Positive = 1e-3


class A2C(OnPolicy):
    Config = A2CConfig

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> A2CLoss:
        return A2CLoss(actor, critic, **options)
