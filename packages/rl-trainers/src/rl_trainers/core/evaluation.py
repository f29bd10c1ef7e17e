"""What an evaluation found, and its numbers for a row of metrics.csv."""

import statistics
from collections.abc import Sequence

import numpy as np

from rl_collectors import Evaluation


class Returns(list[float]):
    """The return of each episode, with what else is known of the episodes."""

    def __init__(self, parts: Sequence[Evaluation] = ()) -> None:
        super().__init__(value for part in parts for value in part.returns)
        self.lengths = [length for part in parts for length in part.lengths]
        self.cut = sum(part.cut for part in parts)
        """How many episodes were stopped at `eval_max_steps`."""
        names = dict.fromkeys(name for part in parts for name in part.tracked)
        given = {name: [x for part in parts for x in part.tracked.get(name, ())] for name in names}
        self.tracked = {name: float(np.nanmean(values)) for name, values in given.items()}
        """Each measure's mean over the episodes that gave it."""


def summarize(returns: Sequence[float]) -> dict[str, float]:
    """An algorithm of the user's may give a plain list, which has only a mean and a spread."""
    with np.errstate(all="ignore"):
        metrics = {"eval_return": _mean(returns), "eval_return_std": float(np.std(returns))}
    if isinstance(returns, Returns):
        metrics |= {"eval_length": float(np.mean(returns.lengths)), "eval_cut": returns.cut}
        metrics |= {f"eval/{name}": value for name, value in returns.tracked.items()}
    return metrics


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if np.isfinite(values).all() else float(np.mean(values))
