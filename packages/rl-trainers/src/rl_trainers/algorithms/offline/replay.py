"""The parts with which an off-policy algorithm learns from a dataset instead of its own replay."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rl_buffers import NStep, Slices

from ...config.base import Positive, Real
from ...core.algorithm import Metrics, Source
from ...data.offline import FineTuning, FineTuningSettings
from ...data.replay import replayed


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(FineTuningSettings):
    normalize_observations: bool = True
    reward_scale: Positive = 1.0
    """Rewards are multiplied by this for learning."""
    reward_shift: Real = 0.0
    """Then this is added. With -1, a sparse reward becomes a cost for each step."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        if self.prioritized:
            raise ValueError("A dataset is sampled uniformly, so this algorithm has no prioritized.")


def dataset_source(agent: Any) -> Source:
    batch_size, options = replayed(agent)
    if isinstance(options["unit"], NStep):
        # The update sums these rewards itself, once each has been clipped, scaled and shifted.
        options["unit"] = Slices(agent.config.n_step, pad=True)
    return FineTuning(agent, batch_size, **options)


def rescaled(config: OfflineSettings, reward: Tensor, metrics: Metrics) -> tuple[Tensor, Metrics]:
    return reward * config.reward_scale + config.reward_shift, metrics
