"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any, ClassVar, Literal

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_collectors import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeck
from rl_objectives.losses import DDPGLoss, LossOutput

from ...config.base import Fraction, NonNegative, Positive, Ranges, Width
from ...core.algorithm import Metrics
from ...networks.policy import Policy
from .actor_critic import ActorCriticConfig, make_actor, make_optimizers
from .off_policy import KEYS, OffPolicy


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


class DDPG(OffPolicy):
    Config: ClassVar[Any] = DDPGConfig
    config: DDPGConfig

    def __init__(self, config: DDPGConfig) -> None:
        super().__init__(config)
        self.actions = self.make_actions()
        actor = make_actor(self, "exact")
        self.loss = self.make_loss(actor, self.make_critic(), gamma=config.gamma, keys=KEYS)
        self.actor_policy = Policy(self.trunk, actor, self.actions, "sample")
        self.behaviour = self.explore(self.actor_policy)
        self.to(config.device)
        self.critic_optimizer, self.actor_optimizer = make_optimizers(self, actor)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> DDPGLoss:
        return DDPGLoss(actor, critic, **options)

    def explore(self, policy: Policy) -> nn.Module:
        config, spec = self.config, self.task.action_spec
        explorer: nn.Module = policy
        if self.actions.floats:
            noise = GaussianNoise if config.noise == "gaussian" else OrnsteinUhlenbeck
            explorer = noise(explorer, spec, config.noise_scale)
        whole = self.actions.counts or self.actions.reals > self.actions.floats
        return EpsilonGreedy(explorer, spec, config.epsilon) if whole else explorer

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        critic = self.loss.critic_loss(inputs)
        metrics = critic.metrics | {"grad_norm": self.critic_optimizer.step(critic.loss)}
        if self.updates % self.config.policy_delay == 0:
            actor = self.loss.actor_loss(inputs)
            metrics |= actor.metrics | {"actor_grad_norm": self.actor_optimizer.step(actor.loss)}
        return critic, metrics
