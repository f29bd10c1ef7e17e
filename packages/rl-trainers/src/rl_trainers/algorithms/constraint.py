"""A limit on each episode's cost, kept by a PID Lagrangian (Stooke et al., 2020).

The cost is taken off the reward (Tessler et al., 2019), so an algorithm needs no second critic.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.nn import RunningMoments

from ..config.base import NonNegative
from ..config.changes import Changeable
from ..core.algorithm import Metrics
from ..data.episodes import EpisodeSum
from ..optim import distributed

_EPISODES_AVERAGED, _STEPS_FOR_AN_EPISODE = 10, 100
_LARGEST_ERROR = 4
"""A lower cap would hide bursts of cost, so that the mean settles above the limit."""


@dataclass(frozen=True, kw_only=True)
class ConstraintSettings:
    cost_limit: NonNegative | None = None
    """The most that the costs of an episode may add up to, on average."""
    cost_key: str = "cost"
    """The entry of the env's info that holds a step's cost."""
    cost_gains: Changeable[tuple[NonNegative, NonNegative, NonNegative]] = (0.3, 0.002, 0.0)
    """How the excess cost moves its weight: the proportional, integral and derivative gain."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        if self.cost_limit is None:
            if (self.cost_key, self.cost_gains) != (
                ConstraintSettings.cost_key,
                ConstraintSettings.cost_gains,
            ):
                raise ValueError("cost_key and cost_gains need a cost_limit.")
        elif hasattr(self, "dataset") or hasattr(self, "share_weights"):
            raise ValueError("cost_limit is for one agent that learns from an env alone. Try ppo or sac.")
        elif getattr(self, "n_step", 1) > 1:
            raise ValueError("cost_limit needs an n_step of 1: the replay buffer sums rewards, and no costs.")


def is_constrained(config: Any) -> bool:
    return isinstance(config, ConstraintSettings) and config.cost_limit is not None


class Lagrangian(nn.Module):
    """`multiplier` is the weight of the cost. At 1, the largest cost of a step outweighs a usual reward.

    Its error is the recent episodes' excess cost, as a share of the limit.
    """

    multiplier: Tensor
    integral: Tensor
    recent_cost: Tensor
    largest_cost: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config, self._key = config, ("next", "info", config.cost_key)
        self.costs, self.reward_size = EpisodeSum(config.num_envs), RunningMoments()
        for name in ("multiplier", "integral", "recent_cost"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("largest_cost", torch.tensor(1e-8))

    def forward(self, batch: TensorDict, reward: Tensor) -> tuple[Tensor, Metrics]:
        """The reward less the weighted cost."""
        cost = batch.get(self._key) * (self.reward_size.mean.float() / self.largest_cost)
        return reward - self.multiplier * cost, {"cost_multiplier": self.multiplier.clone()}

    def observe(self, rollout: TensorDict) -> None:
        cost, done = rollout.get(self._key), rollout.get(("next", "done"))
        self.largest_cost.clamp_(min=cost.abs().max())
        self.reward_size.update(rollout.get(("next", "reward")).abs())
        ended = done.sum().float()
        mean = torch.where(done, self.costs(rollout, cost), 0.0).sum().float() / ended.clamp(min=1)
        before = self._error()
        self.recent_cost.lerp_(mean, (ended / _EPISODES_AVERAGED).clamp(max=1))
        error, (proportional, integral, derivative) = self._error(), self._config.cost_gains
        # A policy changes with steps, so few long episodes must not slow the controller down.
        elapsed = ended.clamp(min=done.numel() / _STEPS_FOR_AN_EPISODE).clamp(max=_EPISODES_AVERAGED)
        self.integral.add_(integral * error * elapsed).clamp_(min=0)
        weight = proportional * error + self.integral + derivative * (error - before).clamp(min=0)
        self.multiplier.copy_(weight.clamp(min=0))
        distributed.broadcast([self.multiplier])

    def _error(self) -> Tensor:
        limit = self._config.cost_limit
        return ((self.recent_cost - limit) / self.largest_cost.clamp(min=limit)).clamp(max=_LARGEST_ERROR)
