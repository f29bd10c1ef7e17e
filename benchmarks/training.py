"""Whole training runs against the peers, in turn and on one thread: the table of docs/performance.md.

    python benchmarks/training.py [WORKLOAD ...] [--agilerl PYTHON] [--only NAME ...] [--chart FILE]

AgileRL pins an older tensordict, so it needs an environment of its own. Round N uses seed N. The exit
status is 1 if a target is missed, or a peer is faster.
"""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from contenders import WORKLOADS

NAMES = {"sb3": "Stable-Baselines3", "torch_rl": "TorchRL", "agile_rl": "AgileRL", "ours": "ours"}
NAMES["ours_native"] = "ours, native env"
# The contender that has a target, and by how much it is to beat Stable-Baselines3.
TARGETS = {
    "ppo-cartpole": ("ours", 2),
    "ppo-halfcheetah": ("ours", 2),
    "ppo-256-envs": ("ours_native", 3),
    "sac-pendulum": ("ours", 1.6),
    "solve-cartpole": ("ours", 5),
}


def serve(contender: str) -> None:
    """Each library has a process of its own, which is imported and warmed up once."""
    # Answers go through stdout, and TorchRL's logger keeps the stream that it finds on import.
    answers, sys.stdout = sys.stdout, sys.stderr
    train = importlib.import_module(f"contenders.{contender}").train
    for line in sys.stdin:
        name, seed, steps = json.loads(line)
        result = train(dataclasses.replace(WORKLOADS[name], steps=steps), seed)
        print(json.dumps(result), file=answers, flush=True)


def ask(server: subprocess.Popen, name: str, seed: int, steps: int) -> dict[str, float] | None:
    print(json.dumps([name, seed, steps]), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def report(name: str, steps: int, results: dict[str, list[dict[str, float]]]) -> bool:
    work = WORKLOADS[name]
    seconds = {who: statistics.median(run["seconds"] for run in runs) for who, runs in results.items()}
    for who, runs in results.items():
        figures = sorted(
            run["seconds"] if work.solve else (steps - work.warmup_steps) / run["seconds"] for run in runs
        )
        shown = [
            f"{each:,.{1 if work.solve else 0}f}"
            for each in (statistics.median(figures), figures[0], figures[-1])
        ]
        cells = [
            name,
            NAMES[who],
            f"{shown[0]} {'s' if work.solve else 'steps/s'}",
            f"{shown[1]} to {shown[2]}",
            f"{seconds['sb3'] / seconds[who]:.1f}x" if "sb3" in seconds else "",
            f"{statistics.median(run['updates'] for run in runs):,.0f}",
            ", ".join(f"{run['return']:.0f}" for run in runs),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    who, factor = TARGETS[name]
    if not {who, "sb3"} <= seconds.keys():
        return True
    solved = not work.solve or statistics.median(run["return"] for run in results[who]) >= work.solve
    fastest_peer = min(time for peer, time in seconds.items() if not peer.startswith("ours"))
    return solved and seconds["sb3"] >= factor * seconds[who] and seconds[who] < fastest_peer


def draw(everything: dict[str, dict], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, colours = figure.subplots(), dict(zip(NAMES, ["0.3", "0.55", "0.78", "C0", "C9"], strict=True))
    for group, results in enumerate(everything.values()):
        seconds = {who: statistics.median(run["seconds"] for run in runs) for who, runs in results.items()}
        for place, who in enumerate(seconds):
            x, ratio = group + 0.17 * (place - (len(seconds) - 1) / 2), seconds["sb3"] / seconds[who]
            bar = axes.bar(x, ratio, 0.16, color=colours[who], label=None if group else NAMES[who])
            axes.bar_label(bar, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(everything)), everything)
    axes.set_ylabel("times as fast as Stable-Baselines3")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--agilerl", metavar="PYTHON", help="an interpreter that has AgileRL")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE", help="draws each library's speed against SB3's")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return 0
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {unknown.pop()}")
    pythons = dict.fromkeys(options.only, sys.executable) | {"agile_rl": options.agilerl}
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment, met = os.environ | threads | {"WANDB_MODE": "disabled"}, True
    everything: dict[str, dict] = {}
    with ExitStack() as stack:
        servers = {
            who: stack.enter_context(
                subprocess.Popen([python, __file__, "--serve", who], env=environment, **pipes)
            )
            for who in options.only
            if (python := pythons[who])
        }
        for server in servers.values():
            ask(server, "ppo-cartpole", 0, 512)
        print(
            "| Workload | Library | Median | Spread | Against SB3 | Updates | Last returns |\n"
            + "| --- " * 7
            + "|"
        )
        for name in options.workloads or WORKLOADS:
            steps, results = WORKLOADS[name].steps, everything.setdefault(name, {})
            for seed in range(options.rounds):
                for who, server in servers.items():
                    if result := ask(server, name, seed, steps):
                        results.setdefault(who, []).append(result)
            met &= report(name, steps, results)
    if options.chart:
        draw(everything, options.chart)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
