"""Implicit language Q-learning (Snell et al., 2023), from replies with rewards.

The model imitates the data while heads on it learn each token's value. Replies follow the imitation's
logits plus `beta` times those values.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Annotated, Any

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rl_llm import (
    ActionValueHead,
    ValueHead,
    ilql_loss,
    last_token,
    output_head,
    predicting_states,
    sft_loss,
    spread,
    token_log_probs,
)
from rl_objectives.losses import LossOutput
from rl_objectives.nn import Target

from ...config.base import Fraction, NonNegative, Positive
from ...config.changes import Rescored
from ...config.objects import OrObject
from ...core.algorithm import Metrics
from ...errors import RunError
from .batches import total
from .examples import Example
from .offline import Offline, OfflineConfig
from .sharding import base_of, in_step, whole


@dataclass(frozen=True, kw_only=True)
class ILQLConfig(OfflineConfig):
    dataset: Annotated[str, OrObject] = field()
    """Replies with a `reward` column: a JSONL, CSV or Parquet file, or hub:OWNER/NAME."""
    beta: Rescored[NonNegative] = 8.0
    """How strongly values move the logits; 0 is behaviour cloning. The default suits rewards from 0 to 1."""
    gamma: Fraction = 1.0
    """Discount for each token."""
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """Above 0.5, a state is valued by its better tokens."""
    cql_coef: NonNegative = 0.01
    """The weight of the penalty on values of tokens that the data does not have."""
    tau: Annotated[Positive, Field(le=1)] = 0.2
    """The share of the way that the target heads move in each step."""
    head_lr: Positive = 1e-2
    """The learning rate of the heads."""


class ILQL(Offline):
    Config = ILQLConfig
    config: ILQLConfig

    def __init__(self, config: ILQLConfig) -> None:
        super().__init__(config)
        with in_step(self.model):
            self.q: Any = nn.ModuleList(ActionValueHead(self._embeddings) for _ in range(2)).to(config.device)
        self.value = ValueHead(self._embeddings.shape[1]).to(config.device)
        self.target: Any = Target(self.q)
        heads = [*self.q.parameters(), *self.value.parameters()]
        self.head_optimizer = self.make_optimizer(heads, lr=config.head_lr)

    @property
    def _embeddings(self) -> Tensor:
        return self.model.get_output_embeddings().weight.detach()

    def read(self, setting: str) -> list[Example]:
        examples, source = super().read(setting), getattr(self.config, setting)
        for number, (example,) in enumerate(examples, 1):
            if example.reward is None:
                raise RunError(f"{source}: example {number} has no finite `reward`, which ilql needs.")
        return examples

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        tokens = total(batch["mask"].sum())
        metrics = self.descend(batch, lambda part: self._loss(part, tokens))
        self.target.update(self.config.tau)
        yield metrics

    def _loss(self, rows: TensorDict, tokens: float) -> LossOutput:
        config, mask, embeddings = self.config, rows["mask"], self._embeddings
        taken = rows["tokens"][mask]
        with self.autocast():
            hidden = predicting_states(self.model, rows["tokens"], mask)
            log_probs = token_log_probs(hidden, taken, head=output_head(self.model))

        def all_tokens(direction: Tensor) -> Tensor:
            return direction.to(embeddings.dtype) @ embeddings.T

        def stacked(heads: Any) -> Tensor:
            return torch.stack([spread(head(hidden, embeddings[taken]), mask) for head in heads])

        softened = [token_log_probs(head.direction(hidden), taken, head=all_tokens) for head in self.q]
        values = ilql_loss(
            stacked(self.q),
            stacked(self.target.module),
            torch.stack([spread(each, mask) for each in softened]),
            spread(self.value(hidden), mask),
            torch.where(last_token(mask), rows["reward"].unsqueeze(-1), 0.0),
            mask,
            gamma=config.gamma,
            expectile=config.expectile,
            cql_coef=config.cql_coef,
            normalizer=tokens,
        )
        return values + sft_loss(spread(log_probs, mask), mask, normalizer=tokens)

    def measure(self, batch: TensorDict) -> Tensor:
        """Minus the squared error of the reward that the value of its last token predicts."""
        last = last_token(batch["mask"])
        with self.autocast():
            hidden = predicting_states(self.model, batch["tokens"], last)
        values = torch.stack([head(hidden, self._embeddings[batch["tokens"][last]]) for head in self.q])
        return -(values.mean(0) - batch["reward"]).square()

    @property
    def _steering(self) -> Tensor:
        """The policy's output layer is the model's, plus that times this matrix."""
        return self.config.beta * torch.stack([head.matrix for head in self.q]).mean(0).detach()

    def acting(self) -> AbstractContextManager[Any]:
        def steer(_: Any, inputs: tuple[Tensor]) -> Tensor:
            return (inputs[0] + inputs[0].float() @ steering.T).to(inputs[0].dtype)

        steering = self._steering
        return self.model.get_output_embeddings().register_forward_pre_hook(steer)

    def policy_weights(self, *, as_saved: bool = False) -> Iterator[tuple[str, Tensor]]:
        """With the values added into the output layer, so that any engine can run the result."""
        base = base_of(self.model)
        name = next(name for name, each in base.named_modules() if each is base.get_output_embeddings())
        weight = whole(self._embeddings)
        head = {f"{name}.weight": (weight + weight.float() @ self._steering).to(weight.dtype)}
        head = revert_weight_conversion(base, head) if as_saved else head
        yield from (each for each in super().policy_weights(as_saved=as_saved) if each[0] not in head)
        yield from head.items()

    def policy_config(self) -> Any:
        config = super().policy_config()
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config

    @property
    def saves_adapter(self) -> bool:
        return False
