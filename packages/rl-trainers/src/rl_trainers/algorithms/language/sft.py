"""Supervised fine-tuning, which is behaviour cloning for a language model."""

from collections.abc import Iterator

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import minor_sft_loss, sft_loss
from rl_objectives.losses import LossOutput

from ...config.base import NonNegative, Positive
from ...core.algorithm import Metrics
from .batches import total
from .offline import Offline, OfflineConfig


@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig):
    kl_coef: NonNegative = 0.0
    """The weight of a penalty for leaving the model as it was loaded."""
    minor_beta: Positive | None = None
    """Use minor SFT with this beta, such as 0.1: an example's weight fades as it is learned."""
    packing: bool = False
    """Fill each of the batch_size places of a batch with several rows, up to max_length (or 1,024) tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_coef and self.minor_beta:
            raise ValueError("kl_coef and minor_beta are two ways to stay near the loaded model. Give one.")


class SFT(Offline):
    Config = SFTConfig
    config: SFTConfig

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config, packs=config.packing)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        kl_coef, beta = self.config.kl_coef, self.config.minor_beta
        count = total(len(batch) if beta else batch["mask"].sum())

        def loss(part: TensorDict) -> LossOutput:
            if not (kl_coef or beta):
                return sft_loss(self.log_probs(part), part["mask"], normalizer=count)
            reference, log_probs, mask = part["reference"], self.log_probs(part), part["mask"]
            if beta:
                return minor_sft_loss(log_probs, reference, mask, beta=beta, normalizer=count)
            return sft_loss(log_probs, mask, reference_log_probs=reference, kl_coef=kl_coef, normalizer=count)

        yield self.descend(self.with_reference(batch), loss)

    def measure(self, batch: TensorDict) -> Tensor:
        """The mean log-probability of its tokens."""
        return self.log_probs(batch).sum(-1) / batch["mask"].sum(-1)
