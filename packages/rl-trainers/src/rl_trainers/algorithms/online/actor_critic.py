"""The parts of algorithms that train an actor through an ensemble of action critics."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal

from pydantic.dataclasses import dataclass
from torch import nn

from ...config.base import Positive, Size, Width
from ...config.changes import Changeable
from ...networks.heads import Actor
from ...optim.optimizer import Optimizer
from .off_policy import OffPolicy, OffPolicyConfig
from .sde import SDEActor


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OffPolicyConfig):
    refused: ClassVar[Mapping[str, str]] = {}

    actor_lr: Positive | None = None
    """The learning rate of the actor and any temperature, if it is not lr."""
    critic_lr: Positive | None = None
    """The learning rate of the critics and the trunk, if it is not lr."""
    critics: Width = 2
    """Members of the critic ensemble."""
    critic_norm: Literal["layer", "batch"] | None = None
    """Normalisation inside the critics: null, layer or batch."""
    policy_delay: Changeable[Size] = 1
    """Gradient steps of the critics for each one of the actor."""
    critic_only: tuple[str, ...] = ()
    """Entries of a dict observation that only critics see, such as a simulator's true state."""


def make_actor(agent: OffPolicy, real: Literal["normal", "squashed", "exact"]) -> nn.Module:
    if not agent.actions.bounded:
        raise agent._refuse_actions("bounded actions", "has actions without finite bounds", "ppo")
    make_network = partial(agent.make_mlp, agent.trunk.out_features)
    if real == "squashed" and agent.config.sde:
        return SDEActor(agent.actions, make_network, agent.config.sde_log_std, squashed=True)
    return Actor(agent.actions, make_network, real)


def make_optimizers(agent: OffPolicy, actor: nn.Module) -> tuple[Optimizer, Optimizer]:
    """The critics', which also trains the trunk; and the actor's, which also trains a temperature.

    Critics that have an encoder of their own train that, and leave the rest of the trunk to the actor.
    """
    trunk = agent.trunk
    critics_trunk = trunk.privileged or trunk
    actors_trunk = [*trunk.encoders.parameters(), *trunk.memories.parameters()] if trunk.privileged else []
    critics = nn.ModuleList(part for part in agent.loss.children() if part is not actor)
    config, make = agent.config, partial(agent.make_optimizer, betas=agent.adam_betas)
    return (
        make([*critics.parameters(), *critics_trunk.parameters()], lr=config.critic_lr or config.lr),
        make(
            [*actor.parameters(), *agent.loss.parameters(recurse=False), *actors_trunk],
            lr=config.actor_lr or config.lr,
        ),
    )
