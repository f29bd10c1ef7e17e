"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_objectives.losses import PPOLoss

from ...capture.captured import holds, subroutine
from ...config.base import NonNegative, Positive, Ranges, Size
from ...config.changes import Changeable
from ...core.algorithm import Metrics
from ...optim import distributed
from ..constraint import ConstraintSettings
from .minibatches import as_rows, minibatches, require_whole_sequences
from .on_policy import OnPolicy, OnPolicyConfig

_LEARNED_FROM = ("observation", "draw", "legal", "log_prob", "advantage", "value", "value_target", "mask")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ConstraintSettings, OnPolicyConfig):
    tunable: ClassVar[Ranges] = {"clip": (0.05, 0.4), "epochs": (2, 12), "minibatch_size": (64, 1024)}

    rollout_steps: Size = 128
    lr: Positive = 5e-4
    entropy_coef: NonNegative = 0.01
    epochs: Changeable[Size] = 10
    """Passes over each rollout."""
    minibatch_size: Changeable[Size] = 256
    """Steps in one gradient step."""
    clip: Positive = 0.2
    """How far a probability ratio may move from 1 before it stops counting."""
    target_kl: Positive | None = None
    """If set, learning from a rollout stops at the first minibatch whose KL divergence is 1.5 times this."""
    kl_target: Positive | None = None
    """If set, an adaptive penalty holds the KL divergence near this, instead of clipping."""
    value_clip: Positive | None = None
    """If set, how far a value may move from the one at collection before it stops counting."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole_sequences(self)


class PPO(OnPolicy):
    Config = PPOConfig
    config: PPOConfig

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> PPOLoss:
        config = self.config
        return PPOLoss(
            actor,
            critic,
            clip=config.clip,
            kl_target=config.kl_target,
            value_clip=config.value_clip,
            **options,
        )

    def learn(self, rollout: TensorDict) -> Iterator[Metrics]:
        config = self.config
        with torch.no_grad():
            rollout = self.with_advantage(self.with_features(rollout))
        rows = as_rows(rollout, _LEARNED_FROM, config)
        for _ in range(config.epochs):
            divergences = []
            for chosen in minibatches(rows, config):
                metrics = self.minibatch_step(rows, chosen)
                divergences.append(metrics["kl"])
                yield metrics
                if too_far := self._moved_too_far(metrics["kl"]):
                    break
            if too_far:
                break
        if config.kl_target is not None:
            self.loss.adapt_kl(torch.stack(divergences).mean())

    def _moved_too_far(self, kl: torch.Tensor) -> bool:
        limit = self.config.target_kl
        return limit is not None and any(distributed.all_gather(holds(kl > 1.5 * limit)))

    @subroutine
    def minibatch_step(self, rows: TensorDict, chosen: torch.Tensor) -> Metrics:
        return self.step(self.with_features(rows[chosen]))
