"""REINFORCE (Williams, 1992) on whole episodes. The baseline also values what a time limit cut off."""

from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import ReinforceLoss

from ...config.base import Fraction, Positive, Ranges, Size
from .on_policy import OnPolicy, OnPolicyConfig


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(OnPolicyConfig):
    tunable: ClassVar[Ranges] = {"gae_lambda": None}

    rollout_steps: Size = 64
    """Learning waits for finished episodes of this many steps for each env."""
    lr: Positive = 3e-3
    gae_lambda: Fraction = 1.0


class Reinforce(OnPolicy):
    Config = ReinforceConfig
    whole_episodes = True
    capturable = False

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> ReinforceLoss:
        return ReinforceLoss(actor, critic, normalize_advantage=True, **options)
