"""What one policy would have earned, from another policy's episodes."""

import math

import torch
from torch import Tensor

from ..shapes import require_same_shape


def importance_sampling(
    reward: Tensor,
    log_ratio: Tensor,
    gamma: float = 1.0,
    *,
    mask: Tensor | None = None,
    per_decision: bool = True,
    weighted: bool = True,
) -> Tensor:
    """Each episode's estimate of the target's discounted return (Precup et al., 2000). Take their mean.

    Arguments are whole episodes `[..., episode, time]`, and `log_ratio` is the target's log-probability of
    each action less the behaviour's. `per_decision` weights a reward only by the actions up to it. `weighted`
    divides the weights by their mean over the episodes, which adds bias and removes much variance.

    `mask` is false on the padding after an episode's end. Returns `[..., episode]`, discounted by `gamma`.
    """
    require_same_shape(reward=reward, log_ratio=log_ratio, mask=mask)
    if reward.ndim < 2:
        raise ValueError(f"reward has shape {list(reward.shape)}, but needs [episode, time].")
    if mask is not None:
        # An episode that is over keeps its weight and earns nothing, so it still counts in the mean.
        reward, log_ratio = torch.where(mask, reward, 0.0), torch.where(mask, log_ratio, 0.0)
    log_weight = log_ratio.cumsum(-1) if per_decision else log_ratio.sum(-1, keepdim=True)
    if weighted:
        mean = log_weight.logsumexp(-2, keepdim=True) - math.log(reward.shape[-2])
        log_weight = torch.where(mean.isneginf(), log_weight, log_weight - mean)
    discount = gamma ** torch.arange(reward.shape[-1], dtype=reward.dtype, device=reward.device)
    return (log_weight.exp() * discount * reward).sum(-1)
