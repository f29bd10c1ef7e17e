"""XQC against SAC after 100,000 steps, with the same small networks and one update for each step."""

from . import Row

SMALL = {"hidden": [64, 64], "batch_size": 128, "updates_per_step": 1, "num_envs": 4, "warmup_steps": 5000}
SMALL |= {"lr": 1e-3, "lr_decay_steps": 100_000, "log_every": 4000}
XQC = SMALL | {"lr": 3e-3, "tau": 0.02, "policy_delay": 1}
"""The paper's delay and tau go with twice the updates."""
BOTH = {"variant": "64x64", "episodes": 10}
ROWS = [
    Row("xqc", env, 100_000, Row("sac", env, 100_000, None, SMALL, **BOTH), XQC, **BOTH)
    for env in ("HalfCheetah-v5", "dm_control/cheetah-run")
]
