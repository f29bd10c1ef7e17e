"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

from typing import Any

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import REDQLoss

from ...config.base import Positive, Size, Width
from ...config.changes import Changeable
from .sac import SAC, SACConfig


@dataclass(frozen=True, kw_only=True)
class REDQConfig(SACConfig):
    critics: Width = 10
    updates_per_step: Positive = 20.0
    policy_delay: Size = 20
    subset: Changeable[Width] = 2
    """The target is the lowest value among this many critics, drawn anew for each batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.subset > self.critics:
            raise ValueError(f"subset ({self.subset}) cannot exceed critics ({self.critics}).")


class REDQ(SAC):
    Config = REDQConfig
    config: REDQConfig
    lists_actions = False

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> REDQLoss:
        return REDQLoss(actor, critic, subset=self.config.subset, **self.entropy_options(), **options)
