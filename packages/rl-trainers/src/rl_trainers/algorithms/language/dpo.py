"""Direct preference optimisation (Rafailov et al., 2023), and IPO, SimPO and ORPO as its other losses."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import dpo_loss, ipo_loss, orpo_loss, sft_loss, simpo_loss
from rl_objectives.losses import LossOutput

from ...config.base import NonNegative, Positive, Ranges
from ...core.algorithm import Metrics
from .batches import total
from .offline import Offline, OfflineConfig, agreement


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    tunable: ClassVar[Ranges] = {"beta": (0.02, 0.5)}

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The variant. simpo and orpo need no reference, and orpo also imitates the chosen replies."""
    beta: Positive | None = None
    """How strongly the policy is tied to its start, or orpo's weight of the odds; 0.1, or 2 for simpo."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """For dpo and simpo: the chance that a preference in the data is wrong."""
    margin: NonNegative = 0.5
    """For simpo: the lead that a chosen reply should have, which its paper calls gamma."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is None:
            object.__setattr__(self, "beta", 2.0 if self.loss == "simpo" else 0.1)
        if self.label_smoothing and self.loss in ("ipo", "orpo"):
            raise ValueError(f"The loss {self.loss} has no label_smoothing.")
        if self.margin != DPOConfig.margin and self.loss != "simpo":
            raise ValueError(f"margin belongs to the loss simpo, but the loss is {self.loss}.")

    @property
    def has_reference(self) -> bool:
        return self.loss in ("dpo", "ipo")


class DPO(Offline):
    Config = DPOConfig
    config: DPOConfig
    paired = True

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config, chosen_tokens = self.config, total(batch["mask"][:, 0].sum())
        options: dict[str, Any] = {"beta": config.beta, "normalizer": config.batch_size}
        smoothed = options | {"label_smoothing": config.label_smoothing}

        def loss(part: TensorDict) -> LossOutput:
            log_probs, mask = self.log_probs(part), part["mask"]
            if config.loss == "dpo":
                return dpo_loss(log_probs, part["reference"], mask, **smoothed)
            if config.loss == "ipo":
                return ipo_loss(log_probs, part["reference"], mask, **options)
            if config.loss == "simpo":
                return simpo_loss(log_probs, mask, margin=config.margin, **smoothed)
            imitation = sft_loss(log_probs[:, 0], mask[:, 0], normalizer=chosen_tokens)
            return imitation + orpo_loss(log_probs, mask, **options)

        yield self.descend(self.with_reference(batch), loss)

    def measured(self, batch: TensorDict) -> list[float]:
        return super().measured(self.with_reference(batch))

    def measure(self, batch: TensorDict) -> Tensor:
        """Whether training raised the chosen reply by more, or without a reference, whether it leads."""
        if self.config.has_reference:
            return agreement((self.log_probs(batch) - batch["reference"]).sum(-1))
        return agreement(self.log_probs(batch).sum(-1) / batch["mask"].sum(-1))
