"""Categorical Q-learning (Bellemare et al., 2017)."""

from functools import partial
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.functional import categorical_mean
from rl_objectives.losses import C51Loss

from ...config.base import Real, Width
from ...config.changes import Fixed
from .dqn import DQN, QLearningConfig


@dataclass(frozen=True, kw_only=True)
class C51Config(QLearningConfig):
    atoms: Annotated[Width, Field(ge=2)] = 51
    """Evenly spaced returns that the network gives probabilities for."""
    v_min: Fixed[Real] = -100.0
    """The lowest discounted return that can be represented."""
    v_max: Fixed[Real] = 100.0
    """The highest discounted return that can be represented."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min ({self.v_min}) must be below v_max ({self.v_max}).")


class C51(DQN):
    Config = C51Config
    config: C51Config

    def __init__(self, config: C51Config) -> None:
        super().__init__(config, atoms=config.atoms)

    def make_loss(self, network: nn.Module, **options: Any) -> C51Loss:
        return C51Loss(network, v_min=self.config.v_min, v_max=self.config.v_max, **options)

    def action_values(self) -> Any:
        return partial(categorical_mean, v_min=self.config.v_min, v_max=self.config.v_max)
