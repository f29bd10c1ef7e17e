"""The mathematics as pure functions: batched, unreduced and free of data-dependent branches."""

from ..shapes import require_same_shape
from .latents import balanced_kl, symexp, symlog, uniform_mix
from .off_policy import importance_sampling
from .policy import (
    clipped_surrogate,
    group_advantage,
    importance_ratio,
    kl_surrogate,
    sampled_kl,
    standardize,
)
from .returns import gae, retrace, reverse_scan, reward_to_go, td_lambda, td_one, td_target, vtrace
from .values import (
    categorical_mean,
    categorical_projection,
    categorical_support,
    clipped_value_loss,
    expectile_loss,
    greedy,
    quantile_loss,
)

__all__ = [
    "balanced_kl",
    "categorical_mean",
    "categorical_projection",
    "categorical_support",
    "clipped_surrogate",
    "clipped_value_loss",
    "expectile_loss",
    "gae",
    "greedy",
    "group_advantage",
    "importance_ratio",
    "importance_sampling",
    "kl_surrogate",
    "quantile_loss",
    "require_same_shape",
    "retrace",
    "reverse_scan",
    "reward_to_go",
    "sampled_kl",
    "standardize",
    "symexp",
    "symlog",
    "td_lambda",
    "td_one",
    "td_target",
    "uniform_mix",
    "vtrace",
]
