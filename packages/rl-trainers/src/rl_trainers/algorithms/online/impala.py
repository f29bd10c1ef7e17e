"""IMPALA (Espeholt et al., 2018): workers act with older weights, and V-trace corrects for the lag."""

from collections.abc import Iterator
from typing import Any

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from rl_objectives.losses import ImpalaLoss

from ...config.base import Count, Fraction, NonNegative, Positive, Size
from ...core.algorithm import Metrics
from .on_policy import OnPolicy, OnPolicyConfig


@dataclass(frozen=True, kw_only=True)
class ImpalaConfig(OnPolicyConfig):
    workers: Count = 2
    sync: bool = False
    num_envs: Size = 16
    rollout_steps: Size = 16
    lr: Positive = 1e-3
    gae_lambda: Fraction = 1.0
    entropy_coef: NonNegative = 0.001
    max_rho: Positive = 1.0
    """Importance ratios are cut at this in the targets and the policy gradient."""
    max_c: Positive = 1.0
    """Importance ratios are cut at this in the traces."""


class Impala(OnPolicy):
    Config = ImpalaConfig
    config: ImpalaConfig

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> ImpalaLoss:
        config = self.config
        limits = {"max_rho": config.max_rho, "max_c": config.max_c}
        return ImpalaLoss(actor, critic, gamma=config.gamma, lmbda=config.gae_lambda, **limits, **options)

    def learn(self, rollout: TensorDict) -> Iterator[Metrics]:
        yield self.step(self.with_next_features(self.with_features(rollout)))
