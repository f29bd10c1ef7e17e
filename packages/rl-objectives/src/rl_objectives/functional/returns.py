"""Returns and advantages. Time is the last dimension, and all tensor arguments have the same shape.

`terminated` stops bootstrapping. `truncated` and the last step stop the trace and bootstrap from
`next_value`. Steps where `mask` is false may hold anything: they give 0 and end the trace before them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..shapes import require_same_shape


def reverse_scan(term: Tensor, decay: Tensor) -> Tensor:
    """Solves `y[t] = term[t] + decay[t] * y[t + 1]` along the last dimension, with 0 after the end.

    Each pass doubles the span that every step has summed, so there are log2(time) passes.
    """
    require_same_shape(term=term, decay=decay)
    if term.ndim == 0:
        raise ValueError("Found tensors of shape [], but returns need time as the last dimension.")
    total = term.clone()
    if _is_small_and_plain(term) and _is_small_and_plain(decay):
        # At this size a pass is all dispatch, which costs NumPy a fraction of what it costs torch.
        with np.errstate(all="ignore"):
            _accumulate(total.numpy(), decay.numpy(), save=False)
    else:
        _accumulate(total, decay, save=decay.requires_grad)
    return total


def _is_small_and_plain(x: Tensor) -> bool:
    """Whether NumPy may work on the memory of `x`: no compiler, tracer or transform is watching it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    plain = type(x) is Tensor and x.is_cpu and not x.requires_grad and not is_in_torch_dispatch_mode()
    return plain and x.dtype in (torch.float32, torch.float64) and x.numel() <= 16_384


def _accumulate(total: Any, decay: Any, *, save: bool) -> None:
    """The scan, in place on a tensor or an array. `save` copies what the gradient of `decay` needs."""
    span, time, decay = 1, total.shape[-1], decay[..., :-1]
    while span < time:
        earlier, later = total[..., :-span], total[..., span:]
        earlier += decay * (later.clone() if save else later)
        if 2 * span < time:
            decay = decay[..., :-span] * decay[..., span:]
        span *= 2


def _trace(
    term: Tensor, decay: Tensor | float, terminated: Tensor, truncated: Tensor, mask: Tensor | None
) -> Tensor:
    """Sums `term` backwards in time within each episode."""
    require_same_shape(reward=term, terminated=terminated, truncated=truncated, mask=mask)
    stop = torch.logical_or(terminated, truncated)
    if mask is not None:
        term, stop = torch.where(mask, term, 0.0), stop | ~mask
    if isinstance(decay, Tensor):
        return reverse_scan(term, torch.where(stop, 0.0, decay))
    return reverse_scan(term, (~stop).to(term.dtype) * decay)


def _valid(value: Tensor, mask: Tensor | None) -> Tensor:
    return value if mask is None else torch.where(mask, value, 0.0)


def _shift(value: Tensor) -> Tensor:
    """The following step's value, and 0 at the last step."""
    return torch.nn.functional.pad(value[..., 1:], (0, 1))


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, *, gamma: float | Tensor) -> Tensor:
    """TD(0): each step's `reward` plus `gamma` times `next_value`, or the reward alone where `terminated`.

    A truncated step still bootstraps. The tensors have one shape, which need not include time.
    """
    require_same_shape(reward=reward, next_value=next_value, terminated=terminated)
    if isinstance(gamma, Tensor) and gamma.ndim:
        require_same_shape(reward=reward, gamma=gamma)
    # Select instead of multiplying: a terminal observation may give a NaN value.
    return reward + gamma * torch.where(terminated.bool(), 0.0, next_value)


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 0.95,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016). Returns the advantage and the value target.

    `lmbda` moves from one-step errors at 0 to whole returns at 1. The target is the advantage plus `value`.
    """
    require_same_shape(reward=reward, value=value)
    error = td_target(reward, next_value, terminated, gamma=gamma) - value
    advantage = _trace(error, gamma * lmbda, terminated, truncated, mask)
    return advantage, _valid(advantage + value, mask)


def td_lambda(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 0.95,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Each step's lambda-return (Sutton, 1988), from the one-step return at `lmbda=0` to `td_one` at 1.

    `gamma` may be a tensor with a discount for each step.
    """
    require_same_shape(reward=reward, terminated=terminated, truncated=truncated, mask=mask)
    target = td_target(reward, next_value, terminated, gamma=gamma)
    followed = _shift(torch.ones_like(reward, dtype=torch.bool) if mask is None else mask)
    goes_on = followed & ~torch.logical_or(terminated, truncated)
    # Where the trace goes on, the next return takes the place of a share `lmbda` of the next value.
    term = target - gamma * lmbda * torch.where(goes_on, next_value, 0.0)
    return _trace(term, gamma * lmbda, terminated, truncated, mask)


def td_one(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor = 0.99,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """TD(1): each step's discounted rewards to come, plus `next_value` where an episode is cut short."""
    return td_lambda(reward, next_value, terminated, truncated, gamma, 1.0, mask=mask)


def reward_to_go(
    reward: Tensor, terminated: Tensor, truncated: Tensor, gamma: float = 1.0, *, mask: Tensor | None = None
) -> Tensor:
    """For each step, the discounted sum of its episode's remaining rewards, without any bootstrap."""
    return _trace(
        reward if reward.is_floating_point() else reward.float(), gamma, terminated, truncated, mask
    )


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_ratio: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 1.0,
    *,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018). Returns the importance-weighted advantage and the value target.

    `log_ratio` is the action's log-probability under the learner less that under the behaviour policy. The
    ratio is capped at `max_rho` where it weights a step's error, and at `max_c` where it continues the trace.
    """
    require_same_shape(reward=reward, value=value, log_ratio=log_ratio)
    ratio = log_ratio.detach().exp()
    rho = ratio.clamp(max=max_rho)
    error = td_target(reward, next_value, terminated, gamma=gamma) - value
    correction = _trace(rho * error, gamma * lmbda * ratio.clamp(max=max_c), terminated, truncated, mask)
    later = torch.where(torch.logical_or(terminated, truncated), 0.0, _shift(correction))
    return _valid(rho * (error + gamma * later), mask), _valid(value + correction, mask)


def retrace(
    reward: Tensor,
    action_value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_ratio: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 1.0,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """The Retrace target for `action_value` (Munos et al., 2016).

    `next_value` is the learner's expected action value in the next state; `log_ratio` is as in `vtrace`.
    """
    require_same_shape(reward=reward, action_value=action_value, log_ratio=log_ratio, mask=mask)
    error = td_target(reward, next_value, terminated, gamma=gamma) - action_value
    next_c = _shift(_valid(log_ratio.detach().exp().clamp(max=1.0), mask))
    return _valid(action_value + _trace(error, gamma * lmbda * next_c, terminated, truncated, mask), mask)
