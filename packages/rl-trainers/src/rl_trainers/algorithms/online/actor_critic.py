"""The family that trains an actor through an ensemble of action critics.

Discrete and hybrid actions reach the critics as straight-through Gumbel-softmax samples.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_objectives.losses import LossOutput

from ...config.base import Size, Width
from ...core.algorithm import Metrics
from ...networks.actions import Actions, JointActions, RelaxedActions
from ...networks.heads import ActionCritic, Actor
from ...networks.policy import Policy
from .off_policy import KEYS, OffPolicy, OffPolicyConfig


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OffPolicyConfig):
    critics: Width = 2
    """Members of the critic ensemble."""
    critic_norm: Literal["layer", "batch"] | None = None
    """Normalisation inside the critics: null, layer or batch."""
    policy_delay: Size = 1
    """Gradient steps of the critics for each one of the actor."""


class ActorCritic(OffPolicy):
    config: ActorCriticConfig
    real: ClassVar[Literal["normal", "squashed", "exact"]]
    lists_actions: ClassVar[bool] = False
    """Whether actions that can be listed get one output of the critic each, instead of being its input."""
    has_targets: ClassVar[bool] = True
    adam_betas: ClassVar[tuple[float, float]] = (0.9, 0.999)

    def __init__(self, config: ActorCriticConfig) -> None:
        super().__init__(config, targets=self.has_targets)
        self.actions = self.make_actions()
        if not self.actions.bounded:
            raise self._refuse_actions("bounded actions", "has actions without finite bounds", "ppo")
        actor = Actor(self.actions, partial(self.make_mlp, self.trunk.out_features), self.real)
        critic = self.make_critic()
        self.loss = self.make_loss(actor, critic, gamma=config.gamma, keys=KEYS)
        self.actor_policy = Policy(self.trunk, actor, self.actions, "sample")
        self.behaviour = self.explore(self.actor_policy)
        self.to(config.device)
        optimizer = partial(self.make_optimizer, betas=self.adam_betas)
        judges = nn.ModuleList(part for part in self.loss.children() if part is not actor)
        self.critic_optimizer = optimizer([*judges.parameters(), *self.trunk.parameters()])
        # A loss's own parameters, such as a temperature, belong to its actor term.
        self.actor_optimizer = optimizer([*actor.parameters(), *self.loss.parameters(recurse=False)])

    @abstractmethod
    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> Any: ...

    def make_actions(self) -> Actions:
        spec = self.task.action_spec
        listed = self.lists_actions and not JointActions.obstacle(spec)
        return JointActions(spec) if listed else RelaxedActions(spec)

    def make_critic(self, outputs: int = 1) -> nn.Module:
        if isinstance(self.actions, JointActions):
            return self.make_ensemble(self.trunk.out_features, self.actions.logits)
        width = self.trunk.out_features + self.actions.reals + self.actions.logits
        return ActionCritic(self.make_ensemble(width, outputs))

    def make_ensemble(self, inputs: int, outputs: int) -> nn.Module:
        return self.make_mlp(inputs, outputs, ensemble=self.config.critics, norm=self.config.critic_norm)

    def explore(self, policy: Policy) -> nn.Module:
        return policy

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        critic = self.loss.critic_loss(inputs)
        metrics = critic.metrics | {"grad_norm": self.critic_optimizer.step(critic.loss)}
        if self.updates % self.config.policy_delay == 0:
            actor = self.loss.actor_loss(inputs)
            metrics |= actor.metrics | {"actor_grad_norm": self.actor_optimizer.step(actor.loss)}
        return critic, metrics
