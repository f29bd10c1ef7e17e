"""The parts of algorithms that train an actor through an ensemble of action critics."""

from functools import partial
from typing import Literal

from pydantic.dataclasses import dataclass
from torch import nn

from ...config.base import Size, Width
from ...networks.heads import Actor
from ...optim.optimizer import Optimizer
from .off_policy import OffPolicy, OffPolicyConfig


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OffPolicyConfig):
    critics: Width = 2
    """Members of the critic ensemble."""
    critic_norm: Literal["layer", "batch"] | None = None
    """Normalisation inside the critics: null, layer or batch."""
    policy_delay: Size = 1
    """Gradient steps of the critics for each one of the actor."""


def make_actor(agent: OffPolicy, real: Literal["normal", "squashed", "exact"]) -> Actor:
    if not agent.actions.bounded:
        raise agent._refuse_actions("bounded actions", "has actions without finite bounds", "ppo")
    return Actor(agent.actions, partial(agent.make_mlp, agent.trunk.out_features), real)


def make_optimizers(agent: OffPolicy, actor: nn.Module) -> tuple[Optimizer, Optimizer]:
    """The critics', which also trains the trunk; and the actor's, which also trains a temperature."""
    critics = nn.ModuleList(part for part in agent.loss.children() if part is not actor)
    make = partial(agent.make_optimizer, betas=agent.adam_betas)
    return (
        make([*critics.parameters(), *agent.trunk.parameters()]),
        make([*actor.parameters(), *agent.loss.parameters(recurse=False)]),
    )
