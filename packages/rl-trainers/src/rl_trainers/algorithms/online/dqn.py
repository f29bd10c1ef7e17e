"""Deep Q-learning (Mnih et al., 2015), double by default (van Hasselt et al., 2016)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_collectors import EpsilonGreedy, Linear
from rl_objectives.losses import DQNLoss, LossOutput
from rl_objectives.nn import NoisyLinear, QHead, resample_noise

from ...config.base import Count, Fraction, Positive, Ranges, Size, Width
from ...config.changes import Changeable
from ...core.algorithm import Metrics
from ...errors import RunError
from ...networks.actions import JointActions
from ...networks.heads import Greedy
from ...networks.policy import Policy
from .off_policy import KEYS, OffPolicy, OffPolicyConfig


@dataclass(frozen=True, kw_only=True)
class QLearningConfig(OffPolicyConfig):
    tunable: ClassVar[Ranges] = {"n_step": (1, 5), "epsilon_end": (0.005, 0.2)}

    num_envs: Size = 4
    hidden: tuple[Width, ...] = (128, 128)
    lr: Positive = 1e-3
    max_grad_norm: Positive | None = 10.0
    buffer_size: Count = 200_000
    batch_size: Size = 128
    updates_per_step: Positive = 0.25
    tau: Fraction = 0.02
    double: Changeable[bool] = True
    """The online network picks the next action, and the target network values it."""
    dueling: bool = False
    """Learn a state value and each action's advantage apart."""
    noisy: bool = False
    """Explore through learned noise on the weights."""
    epsilon_start: Fraction = 1.0
    """Chance of a random action after the warm-up."""
    epsilon_end: Fraction = 0.05
    """Chance of a random action once it has fallen."""
    epsilon_steps: Changeable[Count] = 10_000
    """Steps over which that chance falls."""


@dataclass(frozen=True, kw_only=True)
class DQNConfig(QLearningConfig):
    error: Changeable[Literal["huber", "squared"]] = "squared"
    """The loss on the TD error: squared, or huber, which is robust but no longer learns the mean."""


@dataclass(frozen=True, kw_only=True)
class TunedDQNConfig(DQNConfig):
    """The defaults of dqn itself. What builds on it keeps the plain ones."""

    n_step: Size = 3
    dueling: bool = True
    normalize_observations: bool = True
    lr_decay_steps: Changeable[Count] = 100_000
    """Steps over which lr falls to lr_floor of itself. The default is 0, for no fall, if lr is set."""
    lr_floor: Fraction = 0.1

    @staticmethod
    def _with_defaults(chosen: dict[str, Any]) -> dict[str, Any]:
        """The default decay suits the default learning rate, and would shrink a chosen one unasked."""
        schedules = chosen.get("schedules")
        has_lr = "lr" in chosen or (isinstance(schedules, Mapping) and "lr" in schedules)
        return {"lr_decay_steps": 0} | chosen if has_lr else chosen


class DQN(OffPolicy):
    Config: ClassVar[Any] = TunedDQNConfig

    def __init__(self, config: QLearningConfig, *, atoms: int | None = None) -> None:
        super().__init__(config)
        spec = self.task.action_spec
        if obstacle := JointActions.obstacle(spec):
            raise self._refuse_actions("discrete actions", obstacle, "sac or ppo")
        if self.trunk.privileged:
            raise RunError(
                "With discrete actions the Q network itself acts, so it has no critic_only. Try iql."
            )
        self.actions = JointActions(spec)
        network = QHead(
            self.trunk.out_features,
            self.actions.logits,
            config.hidden,
            atoms=atoms,
            dueling=config.dueling,
            activation=config.activation,
            linear=NoisyLinear if config.noisy else None,
        )
        keys = dataclasses.replace(KEYS, observation="critic_features")
        self.loss = self.make_loss(network, gamma=config.gamma, double=config.double, keys=keys)
        self.actor_policy = Policy(self.trunk, Greedy(network, self.action_values()), self.actions, "mode")
        self.behaviour = self.explore(self.actor_policy)
        self.to(config.device)
        self.optimizer = self.make_optimizer([*self.actor_policy.parameters(), *self.loss.parameters()])

    @property
    def _has_critic_apart(self) -> bool:
        return bool(getattr(self.config, "critic_only", ()))  # which is refused above

    def make_loss(self, network: nn.Module, **options: Any) -> Any:
        return DQNLoss(network, error=self.config.error, **options)

    def action_values(self) -> Any:
        """Turns the network's output into expected returns. It travels to workers; the loss does not."""
        return nn.Identity()

    def explore(self, policy: Policy) -> nn.Module:
        config = self.config
        epsilon = Linear(config.epsilon_start, config.epsilon_end, config.epsilon_steps, config.warmup_steps)
        return EpsilonGreedy(policy, self.task.action_spec, epsilon)

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        output = self.loss(inputs)
        metrics = output.metrics | {"grad_norm": self.optimizer.step(output.loss)}
        if self.config.noisy:
            resample_noise(self.loss.network)
        return output, metrics
