"""Learning from recorded data, off-policy evaluation, and bandits.

Each env has one teacher run (seed 0), from which all datasets are recorded. A row's seed is the learner's.
On mixed data, the target lies halfway from the data's mean return to the teacher's. On poor data, which holds
nothing good, it is three times the data's.
"""

import csv
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from filelock import FileLock

from . import Row

PENDULUM, CARTPOLE = "native/Pendulum-v1", "native/CartPole-v1"
_TEACHERS = {PENDULUM: ("sac", 8000), CARTPOLE: ("ppo", 60_000)}
# What `rl record` is given for each part of a dataset. Checkpoint 0 is the untrained teacher.
_EXPERT = {"episodes": 20}
_POOR = {
    PENDULUM: {"episodes": 80, "checkpoint": 0, "noise_scale": 0.8},
    CARTPOLE: {"episodes": 800, "checkpoint": 0, "epsilon": 0.5},
}
_GOOD = {PENDULUM: {"episodes": 20, "noise_scale": 0.2}, CARTPOLE: {"episodes": 10, "epsilon": 0.1}}


def shared(folder: Path, env: str, name: str = "") -> Path:
    """The teacher's run folder, or its dataset "expert", "poor" or "mixed". The first to ask makes it."""
    from rl_trainers import Trainer
    from rl_trainers.offline import record

    home = folder.parent / "offline" / env.replace("/", "-")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "teacher").exists():
            algorithm, steps = _TEACHERS[env]
            kept = {"keep_checkpoints": 2, "checkpoint_seconds": 1e9}
            Trainer.create(algorithm, env=env, steps=steps, out=home / "teacher", **kept).run(quiet=True)
        parts = {"": [], "expert": [_EXPERT], "poor": [_POOR[env]], "mixed": [_POOR[env], _GOOD[env]]}[name]
        for number, options in enumerate(parts):
            if not (file := home / name / f"{number}.rlb").exists():
                record(home / "teacher", file, seed=number, **options)
    return home / (name or "teacher")


def learned_return(row: Row, seed: int, folder: Path) -> float:
    import rl_trainers

    settings = row.settings | {"dataset": shared(folder, row.env, row.settings["dataset"])}
    trainer = rl_trainers.train(
        row.algorithm, env=row.env, steps=row.steps, seed=seed, out=folder, quiet=True, **settings
    )
    return statistics.fmean(trainer.evaluate(row.episodes))


def recorded_return(row: Row, seed: int, folder: Path) -> float:
    from rl_buffers import datasets

    return float(datasets.load(shared(folder, row.env, row.settings["dataset"])).episode_returns().mean())


def rows(env: str, dataset: str, target: float, *runs: tuple[Any, ...]) -> list[Row]:
    """The dataset's own mean return, and then a row for each (algorithm, steps, must fail, settings)."""
    title, given = f"{dataset} data", {"dataset": dataset}
    is_control, learning = dataset != "expert", {"episodes": 32, "measure": learned_return}
    found = [Row("recorded", env, 0, target, given, title, is_control, seeds=1, measure=recorded_return)]
    for algorithm, steps, control, settings in runs:
        name = title + ", then online" * (0 < settings.get("offline_steps", 0) < steps)
        found.append(Row(algorithm, env, steps, target, given | settings, name, control, **learning))
    return found


def rank_agreement(row: Row, seed: int, folder: Path) -> float:
    """1 if the estimates put three policies in the order of their true discounted returns, and else 0.

    They are the teacher with three amounts of noise. The data comes from a fourth amount.
    """
    import json

    from rl_buffers import datasets
    from rl_trainers.offline import estimate, record

    teacher, gamma = shared(folder, row.env), row.settings["gamma"]
    result = folder.parent / "offline" / f"estimates-{seed}.json"
    with FileLock(f"{result}.lock"):
        if not result.exists():
            record(teacher, folder / "data.rlb", seed=seed, **row.settings["behaviour"])
            found = []
            for number, policy in enumerate(row.settings["policies"]):
                record(teacher, folder / f"{number}.rlb", episodes=128, seed=100 + seed, **policy)
                rewards = [
                    steps["next", "reward"].tolist() for steps in datasets.read(folder / f"{number}.rlb")
                ]
                true = statistics.fmean(sum(r * gamma**t for t, r in enumerate(each)) for each in rewards)
                options = {"gamma": gamma, "steps": row.steps, "seed": seed, "hidden": [64, 64], "tau": 0.5}
                found.append({"true": true} | estimate(teacher, folder / "data.rlb", **policy, **options))
            result.write_text(json.dumps(found, indent=2))
    ranked = sorted(json.loads(result.read_text()), key=lambda each: each["true"])
    return float(all(worse[row.algorithm] < better[row.algorithm] for worse, better in pairwise(ranked)))


def negative_regret(row: Row, seed: int, folder: Path) -> float:
    """Minus the number of wrong answers in the whole run."""
    import rl_trainers

    settings = {"dataset": row.env, "steps": row.steps, "seed": seed, "log_every": row.steps, **row.settings}
    rl_trainers.train(row.algorithm, out=folder, quiet=True, **settings)
    with open(folder / "metrics.csv", newline="") as file:
        (logged,) = csv.DictReader(file)
    return (float(logged["return"]) - 1) * row.steps


def bandit(algorithm: str, epsilon: float = 0.0) -> Row:
    settings = {"epsilon": epsilon, "exploration": 0} if epsilon else {}
    name = f"as epsilon-greedy {epsilon}" * bool(epsilon)
    return Row(
        algorithm, "sklearn:digits", 3000, -500, settings, name, bool(epsilon), measure=negative_regret
    )


_JUDGED = {"gamma": 0.97, "behaviour": {"episodes": 500, "epsilon": 0.8}}
_JUDGED |= {"policies": [{"epsilon": epsilon} for epsilon in (0.5, 0.75, 1.0)]}
_DT, _ODT = "decision-transformer", "online-decision-transformer"
_ONLINE = {"offline_steps": 500, "lr_decay_steps": 0}
ROWS = [
    *rows(
        PENDULUM,
        "mixed",
        -575,
        ("bc", 2000, True, {}),
        *((name, 4000, False, {}) for name in ("cql", "iql", "td3-bc")),
        (_DT, 3000, False, {}),
    ),
    *rows(
        CARTPOLE,
        "mixed",
        280,
        ("bc", 2000, True, {}),
        *((name, 3000, False, {}) for name in ("cql", "iql", _DT)),
    ),
    *rows(
        CARTPOLE,
        "poor",
        180,
        ("iql", 14_000, False, _ONLINE | {"num_envs": 8, "updates_per_step": 0.2}),
        (_ODT, 30_000, False, _ONLINE | {"num_envs": 8, "updates_per_step": 0.06}),
    ),
    *rows(PENDULUM, "expert", -220, ("bc", 2000, False, {}), ("gail", 250_000, False, {})),
    *(
        Row(name, CARTPOLE, 1000, 1, _JUDGED, "ranks three policies", measure=rank_agreement)
        for name in ("fitted_q", "importance_sampling")
    ),
    *map(bandit, ["neural-ucb", "neural-ts"]),
    *(bandit("neural-ucb", epsilon) for epsilon in (0.02, 0.05, 0.1)),
]
