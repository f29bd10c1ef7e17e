"""What a sweep found: a row for each run in results.csv, and a table over seeds."""

import csv
import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import unknown
from ..reporting.curves import as_text, bootstrap_interval, interquartile_mean
from .folder import flattened
from .job import Job

_TASK = ("env", "task", "dataset")


def status(job: Job) -> str:
    return "done" if job.done else "unfinished" if job.error is None else "failed"


def score(job: Job) -> float | None:
    """The metric of a job that is done."""
    result = job.result()
    return result["metrics"].get(job.metric) if result and job.done else None


def require_metric(jobs: Iterable[Job]) -> None:
    """Raises if runs are done, and none of them has the metric."""
    results = [(job.metric, result["metrics"]) for job in jobs if (result := job.result())]
    if results and not any(metric in metrics for metric, metrics in results):
        known = sorted({name for _, metrics in results for name in metrics})
        raise unknown("metric", results[0][0], known, f"The runs have {', '.join(known)}.")


def as_csv(jobs: Iterable[Job], more: Mapping[str, Mapping[str, Any]]) -> str:
    """`more` has further cells for a run, by its name. A metric that a setting's name hides gets `final_`."""
    parts = []
    for job in jobs:
        settings = flattened({"seed": 0} | job.settings)
        settings.pop("steps", None)
        metrics = (job.result() or {}).get("metrics", {})
        first = {name: metrics.get(name) for name in (job.metric, "steps", "train_seconds")}
        head = {"run": job.name, "status": status(job), **more.get(job.name, {}), "algorithm": job.algorithm}
        error = job.error if head["status"] == "failed" else None
        parts.append((head, settings | {"total_steps": job.total}, first | metrics, {"error": error}))
    given = {name for _, settings, _, _ in parts for name in settings}
    rows = [
        (head, settings, {"final_" * (name in given) + name: each for name, each in metrics.items()}, error)
        for head, settings, metrics, error in parts
    ]
    names = list(dict.fromkeys(name for kind in zip(*rows, strict=True) for part in kind for name in part))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))
    for row in rows:
        cells = {name: value for part in row for name, value in part.items()}
        writer.writerow(_cell(cells.get(name)) for name in names)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value
    return value if value is None or isinstance(value, int | float) else as_text(value)


def table(jobs: Sequence[Job], *, minimize: bool) -> str:
    """A line for the runs that differ only in their seed. Each task has its best first."""
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[json.dumps(dict(sorted(_shared(job).items())), default=str)].append(job)
    settings = [_shared(runs[0]) for runs in groups.values()]
    names = list(dict.fromkeys(itertools.chain(*settings)))
    varied = [name for name in names if len({as_text(each.get(name)) for each in settings}) > 1]
    tasks = [name for name in _TASK if name in names]
    shown = list(dict.fromkeys([*tasks, "algorithm", *varied]))
    lines = []
    for runs, values in zip(groups.values(), settings, strict=True):
        scores = np.array([value for job in runs if (value := score(job)) is not None], dtype=float)
        middle = float(interquartile_mean(scores)) if len(scores) else None
        counted = str(len(scores)) + f" of {len(runs)}" * (len(scores) < len(runs))
        interval = " to ".join(map(number, bootstrap_interval(scores))) if len(scores) > 1 else "-"
        cells = [as_text(values[name]) if name in values else "-" for name in shown]
        rank = np.inf if middle is None else middle if minimize else -middle
        lines.append(((cells[: len(tasks)], rank), [*cells, counted, number(middle), interval]))
    heading = [*shown, "runs", f"{jobs[0].metric} (IQM)", "95% interval"]
    return aligned([heading, *(cells for _, cells in sorted(lines, key=lambda line: line[0]))])


def _shared(job: Job) -> dict[str, Any]:
    values = {"algorithm": job.algorithm} | flattened(job.settings)
    return {name: value for name, value in values.items() if name != "seed"}


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
