"""The workloads of `benchmarks/training.py`.

Each module here runs them in one library, as `train`, which returns None for a workload that it cannot run.
"""

import math
import statistics
import time
from dataclasses import dataclass, replace

TAU = 0.005


@dataclass(frozen=True)
class Workload:
    """Everywhere: Adam, float32, no normalisers, no decay, and a replay buffer that holds the whole run.

    PPO has two tanh networks, no entropy bonus, and clips ratios at 0.2 and gradients at 0.5. On pixels its
    two heads are linear, and share DQN's convolutions. DQN and SAC have ReLU networks, whose targets move by
    `TAU` at every step. DQN is not double, and its epsilon falls from 1 to 0.05 over a tenth of the run. SAC
    has two critics, and learns its temperature, which starts at 1.
    """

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
    width: int = 64
    """Of both hidden layers."""
    device: str = "cpu"
    short_steps: int | None = None
    """What the slow libraries run in place of `steps`."""
    solve: float | None = None
    """If set, each library takes its own best settings and stops at this mean return of 20 episodes."""

    @property
    def pixels(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def rollouts(self) -> int:
        return -(-self.steps // self.rollout_size)

    @property
    def curve_steps(self) -> int:
        """Between the points of a learning curve: a rollout, or one of the pendulum's episodes."""
        return max(self.rollout_size, 200)


_SMALL = Workload("ppo", "CartPole-v1", 500_000, 8, 32, 256, 20, lr=1e-3, gamma=0.98, gae_lambda=0.8)
_REPLAY = {"lr": 1e-3, "warmup_steps": 100}
WORKLOADS = {
    "ppo-cartpole": replace(_SMALL, short_steps=20_480),
    "ppo-256-envs": Workload("ppo", "CartPole-v1", 4_000_000, 256, 32, 2048, 2, lr=1e-3, short_steps=262_144),
    "dqn-cartpole": Workload("dqn", "CartPole-v1", 20_000, batch_size=64, short_steps=4000, **_REPLAY),
    "sac-small": Workload("sac", "Pendulum-v1", 20_000, batch_size=100, short_steps=2000, **_REPLAY),
    "sac-pendulum": Workload("sac", "Pendulum-v1", 1100, width=256, **_REPLAY),
    "ppo-halfcheetah": Workload("ppo", "HalfCheetah-v5", 8192, 1, 2048, 64, 10),
    "ppo-pixels": Workload("ppo", "ALE/Pong-v5", 4096, 8, 128, 256, 4, lr=2.5e-4),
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
        seconds, last = (
            time.perf_counter() - self._started,
            statistics.fmean(self.returns[-20:] or [math.nan]),
        )
        return {"seconds": seconds, "updates": updates, "return": last, "curve": self.curve}
