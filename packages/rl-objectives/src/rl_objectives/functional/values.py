"""Regression losses for values and for distributions of returns, and the greedy choice among values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..shapes import require_same_shape


def greedy(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The index of the highest of `values` along the last dimension, among those where `mask` is true."""
    if mask is not None:
        require_same_shape(values=values, action_mask=mask)
        values = torch.where(mask, values, -torch.inf)
    return values.argmax(-1)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, *, clip: float) -> Tensor:
    """PPO's clipped value loss for each step.

    It is the larger of two squared errors to `target`: that of `value`, and that of `value` held within
    `clip` of `old_value`.
    """
    require_same_shape(value=value, old_value=old_value, target=target)
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (held - target).square())


def expectile_loss(prediction: Tensor, target: Tensor, *, expectile: float) -> Tensor:
    """The squared error of each `prediction`, weighted by `expectile` where `target` is higher.

    Where the target is lower, the weight is `1 - expectile`.
    """
    require_same_shape(prediction=prediction, target=target)
    error = target - prediction
    return torch.where(error > 0, expectile * error, (1 - expectile) * error) * error


def quantile_loss(quantiles: Tensor, targets: Tensor, *, kappa: float = 1.0) -> Tensor:
    """The quantile Huber loss (Dabney et al., 2018) of `[..., n]` `quantiles` against `[..., m]` `targets`.

    The quantiles sit at (i + 0.5) / n. Returns `[...]`, the mean over all pairs. Errors below `kappa` count
    quadratically, so `kappa=0` gives the pinball loss.
    """
    if quantiles.shape[:-1] != targets.shape[:-1]:
        raise ValueError(
            f"quantiles has shape {list(quantiles.shape)} and targets {list(targets.shape)}, "
            "but only their last dimensions may differ."
        )
    n, dtype = quantiles.shape[-1], torch.promote_types(quantiles.dtype, targets.dtype)
    quantiles, targets = quantiles.to(dtype), targets.to(dtype)
    level = (torch.arange(n, dtype=dtype, device=quantiles.device).unsqueeze(-1) + 0.5) / n
    quantiles, targets = torch.broadcast_tensors(quantiles.unsqueeze(-1), targets.unsqueeze(-2))
    weight = torch.where(targets < quantiles, 1 - level, level)
    return (weight * F.smooth_l1_loss(quantiles, targets, reduction="none", beta=kappa)).mean((-2, -1))


def categorical_support(like: Tensor, v_min: float, v_max: float) -> Tensor:
    """Evenly spaced atoms from `v_min` to `v_max`, one for each entry of the last dimension of `like`."""
    if like.shape[-1] < 2 or v_min >= v_max:
        raise ValueError(
            f"Found {like.shape[-1]} atoms from {v_min} to {v_max}, but need at least 2 and v_min < v_max."
        )
    return torch.linspace(v_min, v_max, like.shape[-1], dtype=like.dtype, device=like.device)


def categorical_mean(logits: Tensor, v_min: float, v_max: float) -> Tensor:
    """The expected return `[...]` of `[..., atoms]` `logits` over even atoms from `v_min` to `v_max`."""
    return logits.softmax(-1) @ categorical_support(logits, v_min, v_max)


def categorical_projection(atoms: Tensor, probs: Tensor, v_min: float, v_max: float) -> Tensor:
    """Projects a distribution onto evenly spaced atoms from `v_min` to `v_max` (Bellemare et al., 2017).

    `probs` is the mass at the places `atoms`, both `[..., n]`. Each mass is split between its two neighbours
    among n even atoms. Returns their probabilities, `[..., n]`.
    """
    require_same_shape(atoms=atoms, probs=probs)
    last = atoms.shape[-1] - 1
    position = ((atoms - v_min) * (last / (v_max - v_min))).clamp(0, last)
    # Clamped as an integer, so that a NaN atom gives NaN mass instead of an index out of range.
    lower = position.long().clamp(0, last - 1)
    upper_mass = probs * (position - lower)
    projected = torch.zeros_like(upper_mass).scatter_add(-1, lower, probs - upper_mass)
    return projected.scatter_add(-1, lower + 1, upper_mass)
