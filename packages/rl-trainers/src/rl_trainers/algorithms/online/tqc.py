"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import TQCLoss

from ...config.base import Count, Width
from ...config.changes import Changeable
from .sac import SAC, SACConfig


@dataclass(frozen=True, kw_only=True)
class TQCConfig(SACConfig):
    quantiles: Width = 25
    """Quantiles of the return that each critic gives."""
    dropped: Changeable[Count] = 2
    """The highest quantiles that the target leaves out, for each critic."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped >= self.quantiles:
            raise ValueError(f"dropped ({self.dropped}) must be less than quantiles ({self.quantiles}).")


class TQC(SAC):
    Config = TQCConfig
    config: TQCConfig
    lists_actions = False

    def make_critic(self, outputs: int = 1) -> nn.Module:
        return super().make_critic(self.config.quantiles)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> TQCLoss:
        return TQCLoss(actor, critic, dropped=self.config.dropped, **self.entropy_options(), **options)
