"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), from replies that are labelled good or bad."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import kto_loss
from rl_llm.conversations import Encoded, read_labelled
from rl_objectives.losses import LossOutput

from ...config.base import NonNegative, Positive, Ranges
from ...core.algorithm import Metrics
from .batches import total
from .examples import Example
from .offline import Offline, OfflineConfig


@dataclass(frozen=True, kw_only=True)
class KTOConfig(OfflineConfig):
    tunable: ClassVar[Ranges] = {"beta": (0.02, 0.5)}

    beta: Positive = 0.1
    """How strongly the policy is tied to the model as it was loaded."""
    desirable_weight: NonNegative = 1.0
    """The weight of a good reply. Raise it if those are the rarer kind."""
    undesirable_weight: NonNegative = 1.0
    """The weight of a bad reply."""

    @property
    def has_reference(self) -> bool:
        return True


class KTO(Offline):
    """A batch is `[example, 2]`: a reply whose `reward` is its label, and its prompt with another's reply."""

    Config = KTOConfig
    config: KTOConfig
    paired = True

    def __init__(self, config: KTOConfig) -> None:
        super().__init__(config)
        self.examples, self.held_out = self._mismatched(self.examples), self._mismatched(self.held_out)

    def read_rows(self, *arguments: Any) -> list[Example]:
        return [[each] for each in read_labelled(*arguments)]

    def _mismatched(self, examples: Sequence[Example]) -> list[Example]:
        # A task's examples are pairs, the better reply first.
        replies = [
            Encoded(each.tokens, each.mask, float(not place) if each.reward is None else each.reward)
            for example in examples
            for place, each in enumerate(example)
        ]
        others = random.Random(0).sample(replies, len(replies))
        return [[own, self._with_reply(own, other)] for own, other in zip(replies, others, strict=True)]

    def _with_reply(self, own: Encoded, other: Encoded) -> Encoded:
        start, reply = own.prompt_length, slice(other.prompt_length, None)
        tokens, mask = own.tokens[:start] + other.tokens[reply], own.mask[:start] + other.mask[reply]
        return Encoded(tokens[: self.max_length], mask[: self.max_length])

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config, batch = self.config, self.with_reference(batch)
        unrelated = batch[:, 1]
        log_ratios = self.in_parts(unrelated, self.log_probs) - unrelated["reference"]
        kl = max(total(log_ratios.sum()) / config.batch_size, 0.0)

        def loss(part: TensorDict) -> LossOutput:
            return kto_loss(
                self.log_probs(part),
                part["reference"],
                part["mask"],
                part["reward"] > 0,
                kl,
                beta=config.beta,
                desirable_weight=config.desirable_weight,
                undesirable_weight=config.undesirable_weight,
                normalizer=config.batch_size,
            )

        yield self.descend(batch[:, 0], loss) | {"kl": log_ratios.new_tensor(kl)}

    def measured(self, batch: TensorDict) -> list[float]:
        return super().measured(self.with_reference(batch[:, 0]))

    def measure(self, batch: TensorDict) -> Tensor:
        """Whether training made a good reply likelier, or a bad one less likely. No change counts half."""
        moved = (self.log_probs(batch) - batch["reference"]).sum(-1).sign()
        return (1 + moved * (2 * batch["reward"] - 1)) / 2
