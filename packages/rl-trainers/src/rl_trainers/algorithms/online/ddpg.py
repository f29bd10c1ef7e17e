"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any, ClassVar, Literal

from pydantic.dataclasses import dataclass
from torch import nn

from rl_collectors import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeck
from rl_objectives.losses import DDPGLoss

from ...config.base import Fraction, NonNegative, Positive, Ranges, Width
from ...networks.policy import Policy
from .actor_critic import ActorCritic, ActorCriticConfig


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(ActorCriticConfig):
    tunable: ClassVar[Ranges] = {"noise_scale": (0.02, 0.5)}

    lr: Positive = 1e-3
    critics: Width = 1
    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    """Exploration of continuous actions: gaussian or ornstein-uhlenbeck."""
    noise_scale: NonNegative = 0.1
    """Its deviation, in half-ranges."""
    epsilon: Fraction = 0.1
    """Chance of a random action, if actions have a discrete part."""


class DDPG(ActorCritic):
    Config = DDPGConfig
    config: DDPGConfig
    real = "exact"

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> DDPGLoss:
        return DDPGLoss(actor, critic, **options)

    def explore(self, policy: Policy) -> nn.Module:
        config, spec = self.config, self.task.action_spec
        explorer: nn.Module = policy
        if self.actions.reals:
            noise = GaussianNoise if config.noise == "gaussian" else OrnsteinUhlenbeck
            explorer = noise(explorer, spec, config.noise_scale)
        return EpsilonGreedy(explorer, spec, config.epsilon) if self.actions.counts else explorer
