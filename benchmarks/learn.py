"""Trains each algorithm on real tasks and prints the tables of results in docs/.

    python benchmarks/learn.py [WORD ...] [--jobs N] [--out FOLDER] [--chart FILE]

A word selects a family, which is a module in benchmarks/rows, or the rows whose name holds it. A run that
has a result in FOLDER is not repeated, so name a fresh folder after changing the code. The exit status is 1
if a row misses its target.
"""

import argparse
import importlib
import json
import multiprocessing
import pkgutil
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import rows
from rows import Row


def selected(words: list[str]) -> list[Row]:
    families = [module.name for module in pkgutil.iter_modules(rows.__path__)]
    rows_named = {
        each.name: each
        for family in families
        for row in getattr(importlib.import_module(f"rows.{family}"), "ROWS", [])
        for each in (row.target, row)
        if isinstance(each, Row)
        if any(
            word == family if word in families else word in row.name or word in each.name
            for word in words or [""]
        )
    }
    return list(rows_named.values())


def folder_of(row: Row, seed: int, out: Path) -> Path:
    return out / re.sub(r"\W+", "-", f"{row.name} {seed}")


def play(row: Row, seed: int, out: Path) -> dict[str, float]:
    folder = folder_of(row, seed, out)
    result = folder / "result.json"
    if not result.exists():
        importlib.import_module("rl_trainers.core.trainer")
        shutil.rmtree(folder, ignore_errors=True)
        started = time.process_time()
        score = row.measure(row, seed, folder)
        folder.mkdir(parents=True, exist_ok=True)
        result.write_text(json.dumps({"score": score, "seconds": time.process_time() - started}))
    return json.loads(result.read_text())


def report(row: Row, results: list[dict[str, float]], medians: dict[str, float]) -> bool:
    """Prints the row, adds its median to `medians`, and says whether it meets its target."""
    scores = [result["score"] for result in results]
    median = medians[row.name] = statistics.median(scores)
    seconds = statistics.median(result["seconds"] for result in results)
    target = medians[row.target.name] if isinstance(row.target, Row) else row.target
    met = target is None or (median >= target) != row.control
    digits = 0 if abs(median if target is None else target) >= 50 else 2
    each = ", ".join(f"{value:.{digits}f}" for value in scores)
    aim = (
        "" if target is None else f"{'below ' * row.control}{round(target, digits):g}{' MISSED' * (not met)}"
    )
    cells = [row.name, f"{row.steps:,}", f"{median:.{digits}f}", aim, each, f"{seconds:.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def curve(folder: Path) -> tuple[list[int], list[float]]:
    """The training return over the steps, if the run logged one."""
    returns = rows.logged(folder, "return") if (folder / "metrics.csv").exists() else {}
    return list(returns), list(returns.values())


def draw(chosen: list[Row], out: Path, file: Path) -> None:
    """A panel for each row, with a line for each seed. The row that is its target is drawn in grey."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    shown = [
        row for row in chosen if row.target is not None and curve(folder_of(row, row.first_seed, out))[0]
    ]
    columns = min(len(shown), 4)
    lines = -(-len(shown) // columns)
    figure = Figure((3.2 * columns, 2.3 * lines), layout="constrained")
    for place, row in enumerate(shown, 1):
        panel = figure.add_subplot(lines, columns, place)
        for each, colour in ((row.target, "0.6"), (row, "C0")):
            for seed in each.all_seeds if isinstance(each, Row) else ():
                panel.plot(*curve(folder_of(each, seed, out)), color=colour, linewidth=0.8)
        panel.set_title(f"{row.algorithm}, {row.env}", fontsize=10)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("Steps")
    figure.supylabel("Training return")
    figure.savefig(file, dpi=80)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, help="where run folders go (default: a new temporary folder)")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the training curves into this picture"
    )
    options = parser.parse_args()
    chosen = selected(options.words)
    if not chosen:
        parser.error(f"no row's name holds any of {options.words}")
    out = options.out or Path(tempfile.mkdtemp(prefix="learn-"))
    print(f"Runs are in {out}\n\n| Run | Steps | Median | Target | Seeds | CPU seconds |\n|{' --- |' * 6}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pending = [[pool.submit(play, row, seed, out) for seed in row.all_seeds] for row in chosen]
        medians: dict[str, float] = {}
        met = [
            report(row, [run.result() for run in runs], medians)
            for row, runs in zip(chosen, pending, strict=True)
        ]
    if options.chart:
        draw(chosen, out, options.chart)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
