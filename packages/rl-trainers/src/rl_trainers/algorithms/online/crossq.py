"""CrossQ (Bhatt et al., 2024). Only the critics have batch renormalisation, and they are no wider."""

from typing import Any, Literal

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import CrossQLoss

from ...config.base import Positive, Size
from .sac import SAC, SACConfig


@dataclass(frozen=True, kw_only=True)
class CrossQConfig(SACConfig):
    lr: Positive = 1e-3
    critic_norm: Literal["layer", "batch"] | None = "batch"
    policy_delay: Size = 3


class CrossQ(SAC):
    Config = CrossQConfig
    lists_actions = False
    has_targets = False
    adam_betas = (0.5, 0.999)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> CrossQLoss:
        return CrossQLoss(actor, critic, **self.entropy_options(), **options)
