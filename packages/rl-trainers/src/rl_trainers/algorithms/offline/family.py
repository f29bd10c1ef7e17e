"""What turns an algorithm of the replay family into one that learns from a dataset."""

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from ...config.base import Positive, Real
from ...core.algorithm import Metrics, Source
from ...data.offline import FineTuning, FineTuningSettings
from ...data.replay import replayed
from ...errors import RunError
from ..online.off_policy import OffPolicy


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(FineTuningSettings):
    normalize_observations: bool = True
    reward_scale: Positive = 1.0
    """Rewards are multiplied by this for learning."""
    reward_shift: Real = 0.0
    """Then this is added. With -1, a sparse reward becomes a cost for each step."""


class Offline(OffPolicy):
    """Comes before the algorithm among a class's bases."""

    config: Any

    def __init__(self, config: Any, **options: Any) -> None:
        if config.prioritized:
            raise RunError("A dataset is drawn from uniformly, so this algorithm has no prioritized.")
        super().__init__(config, **options)

    def source(self) -> Source:
        draws, options = replayed(self)
        return FineTuning(self, draws, **options)

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        reward, metrics = super().reward(batch)
        return reward * self.config.reward_scale + self.config.reward_shift, metrics
