"""TD3 with a behaviour-cloning term (Fujimoto and Gu, 2021)."""

from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.losses import TD3BCLoss

from ...config.base import NonNegative, Positive, Ranges
from ...core.algorithm import Metrics, Source
from ..online.td3 import TD3, TD3Config
from .replay import OfflineSettings, dataset_source, rescaled


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(OfflineSettings, TD3Config):
    tunable: ClassVar[Ranges] = {"value_weight": (0.5, 100.0), "noise_scale": None}

    lr: Positive = 3e-4
    value_weight: NonNegative = 2.5
    """Weight of the critic's advice against staying near the data; 0 is behaviour cloning."""


class TD3BC(TD3):
    Config: ClassVar[Any] = TD3BCConfig
    config: TD3BCConfig

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> TD3BCLoss:
        names = ("value_weight", "target_noise", "noise_clip")
        return TD3BCLoss(actor, critic, **{name: getattr(self.config, name) for name in names}, **options)

    def source(self) -> Source:
        return dataset_source(self)

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        return rescaled(self.config, *super().reward(batch))
