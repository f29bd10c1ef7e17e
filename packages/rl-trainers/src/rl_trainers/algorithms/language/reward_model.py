"""A reward model: one score for a conversation, learned from preferences (Bradley and Terry, 1952)."""

from collections.abc import Iterator

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import hidden_states, last_token, preference_loss

from ...config.base import NonNegative
from ...core.algorithm import Metrics
from ...errors import RunError
from .offline import Offline, OfflineConfig, agreement


@dataclass(frozen=True, kw_only=True)
class RewardModelConfig(OfflineConfig):
    center_coef: NonNegative = 0.01
    """The weight of a penalty that keeps scores around 0."""


class RewardModel(Offline):
    Config = RewardModelConfig
    config: RewardModelConfig
    paired = scores_sequences = True

    def __init__(self, config: RewardModelConfig) -> None:
        super().__init__(config)
        if not hasattr(self.model, "score"):
            raise RunError(f"{config.model} has no `score` layer: reward-model needs a decoder-only model.")

    def scores(self, batch: TensorDict) -> Tensor:
        """`[pair, 2]`, read at the token that ends the last reply."""
        with self.autocast():
            hidden = hidden_states(self.model, batch["tokens"], last_token(batch["mask"]))
        return self.model.score(hidden.float()).view(-1, 2)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        options = {"center_coef": self.config.center_coef, "normalizer": self.config.batch_size}
        yield self.descend(batch, lambda part: preference_loss(self.scores(part), **options))

    def measure(self, batch: TensorDict) -> Tensor:
        """Whether the chosen reply scores higher."""
        return agreement(self.scores(batch))
