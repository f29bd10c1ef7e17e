"""Trains each algorithm on real tasks and prints the table of docs/results.md.

    python benchmarks/learn.py [WORD ...] [--jobs N] [--out FOLDER]

Only rows whose name holds one of the words run. A run that has a result in FOLDER is not repeated, so name
a fresh folder after changing the code. The exit status is 1 if a row misses its target.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

EPISODES = 20


@dataclass(frozen=True)
class Row:
    """The median return over the seeds must reach `target`. For a control it must stay below."""

    algorithm: str
    env: str
    steps: int
    target: float
    settings: dict[str, Any] = field(default_factory=dict)
    variant: str = ""
    control: bool = False
    seeds: int = 3
    episodes: int = EPISODES

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.algorithm, self.env, self.variant]))


ROWS = [
    Row("ppo", "CartPole-v1", 100_000, 475),
    Row("dqn", "CartPole-v1", 100_000, 475),
    Row("sac", "Pendulum-v1", 20_000, -200),
    Row("ppo", "Hopper-v5", 1_000_000, 2000),
]


def play(row: Row, seed: int, out: Path) -> dict[str, float]:
    folder = out / re.sub(r"\W+", "-", f"{row.name} {seed}")
    result = folder / "result.json"
    if not result.exists():
        import rl_trainers

        shutil.rmtree(folder, ignore_errors=True)
        settings = {"env": row.env, "steps": row.steps, "seed": seed, **row.settings}
        trainer = rl_trainers.train(row.algorithm, out=folder, quiet=True, **settings)
        mean = statistics.fmean(trainer.evaluate(row.episodes))
        result.write_text(json.dumps({"return": mean, "seconds": trainer.train_seconds}))
    return json.loads(result.read_text())


def report(row: Row, results: list[dict[str, float]]) -> bool:
    returns = [result["return"] for result in results]
    median, seconds = statistics.median(returns), statistics.median(result["seconds"] for result in results)
    met = (median >= row.target) != row.control
    digits = 0 if abs(row.target) >= 50 else 2
    each = ", ".join(f"{value:.{digits}f}" for value in returns)
    target = f"{'below ' * row.control}{row.target:g}{'' if met else ' MISSED'}"
    print(
        f"| {row.name} | {row.steps:,} | {median:.{digits}f} | {target} | {each} | {seconds:.0f} |",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, help="where run folders go (default: a new temporary folder)")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="learn-"))
    rows = [row for row in ROWS if any(word in row.name for word in options.words or [""])]
    if not rows:
        parser.error(f"no row's name holds any of {options.words}")
    print(f"Runs are in {out}\n\n| Run | Steps | Median return | Target | Seeds | Seconds |\n|{' --- |' * 6}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pending = [[pool.submit(play, row, seed, out) for seed in range(row.seeds)] for row in rows]
        met = [report(row, [run.result() for run in runs]) for row, runs in zip(rows, pending, strict=True)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
