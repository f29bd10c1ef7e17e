"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import TD3Loss

from ...config.base import Fraction, NonNegative, Size, Width
from .ddpg import DDPG, DDPGConfig


@dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    critics: Width = 2
    policy_delay: Size = 2
    target_interval: Size = 2
    target_noise: NonNegative = 0.2
    """Deviation of the noise on the target's continuous actions, in half-ranges."""
    noise_clip: NonNegative = 0.5
    """That noise is clipped to plus or minus this."""


@dataclass(frozen=True, kw_only=True)
class TunedTD3Config(TD3Config):
    """The defaults of td3 itself. What builds on it keeps the paper's."""

    tau: Fraction = 0.02
    normalize_observations: bool = True


class TD3(DDPG):
    Config: ClassVar[Any] = TunedTD3Config
    config: TD3Config

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> TD3Loss:
        config = self.config
        return TD3Loss(
            actor, critic, target_noise=config.target_noise, noise_clip=config.noise_clip, **options
        )
