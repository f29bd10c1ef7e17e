"""The actor-critics that also maximise their policy's entropy."""

from typing import Any

from pydantic.dataclasses import dataclass

from ...config.base import Fraction, Positive, Real
from .actor_critic import ActorCritic, ActorCriticConfig


@dataclass(frozen=True, kw_only=True)
class SoftConfig(ActorCriticConfig):
    alpha: Positive = 0.2
    """The weight of the entropy at the start."""
    learn_alpha: bool = True
    """Adjust that weight to hold the entropy at its target."""
    target_entropy: Real | None = None
    """The target for continuous actions; by default -1 for each dimension."""
    target_entropy_ratio: Fraction = 0.3
    """The target for discrete actions, as a share of the entropy of a uniform legal choice."""


class SoftActorCritic(ActorCritic):
    config: SoftConfig
    real = "squashed"

    def entropy_options(self) -> dict[str, Any]:
        names = ("alpha", "learn_alpha", "target_entropy", "target_entropy_ratio")
        return {name: getattr(self.config, name) for name in names}
