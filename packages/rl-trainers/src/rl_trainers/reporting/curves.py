"""Learning curves over seeds: the interquartile mean with a bootstrap interval (Agarwal et al., 2021)."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import RunError, unknown
from .records import Record

RESAMPLES = 2000
INCIDENTAL = {
    *("seed", "steps", "target_return", "device", "env_device", "buffer_device", "threads", "restarts"),
    *("log_every", "loggers", "logger_options", "checkpoint_seconds", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "eval_video"),
}
"""Settings in which runs may differ and still repeat one experiment."""


@dataclass(frozen=True)
class Curve:
    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int
    longest: float
    """Where the longest run ends. The curve ends with the shortest, so that every point counts every run."""


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its lowest and highest quarter, rounded down."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """The ends of a 95% interval for the interquartile mean of one value for each run."""
    drawn = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    return np.percentile(interquartile_mean(values[drawn]), [2.5, 97.5])


def summarise(series: Sequence[Sequence[np.ndarray]], points: int) -> Curve | None:
    """One curve of at most `points` points from each run's x and y. None if they share no stretch of x."""
    start, end = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    if start > end:
        return None
    rows = max(int(np.sum((start <= x) & (x <= end))) for x, _ in series)
    grid = np.unique(np.linspace(start, end, min(points, max(rows, 2))))
    values = np.stack([_on_grid(x, y, grid) for x, y in series], -1)
    low, high = np.transpose([bootstrap_interval(at) for at in values])
    return Curve(grid, interquartile_mean(values), low, high, len(series), max(x[-1] for x, _ in series))


def _on_grid(x: np.ndarray, y: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Rows that are nearest to one point are averaged, and straight lines join those averages."""
    if len(grid) > 1:
        _, nearest, counts = np.unique(
            np.round((x - grid[0]) / (grid[1] - grid[0])), return_inverse=True, return_counts=True
        )
        x, y = np.bincount(nearest, x) / counts, np.bincount(nearest, y) / counts
    return np.interp(grid, x, y)


def experiments(records: Sequence[Record], by: Sequence[str] | None) -> dict[str, dict[str, list[Record]]]:
    """The runs of each task, under labels that name the algorithm and the settings that tell them apart."""
    known = list(dict.fromkeys(name for record in records for name in record.settings))
    for name in by or ():
        if name not in known:
            raise unknown("setting", name, known, "--by takes keys of the runs' config.yaml.")
    names = [name for name in known if name not in INCIDENTAL] if by is None else by
    tasks: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        tasks[_task(record)][str(record.settings.get("algorithm"))].append(record)
    labelled: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for task, algorithms in tasks.items():
        for algorithm, runs in algorithms.items():
            # A setting that older runs lack does not set them apart.
            values = {name: {as_text(r.settings[name]) for r in runs if name in r.settings} for name in names}
            for run in runs:
                differing = [name for name in names if len(values[name]) > 1 and name in run.settings]
                words = [f"{name}={as_text(run.settings[name])}" for name in differing]
                labelled[task][" ".join([algorithm, *words])].append(run)
    return labelled


def curve_of(runs: Sequence[Record], x: str, y: str, points: int) -> Curve | None:
    """None if no run has the column `y`. Leaving out only some runs would bias the curve, so that raises."""
    series = [run.series(x, y) for run in runs]
    empty = [run.path for run, (values, _) in zip(runs, series, strict=True) if not len(values)]
    if len(empty) == len(runs):
        return None
    if empty:
        raise RunError(f"{empty[0]} has logged no {y}, unlike other runs of its settings. Leave it out.")
    if (curve := summarise(series, points)) is None:
        shortest = min(zip(runs, series, strict=True), key=lambda pair: pair[1][0][-1])[0]
        raise RunError(f"{shortest.path} ends before another run of its settings logs {y}. Leave it out.")
    return curve


def _task(record: Record) -> str:
    return str(next(filter(None, map(record.settings.get, ("env", "task", "dataset"))), ""))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
