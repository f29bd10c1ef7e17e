"""Through the trainer, with its logging and checks.

The clock runs from before the run is created until its last checkpoint is on disk, so our set-up counts.
"""

import math
import tempfile
import time
from typing import Any

from rl_trainers import Callback, Trainer

from . import TAU, Workload


class _Curve(list, Callback):
    def on_log(self, trainer: Trainer, row: Any) -> None:
        if trainer.mean_return is not None:
            self.append((trainer.steps, trainer.mean_return))


def _settings(work: Workload) -> dict[str, Any]:
    """All that decides how much work is done, since a preset would fill in what is left out."""
    settings: dict[str, Any] = {"num_envs": work.num_envs, "rollout_steps": work.rollout_steps, "lr": work.lr}
    settings |= {"gamma": work.gamma, "normalize_observations": False, "lr_decay_steps": 0, "schedules": {}}
    settings |= {"hidden": [] if work.pixels else [work.width] * 2, "optimizer": "adam"}
    if work.algorithm == "ppo":
        settings |= {"minibatch_size": work.batch_size, "epochs": work.epochs, "gae_lambda": work.gae_lambda}
        settings |= {"normalize_rewards": False, "log_std": 0, "entropy_coef": 0, "activation": "tanh"}
        return settings | {"clip": 0.2, "value_coef": 0.5, "max_grad_norm": 0.5, "kl_target": None}
    settings |= {"batch_size": work.batch_size, "warmup_steps": work.warmup_steps, "updates_per_step": 1}
    settings |= {
        "buffer_size": work.steps,
        "n_step": 1,
        "tau": TAU,
        "target_interval": 1,
        "activation": "relu",
    }
    if work.algorithm == "sac":
        return settings | {"alpha": 1, "critics": 2, "policy_delay": 1}
    settings |= {"double": False, "dueling": False, "max_grad_norm": 10}
    return settings | {"epsilon_end": 0.05, "epsilon_steps": work.steps // 10}


def train(work: Workload, seed: int, *, native: bool = False, **more: Any) -> dict[str, float]:
    # To solve a task we take the preset, as `rl train` does.
    settings = {"target_return": work.solve} if work.solve else _settings(work)
    with tempfile.TemporaryDirectory() as out:
        settings |= {"device": work.device, **more}
        env, started = "native/" * native + work.env, time.perf_counter()
        trainer = Trainer.create(work.algorithm, env=env, steps=work.steps, seed=seed, out=out, **settings)
        trainer.run(quiet=True, callbacks=[curve := _Curve()])
        seconds = time.perf_counter() - started
    return {
        "seconds": seconds,
        "loop_seconds": trainer.train_seconds,
        "updates": trainer.algorithm.updates,
        "return": math.nan if trainer.mean_return is None else trainer.mean_return,
        "curve": list(curve),
    }
