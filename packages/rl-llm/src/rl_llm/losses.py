"""Token-level losses on `[sequence, token]` log-probabilities.

Each is a sum divided by a `normalizer`. Given the whole batch's normaliser, the losses, gradients and
metrics of its micro-batches add up to exactly those of the whole batch.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_objectives.functional import (
    clipped_surrogate,
    group_advantage,
    importance_ratio,
    require_same_shape,
    sampled_kl,
)
from rl_objectives.losses import LossOutput

Estimator = Literal["k1", "k2", "k3"]
Surrogate = Literal["clip", "cispo"]
Ratio = Literal["token", "sequence"]
Average = Literal["token", "sequence", "constant"]


def _require_choice(name: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {list(choices)}.")


def select(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """The tensors with zeros outside `mask`, so that padding reaches neither a loss nor a gradient."""
    require_same_shape(mask=mask, **tensors)
    return [torch.where(mask.bool(), tensor, 0.0) for tensor in tensors.values()]


def normalized(total: Tensor, normalizer: Tensor | float) -> Tensor:
    """A batch with nothing to count gives 0."""
    return total / (normalizer.clamp(min=1) if isinstance(normalizer, Tensor) else max(normalizer, 1))


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor, estimator: Estimator = "k3") -> Tensor:
    """KL(policy || reference) at each token sampled from the policy (Schulman, 2020).

    With d = `log_probs` - `reference_log_probs`, the `estimator` k1 is d, k2 is d^2 / 2 (biased), and k3 is
    exp(-d) - 1 + d.
    """
    _require_choice("estimator", estimator, get_args(Estimator))
    require_same_shape(log_probs=log_probs, reference_log_probs=reference_log_probs)
    gap = log_probs - reference_log_probs.detach()
    if estimator == "k3":
        return sampled_kl(-gap)
    return gap if estimator == "k1" else 0.5 * gap.square()


_VARIANTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "average": "token"},
    "cispo": {"surrogate": "cispo", "clip_low": 1.0, "clip_high": 4.0, "average": "token"},
    "gspo": {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "dr-grpo": {"average": "constant", "scale_advantages": False},
    "rloo": {"average": "constant", "scale_advantages": False, "leave_one_out": True},
}


@dataclass(frozen=True)
class PolicyLoss:
    """GRPO (Shao et al., 2024), with its variants as options. `PolicyLoss.named` sets them by name."""

    surrogate: Surrogate = "clip"
    """PPO's clipped objective, or CISPO's, which clips the ratio as a weight and keeps every gradient."""
    clip_low: float = 0.2
    """How far the probability ratio may fall below 1."""
    clip_high: float = 0.2
    """How far it may rise above 1."""
    ratio: Ratio = "token"
    """Each token's own ratio, or the geometric mean over its sequence."""
    average: Average = "sequence"
    """Over all tokens; within each sequence, then over sequences; or over `max_length` for each sequence."""
    max_length: int | None = None
    """The limit on a completion's tokens, which the constant average needs."""
    kl_coef: float = 0.0
    """The weight of the KL divergence from the reference."""
    kl_estimator: Estimator = "k3"
    """As in `kl_estimate`."""
    scale_advantages: bool = True
    """Whether advantages are divided by their group's standard deviation."""
    leave_one_out: bool = False
    """Whether a sample's baseline is the mean of the others in its group."""
    max_correction: float = 2.0
    """The cap on a token's weight, which makes up for an engine that sampled from another distribution."""

    def __post_init__(self) -> None:
        choices = {"surrogate": Surrogate, "ratio": Ratio, "average": Average, "kl_estimator": Estimator}
        for name, literal in choices.items():
            _require_choice(name, getattr(self, name), get_args(literal))
        for name in ("clip_low", "clip_high", "kl_coef", "max_correction"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} is {getattr(self, name)}, but must not be negative.")
        if self.average == "constant" and (self.max_length is None or self.max_length < 1):
            raise ValueError("average='constant' needs max_length, the limit on a completion's tokens.")

    @classmethod
    def named(cls, name: str, **options: Any) -> "PolicyLoss":
        """The settings of grpo, dapo, cispo, gspo, dr-grpo or rloo, with `options` on top."""
        _require_choice("variant", name, _VARIANTS)
        return cls(**{**_VARIANTS[name], **options})

    def advantages(self, rewards: Tensor) -> Tensor:
        """`[prompt, sample]` advantages. A NaN reward is missing, and is left out of its group."""
        return group_advantage(rewards, scale=self.scale_advantages, leave_one_out=self.leave_one_out)

    def normalizer(self, mask: Tensor) -> Tensor:
        """What the loss is divided by. It adds up over micro-batches and ranks."""
        if self.average == "token":
            return mask.count_nonzero()
        sequences = mask.any(-1).sum()
        return sequences * self.max_length if self.average == "constant" and self.max_length else sequences

    def __call__(
        self,
        log_probs: Tensor,
        advantages: Tensor,
        mask: Tensor,
        *,
        old_log_probs: Tensor | None = None,
        engine_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> LossOutput:
        """`advantages` are per sequence or per token.

        `old_log_probs` are the learner's own before its first step on this batch; without them every ratio is
        exactly 1. `engine_log_probs` are those of the sampling distribution, which may differ through
        precision, stale weights, top-k or top-p. They weight each token, and never enter the clipped ratio.
        """
        if self.kl_coef and reference_log_probs is None:
            raise ValueError(f"kl_coef is {self.kl_coef}, but no reference_log_probs were given.")
        if advantages.shape == mask.shape[:-1]:
            advantages = advantages.unsqueeze(-1).expand_as(mask)
        old = (log_probs if old_log_probs is None else old_log_probs).detach()
        new, old, advantages = select(
            mask, log_probs=log_probs, old_log_probs=old, advantages=advantages.detach()
        )
        lengths = mask.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = new - old
        if self.ratio == "sequence":
            # The sequence's value with each token's own gradient, which also suits per-token advantages.
            log_ratio = log_ratio.detach().sum(-1, keepdim=True) / lengths + (new - new.detach())
        loss, clipped = self._surrogate(new, log_ratio, advantages)
        if engine_log_probs is not None:
            (sampled,) = select(mask, engine_log_probs=engine_log_probs)
            loss = loss * importance_ratio(old - sampled).clamp(max=self.max_correction)
        terms = {"clip_fraction": clipped}
        if reference_log_probs is not None:
            (reference,) = select(mask, reference_log_probs=reference_log_probs)
            terms["kl"] = kl_estimate(new, reference, self.kl_estimator)
            if self.kl_coef:
                loss = loss + self.kl_coef * terms["kl"]
        divisor = self.normalizer(mask) if normalizer is None else normalizer

        def average(term: Tensor) -> Tensor:
            term = torch.where(mask.bool(), term, 0.0)
            return normalized((term / lengths if self.average == "sequence" else term).sum(), divisor)

        total = average(loss)
        metrics = {name: average(term.detach()) for name, term in terms.items()}
        return LossOutput(total, {"policy_loss": total.detach(), **metrics})

    def _surrogate(self, log_probs: Tensor, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and 1 where its ratio is outside the clipping range."""
        ratio = importance_ratio(log_ratio.detach())
        held = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.surrogate == "cispo":
            loss = -held * advantages * log_probs
        else:
            loss = clipped_surrogate(log_ratio, advantages, clip=self.clip_low, clip_high=self.clip_high)
        return loss, (held != ratio).to(ratio.dtype)


def sft_loss(
    log_probs: Tensor,
    mask: Tensor,
    *,
    reference_log_probs: Tensor | None = None,
    kl_coef: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """Minus the sum of the `log_probs` in `mask`, over `normalizer`, which is by default their number.

    With `reference_log_probs`, `kl_coef` weights the k3 penalty for moving away from them.
    """
    if kl_coef and reference_log_probs is None:
        raise ValueError(f"kl_coef is {kl_coef}, but no reference_log_probs were given.")
    (log_probs,) = select(mask, log_probs=log_probs)
    tokens = mask.count_nonzero() if normalizer is None else normalizer
    loss = normalized(-log_probs.sum(), tokens)
    metrics = {"sft_loss": loss.detach()}
    if reference_log_probs is not None:
        (reference,) = select(mask, reference_log_probs=reference_log_probs)
        kl = normalized(kl_estimate(log_probs, reference).sum(), tokens)
        loss, metrics["kl"] = loss + kl_coef * kl, kl.detach()
    return LossOutput(loss, metrics)


def log_ratios(log_probs: Tensor, reference_log_probs: Tensor, mask: Tensor) -> Tensor:
    """How much likelier each sequence is than at the reference."""
    new, reference = select(mask, log_probs=log_probs, reference_log_probs=reference_log_probs.detach())
    return (new - reference).sum(-1)


def minor_sft_loss(
    log_probs: Tensor,
    reference_log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """Minor SFT (Xie et al., 2024): a sequence's weight fades as it becomes likelier than at the reference.

    `log_probs`, `reference_log_probs` and `mask` are `[sequence, token]`. The larger `beta`, the sooner it
    fades. `normalizer` is by default the number of sequences.
    """
    ratios, present = log_ratios(log_probs, reference_log_probs, mask), mask.any(-1)
    per_sequence = torch.where(present, -F.logsigmoid(beta * ratios), 0.0)
    loss = normalized(per_sequence.sum(), present.sum() if normalizer is None else normalizer)
    return LossOutput(loss, {"sft_loss": loss.detach()})
