"""The n-step return, for every place that forms one."""

import torch
from torch import Tensor


def n_step_return(
    rewards: Tensor, steps: Tensor, terminated: Tensor, *, gamma: float
) -> tuple[Tensor, Tensor]:
    """The discounted sum of each window's rewards, and the factor for the value after it, as `NStep` gives.

    Args:
        rewards: `[*batch, n]`, followed by any dimensions of one reward.
        steps: how many rewards of each window count, `[*batch]`. The others may hold anything.
        terminated: whether the last step that counts ends its episode, which makes the factor 0.
        gamma: the discount.
    """
    time, real = steps.ndim, torch.promote_types(rewards.dtype, torch.float32)
    ahead = torch.arange(rewards.shape[time], device=rewards.device)
    powers = (gamma ** ahead.to(real)).view(-1, *[1] * (rewards.ndim - time - 1))
    total = torch.where(fit(ahead < steps.unsqueeze(-1), rewards), rewards * powers, 0).sum(time)
    discount = torch.where(terminated, 0, fit(gamma ** steps.to(real), terminated))
    return total.to(rewards.dtype) if rewards.is_floating_point() else total, discount


def fit(value: Tensor, like: Tensor) -> Tensor:
    """Adds trailing dimensions, so that it broadcasts over the rest of `like`."""
    return value if value.ndim == like.ndim else value.view(value.shape + (1,) * (like.ndim - value.ndim))
