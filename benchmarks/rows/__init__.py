"""The rows of `benchmarks/learn.py`. Each module here lists one family's as `ROWS`."""

import csv
import statistics
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any


def mean_return(row: "Row", seed: int, folder: Path) -> float:
    """Trains in `folder`, and evaluates without exploration."""
    import rl_trainers

    settings = {"env": row.env, "steps": row.steps, "seed": seed, **row.settings}
    trainer = rl_trainers.train(row.algorithm, out=folder, quiet=True, **settings)
    return statistics.fmean(trainer.evaluate(row.episodes))


def random_return(row: "Row", seed: int, folder: Path) -> float:
    import rl_envs
    from rl_collectors import evaluate

    with rl_envs.make(row.env, num_envs=row.episodes, **row.settings.get("env_options", {})) as env:
        return evaluate(env, None, row.episodes, seed).mean_return


def logged(folder: Path, column: str, after: float = 0) -> dict[int, float]:
    """A column of the run's metrics.csv by the step, where it has a value past the step `after`."""
    with (folder / "metrics.csv").open() as file:
        filled = [each for each in csv.DictReader(file) if each.get(column)]
    return {int(each["steps"]): float(each[column]) for each in filled if int(each["steps"]) > after}


@dataclass(frozen=True)
class Row:
    """The median of `measure` over the seeds must reach `target`. For a control it must stay below.

    A target that is a row stands for that row's median, and such a row has no target itself.
    """

    algorithm: str
    env: str
    steps: int
    target: "float | Row | None"
    settings: dict[str, Any] = field(default_factory=dict)
    variant: str = ""
    control: bool = False
    _: KW_ONLY
    seeds: int = 3
    first_seed: int = 101
    """Settings are tuned on seeds below 100."""
    episodes: int = 20
    measure: Callable[["Row", int, Path], float] = mean_return
    """Gets a folder that does not exist yet. What rows share, such as a dataset, may go beside it."""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.algorithm, self.env, self.variant]))

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)
