"""Policy-gradient surrogates, and the baselines that centre their advantages."""

import torch
from torch import Tensor

from ..shapes import require_same_shape

# exp overflows float32 at 89, and an infinite ratio makes even a clipped step's gradient NaN.
_MAX_LOG_RATIO = 20.0


def importance_ratio(log_ratio: Tensor) -> Tensor:
    """`exp(log_ratio)`, held below e^20 so that it and its gradient stay finite."""
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, *, clip: float = 0.2, clip_high: float | None = None
) -> Tensor:
    """PPO's clipped loss for each step (Schulman et al., 2017).

    `log_ratio` is each action's log-probability under the new policy less that under the old, and `advantage`
    has the same shape. The ratio is clipped to between `1 - clip` and `1 + clip`, or up to `1 + clip_high` if
    that is given.
    """
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    ratio, cost = importance_ratio(log_ratio), -advantage
    fixed = ratio.detach()
    clipped = fixed.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return torch.where(cost * clipped > cost * fixed, clipped, ratio) * cost


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(q || p) for each sample of q.

    `log_ratio` is `log p - log q` at those samples. Take the mean of the result.
    """
    log_ratio = log_ratio.clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def kl_surrogate(log_ratio: Tensor, advantage: Tensor, *, coef: float | Tensor) -> Tensor:
    """PPO's loss for each step, with `coef` times KL(old || new) as a penalty in place of clipping.

    `log_ratio` and `advantage` are as in `clipped_surrogate`.
    """
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    return coef * sampled_kl(log_ratio) - importance_ratio(log_ratio) * advantage


def standardize(value: Tensor, mask: Tensor | None = None, *, eps: float = 1e-8) -> Tensor:
    """`value` less its mean, divided by its sample deviation plus `eps`.

    Only elements where `mask` is true count. The others give 0, and so does a lone element.
    """
    if mask is None:
        deviation, mean = torch.std_mean(value, correction=1 if value.numel() > 1 else 0)
        return (value - mean) / (deviation + eps)
    require_same_shape(value=value, mask=mask)
    count = mask.sum()
    mean = torch.where(mask, value, 0.0).sum() / count.clamp(min=1)
    centred = torch.where(mask, value - mean, 0.0)
    return centred / ((centred.square().sum() / (count - 1).clamp(min=1)).sqrt() + eps)


def group_advantage(
    rewards: Tensor, *, scale: bool = True, leave_one_out: bool = False, eps: float = 1e-6
) -> Tensor:
    """Standardises `[prompt, sample]` rewards within each prompt (GRPO; Shao et al., 2024).

    A NaN or infinite reward is missing: it is left out of its group and gets advantage 0. `scale=False` only
    subtracts the mean (Dr. GRPO); `leave_one_out` takes the mean of the others (RLOO).

    Returns advantages in the shape of `rewards`. `eps` is added to the deviation before dividing.
    """
    if rewards.ndim == 0 or rewards.shape[-1] == 0:
        raise ValueError(f"rewards has shape {list(rewards.shape)}, but needs [prompt, sample].")
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    valid = rewards.isfinite()
    count = valid.sum(-1, keepdim=True)
    others = (count - 1).clamp(min=1)
    # Measured from the group's best, equal rewards are exactly 0, and no rounding error gets scaled up.
    best = torch.where(valid, rewards, -torch.inf).amax(-1, keepdim=True)
    shifted = torch.where(valid, rewards - best, 0.0)
    centred = torch.where(valid, shifted - shifted.sum(-1, keepdim=True) / count.clamp(min=1), 0.0)
    advantage = centred * count / others if leave_one_out else centred
    if scale:
        return advantage / ((centred.square().sum(-1, keepdim=True) / others).sqrt() + eps)
    return advantage
