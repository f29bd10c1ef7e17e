"""SBX, which is Stable-Baselines3 with its updates in JAX."""

import sbx

from . import Workload, sb3


def train(work: Workload, seed: int) -> dict[str, float] | None:
    if work.pixels:
        return None
    model = sb3.build(sbx, work, seed)
    # Each model compiles its own functions, within its first few updates. It keeps what these teach it.
    model.learn(work.warmup_steps + 3 * work.rollout_size)
    return sb3.timed(model, work)
