"""`rl plot`."""

import argparse
from pathlib import Path

from ..errors import RunError, unknown
from ..reporting.extras import require
from ..reporting.files import PICTURES, file_kind, replacing
from .arguments import add_no_code, check_no_code, count

AXES = ("steps", "train_seconds", "updates", "episodes")
MOST_RUNS = 2000
MOST_POINTS = 2000


def plot(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="A run folder, or a folder that holds runs.")
    add("--out", metavar="FILE", type=Path, default="curves.png", help="PNG or SVG. (default: curves.png)")
    add("--metric", metavar="COLUMN", nargs="+", help="Of metrics.csv. (default: return, else eval_return)")
    add("--x", choices=AXES, default="steps", help="The horizontal axis. (default: steps)")
    add("--by", metavar="SETTING", nargs="*", help="Only these settings tell curves apart. (default: all)")
    add("--points", type=count, default=100, metavar="N", help="Fewer give a smoother curve. (default: 100)")
    add("--title", help="A line above the picture.")
    add_no_code(parser)
    options = parser.parse_args(arguments)
    file_kind(options.out, PICTURES)
    if not 2 <= options.points <= MOST_POINTS:
        raise RunError(f"--points is {options.points}, but should lie between 2 and {MOST_POINTS:,}.")
    require("rl plot", "matplotlib")

    from ..reporting.curves import curve_of, experiments
    from ..reporting.figure import MOST_CURVES, MOST_PANELS, Panel, draw
    from ..reporting.records import Record, find_runs

    paths = find_runs(options.runs)
    if len(paths) > MOST_RUNS:
        raise RunError(f"Found {len(paths):,} runs, but one picture takes at most {MOST_RUNS:,}.")
    check_no_code(options, *paths)
    records = [Record.read(path) for path in paths]
    logged = {name for record in records for name in record.columns if len(record.series(options.x, name)[0])}
    metrics = _chosen(options.metric, logged)
    tasks = experiments(records, options.by and [name.replace("-", "_") for name in options.by])
    if len(tasks) * len(metrics) > MOST_PANELS or max(map(len, tasks.values())) > MOST_CURVES:
        raise RunError(
            f"A picture takes at most {MOST_PANELS} panels of {MOST_CURVES} curves. "
            "Name fewer runs, or join curves with --by."
        )
    panels, lines = [], []
    for task, groups in tasks.items():
        for metric in metrics:
            panel = Panel(task, metric, {})
            for label, runs in groups.items():
                if (curve := curve_of(runs, options.x, metric, options.points)) is None:
                    lines.append(f"{task}, {label}: no {metric} was logged.")
                    continue
                panel.curves[label] = curve
                spread = f" ({curve.low[-1]:,.5g} to {curve.high[-1]:,.5g}, {curve.runs} runs)"
                cut = f", where its shortest run ends; the longest reaches {curve.longest:,.10g}"
                lines.append(
                    f"{task}, {label}: {metric} {curve.middle[-1]:,.5g}{spread * (curve.runs > 1)} "
                    f"at {curve.x[-1]:,.10g} {options.x}{cut * bool(curve.longest > 1.05 * curve.x[-1])}."
                )
            if panel.curves:
                panels.append(panel)
    columns = len(metrics) if len(tasks) > 1 and 1 < len(metrics) <= 4 else 2 if len(panels) == 4 else 3
    with replacing(options.out) as partial:
        draw(panels, options.x, options.title, min(columns, len(panels)), partial)
    print(*lines, f"Wrote {options.out}", sep="\n")


def _chosen(asked: list[str] | None, logged: set[str]) -> list[str]:
    """By default a return, or for runs without one their losses."""
    if not logged:
        raise RunError("These runs have logged no row yet.")
    returns = [name for name in ("return", "eval_return") if name in logged]
    metrics = asked or returns[:1] or sorted(name for name in logged if name.endswith("loss")) or ["return"]
    for metric in metrics:
        if metric not in logged:
            raise unknown("metric", metric, logged, f"These runs logged {', '.join(sorted(logged))}.")
    return list(dict.fromkeys(metrics))
