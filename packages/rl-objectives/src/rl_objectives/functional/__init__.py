"""The mathematics of the losses, as pure functions of tensors. All take batches.

The returns and advantages share their arguments. `reward` is what each step earned, and `value` and
`next_value` are the critic's estimates before and after it. `terminated` stops bootstrapping. `truncated` and
the last step stop the trace, and bootstrap from `next_value`. Steps where `mask` is false may hold anything:
they give 0, and end the trace before them. These tensors and the results all have one shape, with time as the
last dimension. `gamma` is the discount, and `lmbda` the decay of the trace.
"""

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
