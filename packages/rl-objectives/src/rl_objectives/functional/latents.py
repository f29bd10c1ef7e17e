"""DreamerV3's transformations (Hafner et al., 2023), which free its losses from the scale of a task."""

import torch
from torch import Tensor

from ..shapes import require_same_shape


def symlog(x: Tensor) -> Tensor:
    """`sign(x) * log(1 + |x|)`, which is about `x` near 0 and logarithmic far from it."""
    # Not `x.sign()`, which is 0 at 0 and would give a slope of 0 there.
    sign = torch.ones_like(x).copysign(x.detach())
    return sign * (sign * x).log1p()


def symexp(x: Tensor) -> Tensor:
    """`sign(x) * (exp(|x|) - 1)`, the inverse of `symlog`."""
    sign = torch.ones_like(x).copysign(x.detach())
    return sign * (sign * x).expm1()


def uniform_mix(logits: Tensor, share: float = 0.01) -> Tensor:
    """The probabilities of `logits` along the last dimension, with `share` of the mass spread evenly."""
    return logits.softmax(-1) * (1 - share) + share / logits.shape[-1]


def balanced_kl(posterior: Tensor, prior: Tensor, *, free_nats: float = 1.0) -> tuple[Tensor, Tensor]:
    """KL(posterior, prior) of `[..., groups, classes]` probabilities, twice over.

    The first trains only the prior and the second only the posterior. Neither falls below `free_nats`.
    """
    require_same_shape(posterior=posterior, prior=prior)
    log_posterior, log_prior = posterior.log(), prior.log()
    dynamics = (posterior.detach() * (log_posterior.detach() - log_prior)).sum((-2, -1))
    representation = (posterior * (log_posterior - log_prior.detach())).sum((-2, -1))
    return dynamics.clamp(min=free_nats), representation.clamp(min=free_nats)
