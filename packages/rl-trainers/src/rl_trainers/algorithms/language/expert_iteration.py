"""Expert iteration (Anthony et al., 2017): sample, keep the best episodes, and imitate them."""

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict

from rl_llm import sft_loss
from rl_objectives.losses import LossOutput

from ...config.base import Real, Size
from ...config.changes import Changeable
from ...core.algorithm import Metrics
from .batches import total
from .online import Online, OnlineConfig, engine_gap


@dataclass(frozen=True, kw_only=True)
class ExpertIterationConfig(OnlineConfig):
    keep: Changeable[Size] = 2
    """How many of each prompt's episodes to imitate: those with the highest rewards."""
    reward_above: Real | None = 0.0
    """Only episodes with a higher reward than this are kept; null for no such limit."""


class ExpertIteration(Online):
    Config = ExpertIterationConfig
    config: ExpertIterationConfig

    def prepare(self, episodes: TensorDict) -> TensorDict:
        config = self.config
        rewards = episodes["reward"].where(episodes["rewarded"], -torch.inf)
        kept = rewards.argsort(descending=True, stable=True).argsort() < config.keep
        if config.reward_above is not None:
            kept &= rewards > config.reward_above
        episodes["mask"] &= kept.unsqueeze(-1)
        rows = episodes.reshape(-1)
        if config.epochs * config.minibatches > 1:
            rows["old"] = self.in_parts(rows, self.log_probs)
        return rows

    def learn(self, rows: TensorDict) -> Metrics:
        tokens = total(rows["mask"].sum())

        def loss(part: TensorDict) -> LossOutput:
            log_probs = self.log_probs(part)
            output = sft_loss(log_probs, part["mask"], normalizer=tokens)
            return LossOutput(
                output.loss, output.metrics | engine_gap(part.get("old", log_probs), part, tokens)
            )

        return self.descend(rows, loss)
