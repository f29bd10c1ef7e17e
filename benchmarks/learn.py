"""Trains each algorithm on real tasks and prints the tables of results in docs/.

    python benchmarks/learn.py [WORD ...] [--jobs N] [--out FOLDER]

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
    return [
        row
        for family in families
        for row in getattr(importlib.import_module(f"rows.{family}"), "ROWS", [])
        if any(word == family if word in families else word in row.name for word in words or [""])
    ]


def play(row: Row, seed: int, out: Path) -> dict[str, float]:
    folder = out / re.sub(r"\W+", "-", f"{row.name} {seed}")
    result = folder / "result.json"
    if not result.exists():
        importlib.import_module("rl_trainers.core.trainer")
        shutil.rmtree(folder, ignore_errors=True)
        started = time.process_time()
        score = row.measure(row, seed, folder)
        folder.mkdir(parents=True, exist_ok=True)
        result.write_text(json.dumps({"score": score, "seconds": time.process_time() - started}))
    return json.loads(result.read_text())


def report(row: Row, results: list[dict[str, float]]) -> bool:
    scores = [result["score"] for result in results]
    median, seconds = statistics.median(scores), statistics.median(result["seconds"] for result in results)
    met = (median >= row.target) != row.control
    digits = 0 if abs(row.target) >= 50 else 2
    each = ", ".join(f"{value:.{digits}f}" for value in scores)
    target = f"{'below ' * row.control}{row.target:g}{'' if met else ' MISSED'}"
    cells = [row.name, f"{row.steps:,}", f"{median:.{digits}f}", target, each, f"{seconds:.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, help="where run folders go (default: a new temporary folder)")
    options = parser.parse_args()
    chosen = selected(options.words)
    if not chosen:
        parser.error(f"no row's name holds any of {options.words}")
    out = options.out or Path(tempfile.mkdtemp(prefix="learn-"))
    print(f"Runs are in {out}\n\n| Run | Steps | Median | Target | Seeds | CPU seconds |\n|{' --- |' * 6}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pending = [
            [pool.submit(play, row, row.first_seed + n, out) for n in range(row.seeds)] for row in chosen
        ]
        met = [report(row, [run.result() for run in runs]) for row, runs in zip(chosen, pending, strict=True)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
