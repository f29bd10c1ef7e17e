"""The workloads of `benchmarks/training.py`. Each module here runs them in one library, as `train`."""

import statistics
import time
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """Everywhere: Adam, float32, one thread, no normalisers. PPO clips its gradient at 0.5."""

    algorithm: str
    env: str
    steps: int
    num_envs: int = 1
    rollout_steps: int = 1
    batch_size: int = 256
    epochs: int = 1
    lr: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    warmup_steps: int = 0
    device: str = "cpu"
    solve: float | None = None
    """If set, each library takes its own best settings and stops at this mean return of 20 episodes."""

    @property
    def curve_steps(self) -> int:
        """Between the points of a learning curve: a rollout, or one of the pendulum's episodes."""
        return max(self.num_envs * self.rollout_steps, 200)


_SMALL = Workload("ppo", "CartPole-v1", 20_480, 8, 32, 256, 20, lr=1e-3, gamma=0.98, gae_lambda=0.8)
WORKLOADS = {
    "ppo-cartpole": _SMALL,
    "ppo-halfcheetah": Workload("ppo", "HalfCheetah-v5", 8192, 1, 2048, 64, 10),
    "ppo-256-envs": Workload("ppo", "CartPole-v1", 131_072, 256, 32, 2048, 2, lr=1e-3),
    "sac-pendulum": Workload("sac", "Pendulum-v1", 500, lr=1e-3, warmup_steps=100),
    "solve-cartpole": replace(_SMALL, steps=100_000, solve=475),
}


class Watch:
    """Started once everything is built. It gathers the returns of the training episodes."""

    def __init__(self) -> None:
        self.returns: list[float] = []
        self.curve: list[tuple[int, float]] = []
        """Steps so far, and the mean of the last 20 returns."""
        self._started = time.perf_counter()

    def reached(self, target: float | None) -> bool:
        return (
            target is not None and len(self.returns) >= 20 and statistics.fmean(self.returns[-20:]) >= target
        )

    def mark(self, steps: int) -> None:
        self.curve.append((steps, statistics.fmean(self.returns[-20:])))

    def result(self, updates: int) -> dict:
        seconds, last = time.perf_counter() - self._started, statistics.fmean(self.returns[-20:])
        return {"seconds": seconds, "updates": updates, "return": last, "curve": self.curve}
