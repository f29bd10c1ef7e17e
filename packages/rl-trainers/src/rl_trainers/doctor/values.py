"""Whether a run's value estimates are larger than any return that its rewards can add up to."""

from typing import Any

import numpy as np

from ..reporting.records import Record
from .findings import Finding
from .on_policy import Rehearsal

CHECK = "values"
MARGIN = 3.0
NORMALISED_RETURN = 10.0
"""Normalised rewards give returns of a few deviations."""


def check(agent: Any, record: Record, largest_reward: float, rehearsal: Rehearsal | None) -> Finding:
    config = agent.config
    fix = "Try a lower lr, a max_grad_norm" + ", a lower tau" * hasattr(config, "tau") + " or a lower gamma."
    sizes = [abs(values[-1]) for values in _logged(record, "q", "value")]
    if rehearsal is not None:
        # metrics.csv may go on after the last checkpoint, and a critic's error is a floor for what it saw.
        errors = _logged(record, "critic_loss") if config.value_coef else []
        sizes += [rehearsal.largest_value, *(np.sqrt(loss[-1] / config.value_coef) for loss in errors)]
    if not sizes:
        return Finding(CHECK, "skipped", "This run has logged no value estimate.")
    size, bound = max(sizes), _largest_return(config, record, largest_reward)
    found = f"Value estimates reach {size:,.3g} in size, and the rewards allow returns of about {bound:,.3g}."
    if size <= MARGIN * bound:
        return Finding(CHECK, "ok", found)
    return Finding(CHECK, "problem", f"The values are exploding. {found} {fix}")


def _largest_return(config: Any, record: Record, reward: float) -> float:
    """Generous: it has to hold for rewards that the doctor's short play did not meet."""
    if getattr(config, "normalize_rewards", False):
        return NORMALISED_RETURN

    def largest(*names: str) -> float:
        return max((np.abs(values).max() for values in _logged(record, *names)), default=0.0)

    scale, shift = getattr(config, "reward_scale", 1.0), abs(getattr(config, "reward_shift", 0.0))
    # The entropy's weight may itself have exploded, so its first value stands in.
    bonus = getattr(config, "alpha", 0.0) * largest("entropy") + 3 * config.curiosity
    horizon = 1 / (1 - config.gamma) if config.gamma < 1 else largest("length") or 1000.0
    return max((reward * scale + shift + bonus) * horizon, largest("return", "eval_return") * scale, 1.0)


def _logged(record: Record, *names: str) -> list[np.ndarray]:
    """Those columns, also of each of several agents."""
    columns = (record.series(name)[0] for name in record.columns if name.rpartition("/")[2] in names)
    return [values for values in columns if len(values)]
