"""Whole training runs against the peers, in turn and on one core: the table of docs/performance.md.

    python benchmarks/training.py [WORKLOAD ...] [--agilerl PYTHON] [--compiled PYTHON] [--only NAME ...]

AgileRL pins an older tensordict, and Rejax, RLtools and SBX bring JAX and MKL, so they need environments of
their own. The peers' set-up and compilation are not timed. Ours are. Round N uses seed N. The exit status is
1 if a target is missed, or a peer is faster. Pinning a process to a core needs Linux.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

from contenders import WORKLOADS, Workload

NAMES = {"sb3": "Stable-Baselines3", "torch_rl": "TorchRL", "agile_rl": "AgileRL"}
NAMES |= {"sbx": "SBX", "rejax": "Rejax", "rltools": "RLtools", "ours": "ours"}
NAMES["ours_native"] = "ours, native env"
COMPILED = ("sbx", "rejax", "rltools")
SLOW = ("sb3", "torch_rl", "agile_rl", "sbx")
# Which of ours is to beat which peer, and by how much. The first must also beat every other peer.
TARGETS = {
    "ppo-cartpole": [("ours_native", "rejax", 1.2), ("ours", "sb3", 2)],
    "ppo-256-envs": [("ours_native", "rejax", 1.2), ("ours_native", "sb3", 3)],
    "dqn-cartpole": [("ours_native", "rejax", 3)],
    "sac-small": [("ours", "rltools", 1)],
    "sac-pendulum": [("ours", "sb3", 1.7)],
    "ppo-halfcheetah": [("ours", "sb3", 2)],
    "ppo-pixels": [("ours", "sb3", 1)],
    "solve-cartpole": [("ours", "sb3", 10)],
}
COLUMNS = ["Workload", "Library", "Steps", "Median", "Spread", "Against SB3", "Against the fastest peer"]
COLUMNS += ["Updates", "Last returns"]
Results = dict[str, list[dict[str, float]]]


def serve(contender: str) -> None:
    """Each library has a process of its own, which is imported and warmed up once."""
    # XLA ignores OMP_NUM_THREADS, and counts the cores that the process may use.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Answers go through stdout, where the libraries also print, some of them from C++.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    train = importlib.import_module(f"contenders.{contender}").train
    for line in sys.stdin:
        name, seed, steps = json.loads(line)
        work = replace(WORKLOADS[name], steps=steps)
        if result := train(work, seed):
            result["steps"] = work.rollouts * work.rollout_size
        print(json.dumps(result), file=answers, flush=True)


def ask(server: subprocess.Popen, name: str, seed: int, steps: int) -> dict[str, float] | None:
    print(json.dumps([name, seed, steps]), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def steps_for(who: str, work: Workload, scale: float) -> int:
    if work.solve:
        return work.steps
    steps = work.short_steps if who in SLOW and work.short_steps else work.steps
    return work.warmup_steps + max(round((steps - work.warmup_steps) * scale), 1)


def figures(work: Workload, runs: list[dict[str, float]]) -> list[float]:
    """Seconds to solve, or else steps a second."""
    if work.solve:
        return [run["seconds"] for run in runs]
    return [(run["steps"] - work.warmup_steps) / run["seconds"] for run in runs]


def speeds(name: str, results: Results) -> dict[str, float]:
    work = WORKLOADS[name]
    return {
        who: statistics.median(figures(work, runs)) ** (-1 if work.solve else 1)
        for who, runs in results.items()
    }


def fastest_peer(speed: dict[str, float]) -> float | None:
    return max((each for who, each in speed.items() if not who.startswith("ours")), default=None)


def report(name: str, results: Results) -> None:
    work, speed = WORKLOADS[name], speeds(name, results)
    for who, runs in results.items():
        found = figures(work, runs)
        median, least, most = (
            f"{each:,.{2 if work.solve else 0}f}"
            for each in (statistics.median(found), min(found), max(found))
        )
        cells = [
            name,
            NAMES[who],
            "until solved" if work.solve else f"{runs[0]['steps']:,}",
            f"{median} {'s' if work.solve else 'steps/s'}",
            f"{least} to {most}",
            *(
                f"{speed[who] / peer:.2f}x" if peer else ""
                for peer in (speed.get("sb3"), fastest_peer(speed))
            ),
            f"{statistics.median(run['updates'] for run in runs):,.0f}",
            ", ".join(f"{run['return']:.0f}" for run in runs),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def verdicts(name: str, results: Results) -> list[tuple[bool, str]]:
    """For each target whose contenders ran: whether it is met, and the figures."""
    work, speed, found = WORKLOADS[name], speeds(name, results), []
    first = TARGETS[name][0][0]
    peers = [(who, NAMES[peer], speed.get(peer), factor) for who, peer, factor in TARGETS[name]]
    for who, title, peer, factor in [*peers, (first, "the fastest peer", fastest_peer(speed), 1)]:
        if who in speed and peer:
            ratio = speed[who] / peer
            found.append(
                (ratio >= factor, f"{NAMES[who]} at {ratio:.2f}x {title}, for a target of {factor}x")
            )
    if work.solve and first in results:
        reached = statistics.median(run["return"] for run in results[first])
        found.append((reached >= work.solve, f"a return of {reached:.0f}, for a target of {work.solve}"))
    return found


def draw(everything: dict[str, Results], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    colours = dict(zip(NAMES, ["0.3", "0.55", "0.78", "C5", "C1", "C8", "C0", "C9"], strict=True))
    axes, labels = figure.subplots(), dict(NAMES)
    for group, (name, results) in enumerate(everything.items()):
        speed = speeds(name, results)
        for place, who in enumerate(speed):
            x, ratio = group + 0.125 * (place - (len(speed) - 1) / 2), speed[who] / speed["sb3"]
            bar = axes.bar(x, ratio, 0.12, color=colours[who], label=labels.pop(who, None), log=True)
            axes.bar_label(bar, fmt="%.1f", fontsize=7, rotation=90, padding=2)
    axes.margins(y=0.12)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_xticks(range(len(everything)), everything)
    axes.set_ylabel("times as fast as Stable-Baselines3")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(NAMES))
    figure.savefig(file, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--agilerl", metavar="PYTHON", help="an interpreter that has AgileRL")
    parser.add_argument("--compiled", metavar="PYTHON", help="an interpreter that has Rejax, RLtools and SBX")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps, for a quick trial")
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
    pythons |= dict.fromkeys(COMPILED, options.compiled)
    if absent := [NAMES[who] for who in options.only if not pythons[who]]:
        print(f"Left out, for want of --agilerl or --compiled: {', '.join(absent)}.\n")
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | threads | {"WANDB_MODE": "disabled", "JAX_PLATFORMS": "cpu"}
    everything: dict[str, Results] = {}
    with ExitStack() as stack:
        servers = {
            who: stack.enter_context(
                subprocess.Popen([python, __file__, "--serve", who], env=environment, **pipes)
            )
            for who in options.only
            if (python := pythons[who])
        }
        # Much is imported on first use. The compiled peers warm up for each workload.
        for who in servers.keys() - COMPILED:
            ask(servers[who], "ppo-cartpole", 0, 512)
        print(f"| {' | '.join(COLUMNS)} |\n" + "| --- " * len(COLUMNS) + "|")
        for name in options.workloads or WORKLOADS:
            results = everything.setdefault(name, {})
            for seed in range(options.rounds):
                for who, server in servers.items():
                    if result := ask(server, name, seed, steps_for(who, WORKLOADS[name], options.scale)):
                        results.setdefault(who, []).append(result)
            report(name, results)
    judged = [(name, *each) for name, results in everything.items() for each in verdicts(name, results)]
    print("", *(f"{'Met' if met else 'MISSED'}: {name}, {text}" for name, met, text in judged), sep="\n")
    if options.chart:
        draw(everything, options.chart)
    return 0 if all(met for _, met, _ in judged) else 1


if __name__ == "__main__":
    sys.exit(main())
