"""Through the trainer, with its logging and checks."""

import tempfile
from typing import Any

from rl_trainers import Callback, Trainer

from . import Workload

_BEST = {"num_envs": 16, "rollout_steps": 32, "epochs": 6, "lr": 2e-3}


class _Curve(list, Callback):
    def on_log(self, trainer: Trainer, row: Any) -> None:
        if trainer.mean_return is not None:
            self.append((trainer.steps, trainer.mean_return))


def train(work: Workload, seed: int, *, native: bool = False, **more: Any) -> dict[str, float]:
    settings: dict[str, Any] = {"num_envs": work.num_envs, "rollout_steps": work.rollout_steps, "lr": work.lr}
    settings |= {"gamma": work.gamma, "normalize_observations": False, "lr_decay_steps": 0}
    if work.solve:
        settings = _BEST | {"target_return": work.solve}
    elif work.algorithm == "ppo":
        settings |= {"minibatch_size": work.batch_size, "epochs": work.epochs, "gae_lambda": work.gae_lambda}
        settings |= {"normalize_rewards": False, "log_std": 0, "entropy_coef": 0, "hidden": [64, 64]}
    else:
        settings |= {"batch_size": work.batch_size, "warmup_steps": work.warmup_steps, "updates_per_step": 1}
        settings |= {"hidden": [256, 256], "tau": 0.005, "alpha": 1}
    with tempfile.TemporaryDirectory() as out:
        settings |= {"device": work.device, **more}
        env = "native/" * native + work.env
        trainer = Trainer.create(work.algorithm, env=env, steps=work.steps, seed=seed, out=out, **settings)
        trainer.run(quiet=True, callbacks=[curve := _Curve()])
    return {
        "seconds": trainer.train_seconds,
        "updates": trainer.algorithm.updates,
        "return": trainer.mean_return,
        "curve": list(curve),
    }
