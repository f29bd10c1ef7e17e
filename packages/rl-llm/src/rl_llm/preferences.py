"""Losses on preferences: a chosen and a rejected reply, or one reply that is labelled good or bad.

Like those of `losses`, each is a sum divided by a `normalizer`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_objectives.losses import LossOutput

from .losses import log_ratios, normalized, select


def preference_loss(
    scores: Tensor,
    *,
    label_smoothing: float = 0.0,
    center_coef: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """The Bradley-Terry loss on `[pair, 2]` `scores`, the chosen one first.

    `label_smoothing` is the chance that a preference is wrong. `center_coef` pulls each pair's sum to 0.
    `normalizer` is by default the number of pairs.
    """
    if scores.ndim != 2 or scores.shape[1] != 2:
        raise ValueError(f"scores has shape {list(scores.shape)}, but needs [pair, 2].")
    margin = scores[:, 0] - scores[:, 1]
    losses = _logistic(margin, label_smoothing) + center_coef * scores.sum(-1).square()
    return _output(losses, margin, normalizer)


def dpo_loss(
    log_probs: Tensor,
    reference_log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """The loss of direct preference optimisation (Rafailov et al., 2023).

    `log_probs`, `reference_log_probs` and `mask` are `[pair, 2, token]`, the chosen one first. `beta` scales
    the log-ratios, and `label_smoothing` is the chance that a preference is wrong. `normalizer` is by default
    the number of pairs.
    """
    _require_pairs(mask)
    scores = beta * log_ratios(log_probs, reference_log_probs, mask)
    return preference_loss(scores, label_smoothing=label_smoothing, normalizer=normalizer)


def ipo_loss(
    log_probs: Tensor,
    reference_log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """IPO (Azar et al., 2024): the margin of the log-ratios for each token is drawn to 1 / (2 `beta`).

    `log_probs`, `reference_log_probs`, `mask` and `normalizer` are as in `dpo_loss`.
    """
    _require_pairs(mask)
    chosen, rejected = (log_ratios(log_probs, reference_log_probs, mask) / _lengths(mask)).unbind(1)
    return _output((chosen - rejected - 1 / (2 * beta)).square(), chosen - rejected, normalizer)


def simpo_loss(
    log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 2.0,
    margin: float = 0.5,
    label_smoothing: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """SimPO (Meng et al., 2024): `beta` times the mean log-probability must lead by `margin`.

    `log_probs`, `mask`, `label_smoothing` and `normalizer` are as in `dpo_loss`. There is no reference.
    """
    chosen, rejected = (beta * _means(log_probs, mask)).unbind(1)
    return _output(_logistic(chosen - rejected - margin, label_smoothing), chosen - rejected, normalizer)


def orpo_loss(
    log_probs: Tensor, mask: Tensor, *, beta: float = 0.1, normalizer: Tensor | float | None = None
) -> LossOutput:
    """ORPO's term for the odds ratio, times `beta` (Hong et al., 2024). Add `sft_loss` of the chosen replies.

    `log_probs`, `mask` and `normalizer` are as in `dpo_loss`. There is no reference.
    """
    means = _means(log_probs, mask).clamp(max=-1e-7)  # a reply that is certain has infinite odds
    chosen, rejected = (means - (-means.expm1()).log()).unbind(1)
    return _output(beta * _logistic(chosen - rejected, 0.0), chosen - rejected, normalizer)


def kto_loss(
    log_probs: Tensor,
    reference_log_probs: Tensor,
    mask: Tensor,
    desirable: Tensor,
    kl: Tensor | float,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """KTO (Ethayarajh et al., 2024): a reply's log-ratio should exceed `kl` only if it is `desirable`.

    `log_probs`, `reference_log_probs` and `mask` are `[sequence, token]`, and `desirable` is `[sequence]`.
    `kl` is the divergence from the reference, taken as a constant. `beta` scales the log-ratios, and
    `desirable_weight` and `undesirable_weight` the two kinds. `normalizer` is by default their number.
    """
    gain = beta * (log_ratios(log_probs, reference_log_probs, mask) - kl)
    margin = torch.where(desirable, gain, -gain)
    weights = torch.where(desirable, desirable_weight, undesirable_weight)
    return _output(weights * torch.sigmoid(-margin), margin, normalizer)


def _require_pairs(mask: Tensor) -> None:
    if mask.ndim != 3 or mask.shape[1] != 2:
        raise ValueError(f"mask has shape {list(mask.shape)}, but needs [pair, 2, token].")


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(-1).clamp(min=1)


def _means(log_probs: Tensor, mask: Tensor) -> Tensor:
    _require_pairs(mask)
    return select(mask, log_probs=log_probs)[0].sum(-1) / _lengths(mask)


def _logistic(margin: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def _output(losses: Tensor, margin: Tensor, normalizer: Tensor | float | None) -> LossOutput:
    count = len(losses) if normalizer is None else normalizer
    terms = {"preference_loss": losses, "margin": margin, "accuracy": margin > 0}
    metrics = {name: normalized(term.detach().sum(), count) for name, term in terms.items()}
    return LossOutput(normalized(losses.sum(), count), metrics)
