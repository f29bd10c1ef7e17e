"""Each algorithm's update, captured against `eager`; what getting ready costs; and the memory of both.

    python benchmarks/capture.py [ALGORITHM ...] [--memory]

Networks are 64x64, and all else has its default.
The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from peaks import fresh_processes, peak_megabytes

from rl_trainers import Callback, Trainer
from rl_trainers.offline import record

SPEED_UP, READY_SECONDS, MEMORY = 3, 0.5, 1.2
CARTPOLE, PENDULUM = {"env": "native/CartPole-v1"}, {"env": "native/Pendulum-v1"}
TEAM, DATA = {"env": "probe/TeamCue"}, PENDULUM | {"dataset": "{dataset}"}
REPLAY = {"num_envs": 4, "rollout_steps": 1, "warmup_steps": 256, "updates_per_step": 0.25}
CASES = {
    **dict.fromkeys(["ppo", "a2c"], CARTPOLE),
    "impala": CARTPOLE | {"workers": 0, "sync": True},
    **dict.fromkeys(["dqn", "c51", "qr-dqn", "rainbow"], CARTPOLE | REPLAY),
    **dict.fromkeys(["sac", "ddpg", "td3", "redq", "crossq", "tqc"], PENDULUM | REPLAY),
    **dict.fromkeys(["bc", "cql", "iql", "td3-bc", "gail"], DATA),
    **dict.fromkeys(["decision-transformer", "online-decision-transformer"], DATA),
    "fqe": {"env": PENDULUM["env"], "dataset": "{dataset}", "policy": "{run}"},
    **dict.fromkeys(["neural-ucb", "neural-ts"], CARTPOLE),
    **dict.fromkeys(["ippo", "mappo"], TEAM),
    **dict.fromkeys(["iddpg", "maddpg", "matd3", "masac", "idqn", "vdn", "qmix"], TEAM | REPLAY),
    "dreamer": PENDULUM | REPLAY,
    "alphazero": {"env": "native/TicTacToe", "simulations": 2, "num_envs": 4, "rollout_steps": 1},
}
LONG_RUNS = {
    "ppo, 256 envs": CARTPOLE
    | {"algorithm": "ppo", "num_envs": 256, "minibatch_size": 2048, "steps": 200_000},
    "sac, 256x256": PENDULUM | {"algorithm": "sac", "hidden": [256, 256], "steps": 1500},
    "dreamer": PENDULUM | {"algorithm": "dreamer", **REPLAY, "steps": 300},
}


class UpdateSeconds(Callback):
    """Seconds for each gradient step, between one row of metrics and the next."""

    def __init__(self, seconds: float) -> None:
        self.each, self.last, self.budget = [], (0, 0.0), seconds

    def on_log(self, trainer, row):
        (updates, spent), self.last = self.last, (row["updates"], row["update_seconds"])
        if row["updates"] - updates >= 1 and row["update_seconds"] - spent >= 0.02:
            self.each.append((row["update_seconds"] - spent) / (row["updates"] - updates))
        else:
            self.last = updates, spent
        if len(self.each) >= 7 and row["update_seconds"] >= self.budget:
            trainer.stop()


def update_seconds(algorithm: str, settings: dict, eager: bool) -> tuple[float, float]:
    """The median of one gradient step, and what all steps together took beyond that."""
    with tempfile.TemporaryDirectory() as out:
        settings = settings | {"hidden": [64, 64], "steps": 10**9, "log_every": 8, "eager": eager}
        trainer = Trainer.create(algorithm, out=out, **settings)
        trainer.run(quiet=True, callbacks=[clock := UpdateSeconds(0.7)])
    typical = statistics.median(clock.each[2:])
    return typical, clock.last[1] - typical * clock.last[0]


def speeds(names: list[str]) -> bool:
    met = True
    print("| Algorithm | Eager, µs | Captured, µs | Ratio | Getting ready, s |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        places = {"run": Path(folder, "run"), "dataset": Path(folder, "steps.rlb")}
        Trainer.create("sac", out=places["run"], steps=300, warmup_steps=280, **PENDULUM).run(quiet=True)
        record(places["run"], places["dataset"], episodes=10)
        for name in names:
            settings = {k: v.format(**places) if type(v) is str else v for k, v in CASES[name].items()}
            (plain, _), (captured, ready) = (update_seconds(name, settings, eager) for eager in (True, False))
            cells = (
                f"{plain * 1e6:,.0f} | {captured * 1e6:,.0f} | {plain / captured:.1f}x | {max(ready, 0):.2f}"
            )
            print(f"| {name} | {cells} |", flush=True)
            met &= plain / captured >= SPEED_UP and ready <= READY_SECONDS
    return met


def peak_of_run(settings: dict) -> float:
    with tempfile.TemporaryDirectory() as out:
        Trainer.create(out=out, **settings).run(quiet=True)
    return peak_megabytes()


def memory() -> bool:
    """The peak of a process of its own, also for five times the steps."""
    met = True
    print("| Run | Eager, MB | Captured, MB | Ratio | Five times as long, MB |\n" + "| --- " * 5 + "|")
    with fresh_processes() as pool:
        for name, settings in LONG_RUNS.items():
            changes = {"eager": True}, {}, {"steps": 5 * settings["steps"]}
            plain, captured, longer = (pool.apply(peak_of_run, [settings | each]) for each in changes)
            print(
                f"| {name} | {plain:.0f} | {captured:.0f} | {captured / plain:.2f}x | {longer:.0f} |",
                flush=True,
            )
            met &= max(captured, longer) <= MEMORY * plain
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithms", nargs="*", metavar="ALGORITHM", help=", ".join(CASES))
    parser.add_argument("--memory", action="store_true", help="measure memory alone")
    options = parser.parse_args()
    torch.set_num_threads(1)
    met = options.memory or speeds(options.algorithms or list(CASES))
    return 0 if (bool(options.algorithms) or memory()) and met else 1


if __name__ == "__main__":
    sys.exit(main())
