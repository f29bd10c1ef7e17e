"""Group relative policy optimisation (Shao et al., 2024) and its variants."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict

from rl_llm import PolicyLoss
from rl_objectives.losses import LossOutput

from ...config.base import Count, NonNegative
from ...config.changes import Changeable
from ...core.algorithm import Metrics
from .batches import total
from .online import PolicyGradient, PolicyGradientConfig, engine_gap


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(PolicyGradientConfig):
    loss: Changeable[Literal["grpo", "dapo", "cispo", "gspo", "dr-grpo", "rloo"]] = "grpo"
    """The variant, which sets the next four unless they are given."""
    clip_low: NonNegative | None = None
    """How far the probability ratio may fall below 1."""
    clip_high: NonNegative | None = None
    """How far it may rise above 1."""
    average: Changeable[Literal["token", "sequence", "constant"] | None] = None
    """Average the loss over each token, each sequence, or a constant max_new_tokens for each sequence."""
    scale_advantages: Changeable[bool | None] = None
    """Divide advantages by their group's standard deviation."""
    kl_estimator: Changeable[Literal["k1", "k2", "k3"]] = "k3"
    """Which of Schulman's estimators the KL penalty uses."""
    skip_no_signal: Changeable[bool] = True
    """Skip episodes of advantage 0 when there is no KL penalty. The gradient is the same."""
    resample_rounds: Changeable[Count | None] = None
    """How often in a step new prompts replace groups whose rewards are all equal; by default 3 for dapo."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples < 2:
            raise ValueError("grpo compares the samples of a prompt, so samples must be at least 2.")

    @property
    def _resamples(self) -> int:
        """Not stored, so that it follows a `loss` that is changed on resume."""
        by_default = 3 if self.loss == "dapo" else 0
        return by_default if self.resample_rounds is None else self.resample_rounds


class GRPO(PolicyGradient):
    Config = GRPOConfig
    config: GRPOConfig

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        names = ("clip_low", "clip_high", "average", "scale_advantages", "kl_estimator", "max_correction")
        given = {name: value for name in names if (value := getattr(config, name)) is not None}
        self.loss = PolicyLoss.named(config.loss, max_length=config.max_new_tokens, **given)

    def prepare(self, episodes: TensorDict) -> TensorDict:
        config = self.config
        episodes["advantage"] = self.loss.advantages(
            episodes["reward"].where(episodes["rewarded"], torch.nan)
        )
        rows = episodes.reshape(-1)
        # Skipped rows still count in the loss's average.
        rows["counted"] = rows["mask"]
        if config.kl_coef:
            rows["reference"] = self.reference_log_probs(rows)
        elif config.skip_no_signal:
            useful = rows["advantage"] != 0
            if not useful.any():
                # One stays, on which to measure the engine's gap.
                useful[rows["rewarded"].int().argmax()] = True
            rows["mask"] = rows["mask"] & useful.unsqueeze(-1)
        if config.epochs * config.minibatches > 1:
            rows["old"] = self.in_parts(rows, self.log_probs)
        return rows

    def learn(self, rows: TensorDict) -> Metrics:
        policy_loss = replace(self.loss, kl_coef=self.kl.coef)
        normalizer, tokens = total(policy_loss.normalizer(rows["counted"])), total(rows["mask"].sum())

        def loss(part: TensorDict) -> LossOutput:
            log_probs = self.log_probs(part)
            output = policy_loss(
                log_probs,
                part["advantage"],
                part["mask"],
                old_log_probs=part.get("old"),
                engine_log_probs=part["log_prob"],
                reference_log_probs=part.get("reference"),
                normalizer=normalizer,
            )
            return LossOutput(
                output.loss, output.metrics | engine_gap(part.get("old", log_probs), part, tokens)
            )

        return self.descend(rows, loss)
