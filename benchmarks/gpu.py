"""All that needs a GPU: the CUDA tests, then training there with and without CUDA graphs.

    python benchmarks/gpu.py [--only tests | speed]

Each half is stopped after its share of ten minutes. The exit status is 1 if a test fails or time runs out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from contenders import WORKLOADS, Workload, ours, sb3

ROOT = Path(__file__).parent.parent
TEST_SECONDS, SPEED_SECONDS, ROUNDS = 330, 200, 3
ROWS = {
    "ppo-cartpole": replace(WORKLOADS["ppo-cartpole"], steps=5120),
    "ppo-4096-envs": Workload("ppo", "CartPole-v1", 1_048_576, 4096, 32, 8192, 2, lr=1e-3),
    "ppo-65536-envs": Workload("ppo", "CartPole-v1", 2**26, 65536, 32, 131_072, 2, lr=1e-3),
    "sac-pendulum": replace(WORKLOADS["sac-pendulum"], steps=500),
}


def test() -> bool:
    tests = ROOT.glob("packages/*/tests/**/test_*.py")
    files = sorted(str(path) for path in tests if "mark.cuda" in path.read_text())
    workers = str(min(os.cpu_count() or 1, 12))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", "-n", workers, *files]
    try:
        return subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests took over {TEST_SECONDS} s.")
        return False


def contenders(work: Workload) -> dict:
    there = replace(work, device="cuda")
    # The peer steps its envs one by one, so it gets the time of one rollout at most.
    shorter = replace(there, steps=min(work.steps, 131_072))
    runs = {
        "Stable-Baselines3, cuda": (sb3.train, shorter, {}),
        "ours, cpu": (ours.train, work, {"native": True}),
        "ours, cuda": (ours.train, there, {"native": True}),
        "ours, cuda, compile": (ours.train, there, {"native": True, "compile": True}),
    }
    if work.algorithm == "sac":
        runs["the same, prioritized"] = (
            ours.train,
            there,
            {"native": True, "compile": True, "prioritized": True},
        )
    return runs


def speed() -> bool:
    deadline = time.monotonic() + SPEED_SECONDS
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Workload | Library | Median steps/s | Spread | Against SB3 | Last returns |\n" + "| --- " * 6 + "|"
    )
    for name, work in ROWS.items():
        rates, returns = {}, {}
        for seed in range(ROUNDS):
            for who, (train, own, options) in contenders(work).items():
                if time.monotonic() > deadline:
                    print(f"The benchmark took over {SPEED_SECONDS} s.")
                    return False
                result = train(own, seed, **options)
                seconds = result.get("loop_seconds", result["seconds"])
                rates.setdefault(who, []).append((own.steps - own.warmup_steps) / seconds)
                returns.setdefault(who, []).append(f"{result['return']:.0f}")
        peer = statistics.median(next(iter(rates.values())))
        for who, found in rates.items():
            median, spread = statistics.median(found), f"{min(found):,.0f} to {max(found):,.0f}"
            cells = name, who, f"{median:,.0f}", spread, f"{median / peer:.1f}x", ", ".join(returns[who])
            print(f"| {' | '.join(cells)} |", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["tests", "speed"])
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(1, "Torch finds no GPU here. `pytest -m cuda --simulate-cuda` uses a stand-in.\n")
    torch.set_num_threads(1)
    passed = [part() for name, part in (("tests", test), ("speed", speed)) if only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
