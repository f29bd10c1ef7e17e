"""PPO with a step for each token, a value head and the KL in the reward (Ziegler et al., 2019)."""

from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm import (
    PolicyLoss,
    ValueHead,
    kl_estimate,
    output_head,
    predicting_states,
    spread,
    token_gae,
    token_log_probs,
    value_loss,
)
from rl_objectives.losses import LossOutput

from ...config.base import Fraction, NonNegative, Positive, Ranges, Size
from ...core.algorithm import Metrics
from .batches import total, totals
from .online import PolicyGradient, PolicyGradientConfig, engine_gap


@dataclass(frozen=True, kw_only=True)
class TokenPPOConfig(PolicyGradientConfig):
    tunable: ClassVar[Ranges] = {"kl_coef": (1e-3, 0.2), "clip": (0.1, 0.3), "head_lr": (1e-4, 1e-2)}

    batch_size: Size = 16
    samples: Size = 4
    epochs: Size = 2
    kl_coef: NonNegative = 0.02
    gamma: Fraction = 1.0
    """Discount for each token."""
    gae_lambda: Fraction = 0.95
    """1 uses whole returns, and 0 one-token estimates."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    value_clip: Positive = 0.2
    """How far a value may move in one batch."""
    value_coef: NonNegative = 0.1
    """The weight of the value loss."""
    head_lr: Positive = 3e-3
    """The learning rate of the value head."""


class TokenPPO(PolicyGradient):
    Config = TokenPPOConfig
    config: TokenPPOConfig

    def __init__(self, config: TokenPPOConfig) -> None:
        super().__init__(config)
        self.value = ValueHead(self.model.get_output_embeddings().weight.shape[1]).to(config.device)
        self.value_optimizer = self.make_optimizer(self.value.parameters(), lr=config.head_lr)
        clip, cap = config.clip, config.max_correction
        self.loss = PolicyLoss(clip_low=clip, clip_high=clip, average="token", max_correction=cap)

    def _outputs(self, rows: TensorDict) -> Tensor:
        """`[row, token, 2]`: each masked token's log-probability, and the value of the state before it."""
        tokens, mask, head = rows["tokens"], rows["mask"], output_head(self.model)
        with self.autocast():
            hidden = predicting_states(self.model, tokens, mask)
            log_probs = token_log_probs(hidden, tokens[mask], head=head, temperature=self.temperature)
        return torch.stack([spread(log_probs, mask), spread(self.value(hidden), mask)], -1)

    def prepare(self, episodes: TensorDict) -> TensorDict:
        config, rows = self.config, episodes.reshape(-1)
        old, values = self.in_parts(rows, self._outputs, 2).unbind(-1)
        reference = self.reference_log_probs(rows) if config.kl_coef else old
        mask = rows["mask"]
        rewards = self.kl.penalize(rows["reward"], old, reference, mask)
        advantage, target = token_gae(rewards, values, mask, gamma=config.gamma, lmbda=config.gae_lambda)
        sums = totals({"count": mask.sum(), "first": advantage.sum(), "second": advantage.square().sum()})
        mean, square = (sums[name] / max(sums["count"], 1) for name in ("first", "second"))
        advantage = (advantage - mean) / (max(square - mean**2, 0) ** 0.5 + 1e-6)
        fixed = {"old": old, "value": values, "advantage": advantage, "target": target}
        return rows.update(fixed | {"kl": kl_estimate(old, reference)})

    def learn(self, rows: TensorDict) -> Metrics:
        config, tokens = self.config, total(rows["mask"].sum())

        def loss(part: TensorDict) -> LossOutput:
            (log_probs, values), mask, old = self._outputs(part).unbind(-1), part["mask"], part["old"]
            policy = self.loss(
                log_probs,
                part["advantage"],
                mask,
                old_log_probs=old,
                engine_log_probs=part["log_prob"],
                normalizer=tokens,
            )
            critic = value_loss(
                values, part["value"], part["target"], mask, clip=config.value_clip, normalizer=tokens
            )
            metrics = policy.metrics | critic.metrics | engine_gap(old, part, tokens)
            if config.kl_coef:
                metrics["kl"] = part["kl"].sum() / tokens
            return LossOutput(policy.loss + config.value_coef * critic.loss, metrics)

        return self.descend(rows, loss)
