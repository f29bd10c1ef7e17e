"""Whether we learn as much from each step as Stable-Baselines3, at the settings of benchmarks/training.py.

    python benchmarks/curves.py [WORKLOAD ...] [--chart FILE]

A run's score is its curve's mean: the return of the last 20 training episodes, averaged over the steps. The
exit status is 1 if ours is lower than the peer's by more than two standard errors of the difference.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
import torch
from contenders import WORKLOADS, ours, sb3
from matplotlib.figure import Figure

LIBRARIES = {"Stable-Baselines3": (sb3, "0.4"), "ours": (ours, "C0")}
# Steps and seeds.
RUNS = {
    "ppo-cartpole": (51_200, 8),
    "ppo-256-envs": (524_288, 3),
    "ppo-halfcheetah": (65_536, 3),
    "sac-pendulum": (6000, 5),
}


def curves(library, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and each seed's returns there."""
    steps, seeds = RUNS[name]
    work, grid = replace(WORKLOADS[name], steps=steps), np.linspace(steps / 16, steps, 61)
    options = {"log_every": work.curve_steps} if library is ours else {}
    found = [np.array(library.train(work, seed, **options)["curve"]).T for seed in range(seeds)]
    return grid, np.array([np.interp(grid, *curve) for curve in found])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(RUNS))
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(RUNS):
        parser.error(f"no workload is named {unknown.pop()}")
    torch.set_num_threads(1)
    names, met = options.workloads or list(RUNS), True
    figure = Figure(figsize=(2.7 * len(names), 2.9), layout="constrained")
    print("| Workload | Steps | Seeds | Library | Mean over the run | At the end |\n" + "| --- " * 6 + "|")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        scores = []
        for who, (library, colour) in LIBRARIES.items():
            steps, returns = curves(library, name)
            scores.append(returns.mean(1))
            shown = [f"{x.mean():,.0f} ± {error(x):,.0f}" for x in (scores[-1], returns[:, -1])]
            print(f"| {name} | {steps[-1]:,.0f} | {len(returns)} | {who} | {' | '.join(shown)} |", flush=True)
            axes.plot(steps / 1000, returns.mean(0), color=colour, label=who)
            axes.fill_between(steps / 1000, returns.min(0), returns.max(0), color=colour, alpha=0.15, lw=0)
        met &= scores[0].mean() - scores[1].mean() <= 2 * np.hypot(*map(error, scores))
        axes.set(title=name, xlabel="thousand steps")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("return")
    figure.axes[0].legend(frameon=False, fontsize=8, loc="lower right")
    if options.chart:
        figure.savefig(options.chart, dpi=100)
    return 0 if met else 1


def error(values: np.ndarray) -> float:
    return values.std(ddof=1) / len(values) ** 0.5


if __name__ == "__main__":
    sys.exit(main())
