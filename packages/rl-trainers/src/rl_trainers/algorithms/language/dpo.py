"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import dpo_loss
from rl_objectives.losses import LossOutput

from ...config.base import NonNegative, Positive, Ranges
from ...core.algorithm import Metrics
from .offline import Offline, OfflineConfig, agreement


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    tunable: ClassVar[Ranges] = {"beta": (0.02, 0.5)}

    beta: Positive = 0.1
    """How strongly the policy is tied to the model as it was loaded."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The chance that a preference in the data is wrong."""

    @property
    def has_reference(self) -> bool:
        return True


class DPO(Offline):
    Config = DPOConfig
    config: DPOConfig
    paired = True

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config = self.config
        options = {"beta": config.beta, "label_smoothing": config.label_smoothing}

        def loss(part: TensorDict) -> LossOutput:
            reference = self.reference_log_probs(part)
            return dpo_loss(
                self.log_probs(part), reference, part["mask"], normalizer=config.batch_size, **options
            )

        yield self.descend(batch, loss)

    def measure(self, batch: TensorDict) -> Tensor:
        """Whether training raised the chosen reply's probability by more than the rejected one's."""
        return agreement((self.log_probs(batch) - self.reference_log_probs(batch)).sum(-1))
