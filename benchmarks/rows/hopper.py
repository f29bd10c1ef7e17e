"""Offline algorithms beside d3rlpy's, on one recording of a half-trained policy in Hopper.

Both libraries get the same networks, batches, learning rate, standardised observations and gradient steps,
and otherwise keep their defaults. A row's target is d3rlpy's median.
"""

from dataclasses import replace
from pathlib import Path

import gymnasium
import torch
from filelock import FileLock

import rl_trainers
from rl_buffers import datasets
from rl_trainers.offline import record

from . import Row, mean_return

ENV, STEPS, HIDDEN, BATCH, LR = "Hopper-v5", 10_000, [64, 64], 128, 1e-3


def recording(folder: Path) -> Path:
    """100,000 noisy steps of a ppo run that was stopped at about a third of an expert's return."""
    home = folder.parent / "hopper"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "medium.rlb").exists():
            rl_trainers.train("ppo", env=ENV, target_return=1100, out=home / "teacher", quiet=True)
            record(home / "teacher", home / "medium.rlb", steps=100_000, noise_scale=0.2)
    return home / "medium.rlb"


def recorded_return(row: Row, seed: int, folder: Path) -> float:
    return float(datasets.load(recording(folder)).episode_returns().mean())


def our_return(row: Row, seed: int, folder: Path) -> float:
    settings = {"hidden": HIDDEN, "batch_size": BATCH, "lr": LR, "normalize_observations": True}
    return mean_return(replace(row, settings=settings | {"dataset": recording(folder)}), seed, folder)


def d3rlpy_return(row: Row, seed: int, folder: Path) -> float:
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # It would print into the table.
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    episodes = list(datasets.read(recording(folder)))
    keys = "observation", "action", ("next", "reward"), ("next", "terminated"), ("next", "truncated")
    *columns, ended, cut = (torch.cat([each[key] for each in episodes]).numpy() for key in keys)
    encoder = d3rlpy.models.VectorEncoderFactory(HIDDEN)
    config = {"iql": "IQLConfig", "td3-bc": "TD3PlusBCConfig", "cql": "CQLConfig"}[row.algorithm]
    learner = getattr(d3rlpy.algos, config)(
        batch_size=BATCH,
        actor_learning_rate=LR,
        critic_learning_rate=LR,
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        **({"value_encoder_factory": encoder} if row.algorithm == "iql" else {}),
    ).create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    learner.fit(d3rlpy.dataset.MDPDataset(*columns, ended, cut & ~ended), row.steps, row.steps, **quiet)
    env = gymnasium.make(ENV)
    env.reset(seed=seed)
    return d3rlpy.metrics.evaluate_qlearning_with_environment(learner, env, row.episodes)


ROWS = [
    Row("recorded", ENV, 0, None, variant="medium data", seeds=1, measure=recorded_return),
    *(
        Row(name, ENV, STEPS, peer, variant="medium data", measure=our_return)
        for name in ("iql", "td3-bc", "cql")
        for peer in [Row(name, ENV, STEPS, None, variant="d3rlpy", measure=d3rlpy_return)]
    ),
]
